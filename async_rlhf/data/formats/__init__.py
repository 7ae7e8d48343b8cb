"""One reader per file format. Each yields rows one at a time, with where they stand in the file."""

from collections.abc import Callable
from pathlib import Path

from async_rlhf.data.formats.arrow import read_arrow, read_parquet
from async_rlhf.data.formats.json_rows import read_json
from async_rlhf.data.formats.table import read_table
from async_rlhf.data.formats.text import read_text
from async_rlhf.data.formats.workbook import read_workbook
from async_rlhf.data.reading import Reading, Records
from async_rlhf.errors import DataError

READERS: dict[str, Callable[[Path, Reading], Records]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".txt": read_text,
    ".xlsx": read_workbook,
    ".parquet": read_parquet,
    ".arrow": read_arrow,
}


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, reading: Reading) -> Records:
    reader = READERS.get(suffix_of(path))
    if reader is None:
        raise DataError(
            f"{path}: cannot tell the format from the name, which should end in one of {', '.join(READERS)} "
            "(and .gz, if it is compressed). Save a spreadsheet as .xlsx or CSV."
        )
    try:
        yield from reader(path, reading)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror or error}") from None
    except MemoryError:
        raise DataError(f"{path} needs more memory than is free. Save the rows as JSON Lines.") from None
