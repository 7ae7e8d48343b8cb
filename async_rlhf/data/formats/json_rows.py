"""JSON and JSON Lines. One reader takes both, since people give either the other's name."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

from async_rlhf.data.formats.json_scanner import Scanner, TooLarge
from async_rlhf.data.reading import Reading, Records
from async_rlhf.data.rows import MISSING, is_message, listed
from async_rlhf.errors import DataError

_WRAPPERS = ("data", "rows", "records", "examples", "items", "prompts")


def read_json(path: Path, reading: Reading) -> Records:
    scanner = Scanner(path, reading)
    first = True
    while start := scanner.peek():
        where = scanner.where()
        if start == "[":
            yield from _read_list(scanner, reading)
        elif first and start == "{":
            yield from _read_first_object(scanner, reading)
        else:
            yield where, scanner.value()
        first = False


def _read_list(scanner: Scanner, reading: Reading) -> Records:
    """A list holds rows, unless it is one conversation."""
    where = scanner.where()
    items = scanner.items()
    for index, (place, item) in enumerate(items):
        if index == 0 and is_message(item) and reading.columns.prompt_of(item) is MISSING:
            yield where, [item, *(message for _, message in items)]
        else:
            yield f"{place}, item {index + 1}", item


def _read_first_object(scanner: Scanner, reading: Reading) -> Records:
    """An object is the first of many rows, or else it is the whole file and may hold the rows."""
    where = scanner.where()
    try:
        value = scanner.value()
    except TooLarge:
        if not (yield from _read_large_wrapper(scanner, reading)):
            raise
        return
    rows = None if scanner.peek() else _rows_in(value, where, reading)
    if rows is None:
        yield where, value
    else:
        yield from ((f"{scanner.path}, item {number}", row) for number, row in enumerate(rows, 1))


def _read_large_wrapper(scanner: Scanner, reading: Reading) -> Generator[tuple[str, Any], None, bool]:
    found = False
    for name in scanner.members():
        if scanner.peek() != "[":
            scanner.value()
        elif name in (reading.split, *_WRAPPERS) and not found:
            found = True
            yield from _read_list(scanner, reading)
        else:
            for _ in scanner.items():
                pass
    return found


def _rows_in(document: dict[str, Any], where: str, reading: Reading) -> list[Any] | None:
    """The rows of the layouts that scripts and pandas write, or None if the document is a row itself."""
    prompts = reading.columns.prompt_of(document)
    if isinstance(prompts, list) and not any(isinstance(prompt, dict) for prompt in prompts):  # a list per column
        columns = {name: cells for name, cells in document.items() if isinstance(cells, list)}
        if any(len(cells) != len(prompts) for cells in columns.values()):
            raise DataError(f"{where}: the columns {listed(columns)} differ in length.")
        return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    if document and all(isinstance(value, dict) for value in document.values()):
        if prompts is MISSING:  # rows by their ids
            return list(document.values())
        if isinstance(prompts, dict) and all(index.isdigit() for index in prompts):  # cells by column and index
            return [{name: cells.get(index) for name, cells in document.items()} for index in prompts]
    if prompts is not MISSING:
        return None
    lists = {name: value for name, value in document.items() if isinstance(value, list)}
    if "columns" in lists and all(isinstance(cells, list) for cells in lists.get("data", [None])):
        return [dict(zip(map(str, lists["columns"]), cells, strict=False)) for cells in lists["data"]]
    if name := next((name for name in (reading.split, *_WRAPPERS) if name in lists), None):
        return lists[name]
    tables = [name for name, rows in lists.items() if rows and isinstance(rows[0], dict) and not is_message(rows[0])]
    if len(tables) > 1:
        raise DataError(f"{where}: the file has the lists {listed(tables)}. Choose one with {reading.split_flag}.")
    return lists[tables[0]] if tables else None
