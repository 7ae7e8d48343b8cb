"""Reads a plain text file, which has a row per line."""

from itertools import islice
from pathlib import Path

from async_rlhf.data.example_columns import ExampleColumns
from async_rlhf.data.formats.decoding import read_lines
from async_rlhf.data.formats.table import find_header, read_table
from async_rlhf.data.reading import Reading, Records
from async_rlhf.data.rows import MISSING


def read_text(path: Path, reading: Reading) -> Records:
    if _is_table(path, reading):
        yield from read_table(path, reading)
        return
    for number, line in enumerate(read_lines(path, reading), 1):
        if line.strip():
            yield f"{path}, line {number}", line[:-1]


def _is_table(path: Path, reading: Reading) -> bool:
    """Whether the file is a table. Excel saves "Unicode Text" and "Text (Tab delimited)" as .txt."""
    if reading.delimiter:
        return True
    head = list(islice(read_lines(path, reading), 20))
    header = find_header(head, ["\t"], reading.columns)
    if header is None or reading.columns.prompt_of(dict.fromkeys(header.names), sharegpt=False) is MISSING:
        return False
    if len(header.names) == 1:  # text to pretrain on may well begin with the word "Text"
        return header.index == 0 and not isinstance(reading.columns, ExampleColumns)
    split = ["\t" in line for line in head[header.index + 1 :] if line.strip()]
    return header.index == 0 or sum(split) * 2 > len(split)
