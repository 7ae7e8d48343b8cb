"""Finds the data set that a name stands for: a file, a pattern, a folder or a data set on the hub."""

import difflib
import glob
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from async_rlhf.data.formats import READERS, read_file, suffix_of
from async_rlhf.data.formats.arrow import BATCH_ROWS, read_batches
from async_rlhf.data.formats.splits import check_whole, choose_split, split_in, split_of, wants_held_out
from async_rlhf.data.reading import InFolder, Notes, Reading, Records
from async_rlhf.data.rows import MISSING, StoredRow, listed, quoted
from async_rlhf.errors import DataError

_PARTS = re.compile(r"(?P<name>[^:@]+?)(?::(?P<config>[^:@]+?))?(?:\s*@\s*(?P<folder>.+))?")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_NOT_DATA = re.compile(
    r"(dataset_infos?|config)\.json|(licen[cs]e|readme|requirements|notes?|notice|changelog|citation)\.txt"
)
_UNREADABLE = (".xls", ".ods", ".zst", ".bz2", ".xz")  # data all the same, which must not be passed over


@dataclass(frozen=True, slots=True)
class Files:
    """A data set that is a list of files on this machine."""

    name: str
    paths: Sequence[Path]

    def read(self, reading: Reading) -> Records:
        for path in self.paths:
            yield from _in_folder(read_file(path, reading), path.parent, reading)


@dataclass(frozen=True, slots=True)
class HubDataset:
    """A data set that only `datasets` can resolve: on the hub, or a local copy with configurations."""

    name: str
    config: str | None
    folder: str | None

    def read(self, reading: Reading) -> Records:
        import datasets

        label = reading.columns.label_key
        options: dict[str, Any] = {"name": self.config, "data_dir": self.folder}
        try:
            if label and datasets.load_dataset_builder(self.name, **options).name == "csv":
                options["converters"] = {label: str}  # or pandas makes 7 of "007"
            split = None if wants_held_out(reading) else reading.split
            dataset = datasets.load_dataset(self.name, split=split, **options)
        except Exception as error:  # it raises a dozen unrelated types
            cause = re.sub(r"(https?://)(?:[^/\s@]*@)?([^?\s]*)\S*", r"\1\2", str(error.__cause__ or error))
            what = (
                "cannot be loaded" if os.path.isdir(self.name) else "is not a path here, and the hub does not give it"
            )
            raise DataError(
                f"{quoted(self.name, 200)} {what}: {quoted(cause, 400)}. "
                f"NAME:CONFIG chooses a configuration, and {reading.split_flag} a split."
            ) from None
        if split is None:
            dataset = dataset[choose_split(list(dataset), self.name, reading)]
        records = read_batches(self.name, lambda: dataset.with_format("arrow").iter(BATCH_ROWS), reading)
        yield from _in_folder(records, Path(self.name), reading) if os.path.isdir(self.name) else records


@dataclass(frozen=True, slots=True)
class Absent:
    """A path that is not on this machine. A dry run only warns about it."""

    name: str
    problem: str

    def read(self, reading: Reading) -> Records:
        raise DataError(self.problem)


DataSet = Files | HubDataset | Absent


def _in_folder(records: Records, folder: Path, reading: Reading) -> Records:
    return ((InFolder(where, folder), row) for where, row in records) if reading.columns.takes_images else records


def find_data_sets(names: str, reading: Reading) -> list[DataSet]:
    """Resolve a comma-separated list of names, without reading any rows."""
    parts = [names] if os.path.exists(names) else [name.strip() for name in names.split(",") if name.strip()]
    try:
        return [_find(os.path.expanduser(name), reading) for name in parts]
    except OSError as error:
        raise DataError(f"{error.filename} cannot be read: {error.strerror}") from None


def _find(text: str, reading: Reading) -> DataSet:
    if "://" in text:  # not quoted, since it may hold a token
        raise DataError("Prompts cannot be read from a URL. Download the file, or give a data set's name on the hub.")
    parts = None if os.path.exists(text) else _PARTS.fullmatch(text)
    name, config, folder = parts.groups() if parts else (text, None, None)
    path = Path(name)
    if path.suffix == ".py":
        raise DataError(f"{path}: data set scripts are not run. Save the rows as JSON Lines or Parquet.")
    if path.is_file():
        return _named_files(name, [path], reading)
    if path.is_dir():
        if config or (not folder and _has_configurations(path)):
            return HubDataset(name, config, folder)
        return Files(text, _files_in(path / (folder or ""), reading))
    if path.exists():
        raise DataError(f"{path} is not a regular file. Prompts are read more than once, so save them to one.")
    if matches := [Path(match) for match in sorted(glob.glob(text, recursive=True)) if os.path.isfile(match)]:
        return _named_files(text, matches, reading)
    close = difflib.get_close_matches(path.name, os.listdir(path.parent) if path.parent.is_dir() else [], n=1)
    misspelt_path = close and "/" in name
    if _HUB_NAME.fullmatch(name) and suffix_of(path) not in READERS and not misspelt_path:
        return HubDataset(name, config, folder)
    advice = f" Did you mean {quoted(path.parent / close[0], 200)}?" if close else ""
    return Absent(text, f"There is no file or folder {quoted(text, 200)}.{advice}")


def _named_files(name: str, paths: Sequence[Path], reading: Reading) -> Files:
    whole = [path for path in paths if suffix_of(path) not in (".json", ".xlsx")]  # those two may hold splits
    if "[" in reading.split or any(split_of(Path(path.name), reading.split) != reading.split for path in whole):
        check_whole(name, reading)
    return Files(name, paths)


def _has_configurations(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and re.match(rb"---.*?\nconfigs:", card.read_bytes(), re.DOTALL) is not None


def _files_in(folder: Path, reading: Reading) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        names = [path.parent.name for path in sorted(folder.glob("*/state.json"))]
        return _saved_shards(folder / choose_split(names, folder, reading))
    if (folder / "state.json").is_file():
        if folder.name != reading.split:
            check_whole(folder, reading)
        return _saved_shards(folder)
    chosen = _files_of_split(_data_files(folder), folder, reading)
    kinds = sorted({suffix_of(path) for path in chosen})
    if len(kinds) > 1 or len({str(path).removesuffix(".gz") for path in chosen}) < len(chosen):
        raise DataError(
            f"{folder} holds {listed(path.name for path in chosen)}, which may be copies of each other. "
            f"Name those to read, like {quoted(chosen[0].with_name('*' + chosen[0].suffix), 200)}."
        )
    return chosen


def _data_files(folder: Path) -> list[Path]:
    files = [path for path in sorted(folder.rglob("*")) if _is_data(path.relative_to(folder)) and path.is_file()]
    if not files:
        raise DataError(f"{folder} holds no data files. Their names should end in one of {', '.join(READERS)}.")
    return files


def _files_of_split(files: list[Path], folder: Path, reading: Reading) -> list[Path]:
    splits: dict[str, list[Path]] = {}
    for path in files:
        splits.setdefault(split_of(path.relative_to(folder), reading.split), []).append(path)
    unnamed = splits.pop("", [])
    if not splits:
        choose_split(["train"], folder, reading)  # refuses any other that the user chose
        return unnamed
    split = choose_split(splits, folder, reading)
    # Rows without a split may belong to the training data, or be what was held out from it.
    if split_in(split) == "train" and not reading.split_chosen:
        prose = () if suffix_of(splits[split][0]) == ".txt" else (".txt",)  # beside other data, it is not rows
        if unclear := [path for path in unnamed if suffix_of(path) not in prose and _holds_rows(path, reading)]:
            raise DataError(
                f"{folder} has the splits {listed(splits)}, and rows of no split in "
                f"{listed(path.relative_to(folder) for path in unclear)}. Name the files to read, with commas "
                f"between them or as a pattern like 'train*{splits[split][0].suffix}'."
            )
    return splits[split]


def _holds_rows(path: Path, reading: Reading) -> bool:
    """Whether a file begins with a row that has a prompt, unlike one of statistics or settings."""
    with suppress(DataError):
        for _, row in read_file(path, replace(reading, notes=Notes())):
            row = row.columns if isinstance(row, StoredRow) else row
            return not isinstance(row, Mapping) or reading.columns.prompt_of(row) is not MISSING
    return suffix_of(path) in _UNREADABLE


def _saved_shards(folder: Path) -> list[Path]:
    """The files of `save_to_disk`. Other Arrow files in its folder are caches.

    `load_from_disk` would import torch for a data set that was saved in that format, so this reads its private list.
    """
    try:
        return [folder / shard["filename"] for shard in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise DataError(f"{folder / 'state.json'} is damaged. Save the data set again.") from None


def _is_data(relative: Path) -> bool:
    hidden = any(part.startswith((".", "_", "~$")) for part in relative.parts)
    return (
        not hidden
        and suffix_of(relative) in (*READERS, *_UNREADABLE)
        and not _NOT_DATA.fullmatch(relative.name.lower())
    )
