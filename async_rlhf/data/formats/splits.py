"""Chooses which split to read. Folders, data sets, JSON objects and workbooks all follow these rules."""

import re
from collections.abc import Collection
from pathlib import Path

from async_rlhf.data.reading import Reading
from async_rlhf.data.rows import listed, quoted
from async_rlhf.errors import DataError

_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}


def split_in(name: str) -> str:
    """The usual split that a name shows, as "validation" for "Dev set", or else ""."""
    words = reversed(re.split(r"[^a-z]+", name.lower()))  # the last one counts, as in rl_training_test.csv
    return next((split for word in words for split, aliases in _WORDS.items() if word in aliases), "")


def split_of(path: Path, wanted: str) -> str:
    """The split that a file's name shows, or else its nearest folder that shows one, or else "".

    The rules of `datasets` are narrower, and it makes one training split of Train.csv and Test.csv.
    """
    for part in reversed(path.parts):
        if wanted not in _WORDS and re.search(rf"(^|[_.-]){re.escape(wanted)}($|[.-]|_?\d)", part):
            return wanted
        if split := split_in(part):
            return split
    return ""


def choose_split(names: Collection[str], where: object, reading: Reading) -> str:
    """The split to read. Evaluation by default takes test, or else validation, or else the only one."""
    for split in ("test", "validation") if wants_held_out(reading) else (reading.split,):
        found = [name for name in names if name == split]
        found = found or [name for name in names if name.strip().casefold() == split.casefold()]
        if not found and not reading.split_chosen:
            found = [name for name in names if split_in(name) == split]
        if len(found) == 1:
            return found[0]
        if found:
            break
    if len(names) == 1 and wants_held_out(reading):
        return next(iter(names))
    raise DataError(
        f"{where} has no split {quoted(reading.split)}. Its splits are {listed(names)}. "
        f"Choose one with {reading.split_flag}."
    )


def choose_table(names: Collection[str], where: object, reading: Reading) -> str:
    """One of a file's sheets or lists. A lone one that is not named for a split stands for the whole file."""
    if len(names) == 1:
        [name] = names
        if not reading.split_chosen:
            return name
        if not split_in(name) and name.strip().casefold() != reading.split.casefold():
            check_whole(where, reading)
            return name
    return choose_split(names, where, reading)


def check_whole(where: object, reading: Reading) -> None:
    """Checks the split that the user chose for a data set that has none, and is therefore read whole."""
    if not reading.split_chosen or reading.split == "train":
        return
    option = f"{reading.split_flag} {quoted(reading.split)}"
    if "[" in reading.split:
        raise DataError(
            f"{where} cannot be sliced with {option}, which is for data sets on the hub. "
            "Keep its first rows with --data.max_samples, or save the part as a file."
        )
    reading.notes.add(f"a file has no splits, so {option} leaves out none of its rows.", str(where))


def wants_held_out(reading: Reading) -> bool:
    return reading.split == "test" and not reading.split_chosen
