"""Reads Excel workbooks. A sheet is read like the CSV file that it could be saved as, so every cell becomes text."""

import csv
import io
import re
import zipfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

from async_rlhf.data.columns import USUAL_LABELS, Columns
from async_rlhf.data.formats.splits import choose_table
from async_rlhf.data.formats.table import HEAD_LINES, find_header, header_of, rows_under
from async_rlhf.data.formats.unpacking import Unpacking
from async_rlhf.data.reading import Reading, Records
from async_rlhf.data.rows import BadRow, quoted
from async_rlhf.errors import DataError

_MAX_ROWS = 1_048_576  # Excel's own limit
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})["']""")


def read_workbook(path: Path, reading: Reading) -> Records:
    try:
        with ExitStack() as stack:
            yield from _read_sheet(_choose_sheet(_open(path, stack), path, reading), path, reading)
    except DataError:
        raise
    except Exception as error:  # openpyxl lets through whatever the ZIP and XML parsers raise
        if isinstance(error, OSError) and error.errno:
            raise
        raise DataError(
            f"{path} is damaged, has a password or is not an Excel workbook: {quoted(error, 200)}. "
            "Save it again as .xlsx or CSV."
        ) from None


def _open(path: Path, stack: ExitStack, *, formulas: bool = False) -> Any:
    import openpyxl

    file = stack.enter_context(path.open("rb"))
    Unpacking(path).add(sum(member.file_size for member in zipfile.ZipFile(file).infolist()))
    book = openpyxl.load_workbook(file, read_only=True, data_only=not formulas, keep_links=False)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs state too few rows
    return book


def _choose_sheet(book: Any, path: Path, reading: Reading) -> Any:
    """The sheet that has the split's name, or else one of the visible ones with a column of prompts."""
    for sheet in book.worksheets:
        if sheet.title.strip().casefold() == reading.split.casefold():
            return sheet
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    tables = [sheet.title for sheet in visible if _has_prompts(sheet, reading)]
    return book[choose_table(tables, path, reading)] if tables else visible[0]


def _has_prompts(sheet: Any, reading: Reading) -> bool:
    with suppress(BadRow):  # several columns could be the one, which reading the sheet will report
        return find_header(_head(sheet), [","], reading.columns) is not None
    return True


def _read_sheet(sheet: Any, path: Path, reading: Reading) -> Records:
    def locate(number: int) -> str:
        return f"{path}, sheet {quoted(sheet.title)}, row {number}"

    head = _head(sheet)
    if not any(line.strip('",\r\n') for line in head):
        return
    header = header_of(head, replace(reading, delimiter=","), locate)
    width, unpacking = len(header.cells), Unpacking(path)
    merged = _merged_cells(sheet)
    above: dict[int, tuple[int, str]] = {}  # by column: the last row and the text of a merged cell

    def records(formulas: Iterator[tuple[int, Any]]) -> Iterator[tuple[str, list[str]]]:
        for number, cells in enumerate(sheet.iter_rows(min_row=header.index + 2, max_col=width), header.index + 2):
            if number > _MAX_ROWS:
                raise DataError(f"{locate(number)}: a sheet has at most {_MAX_ROWS:,} rows. Save the rows as CSV.")
            texts = list(map(_text, cells))
            if any(texts):  # a cell that spans several rows belongs to each
                above.update((index, (last, texts[index])) for index, last in merged.get(number, ()) if index < width)
                for index, (last, text) in above.items():
                    if number <= last:
                        texts[index] = text
            unpacking.add(sum(map(len, texts)))
            for name, cell in zip(header.cells, cells, strict=True):
                if name and cell.data_type in ("e", "d"):
                    _check_cell(cell, name, locate(number), reading)
            # A formula without a result looks like a formatted empty cell, so only then is the sheet read twice.
            blank = [cell.column for cell in cells if cell.value is None and cell.data_type == "n" and _is_stored(cell)]
            written = next(row for found, row in formulas if found == number) if blank else ()
            for column in blank:
                if written[column - 1] is not None and (name := header.cells[column - 1]):
                    raise DataError(
                        f"{locate(number)}: the formula in the column {quoted(name)} has no result. "
                        "Open the workbook in a spreadsheet program and save it, or write values."
                    )
            yield locate(number), texts

    with closing(_formula_rows(path, sheet.title, width)) as formulas:
        yield from rows_under(header, records(formulas), reading)


def _merged_cells(sheet: Any) -> dict[int, set[tuple[int, int]]]:
    """By first row, each merged cell's column index and last row. openpyxl gives them only for a sheet in memory."""
    from openpyxl.utils import column_index_from_string

    merged: dict[int, set[tuple[int, int]]] = {}
    with sheet._get_source() as xml:
        text = b""
        while block := xml.read(1 << 16):
            text = text[-100:] + block
            for column, first, last in _MERGED.findall(text):
                merged.setdefault(int(first), set()).add((column_index_from_string(column.decode()) - 1, int(last)))
    return merged


def _formula_rows(path: Path, title: str, width: int) -> Generator[tuple[int, Any], None, None]:
    with ExitStack() as stack:
        yield from enumerate(_open(path, stack, formulas=True)[title].iter_rows(max_col=width, values_only=True), 1)


def _is_stored(cell: Any) -> bool:
    return hasattr(cell, "column")  # openpyxl fills the gaps of a row with cells that have no column


def _head(sheet: Any) -> list[str]:
    """The first rows as lines of CSV. No header has a long cell, so those are cut."""
    rows = [[_text(cell)[:1000].replace("\n", " ") for cell in row] for row in islice(sheet.iter_rows(), HEAD_LINES)]
    width, text = max(map(len, rows), default=0), io.StringIO()
    csv.writer(text).writerows(row + [""] * (width - len(row)) for row in rows)
    return list(io.StringIO(text.getvalue()))


def _text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    match cell.value:
        case None:
            return ""
        case str(text):
            return re.sub(r"\r\n?", "\n", unescape(text))
        case bool(truth):
            return str(truth).upper()
        case int(number) | float(number) if "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format):
            return f"{number * 100:.15g}%"  # Excel stores 50% as 0.5
        case int(number):  # the format 000 shows 7 as 007
            return str(number).zfill(0 if cell.number_format.strip("0") else len(cell.number_format))
        case float(number):
            return f"{number:.15g}"  # the digits that Excel keeps
        case datetime() as moment:
            return str(moment).removesuffix(" 00:00:00")
    return str(cell.value)


def _check_cell(cell: Any, name: str, where: str, reading: Reading) -> None:
    """Refuses an error, and a date whose text matters: Excel makes dates of 1/2 and 3-4, and forgets what was typed."""
    holds = f"{where}: the column {quoted(name)} holds"
    if cell.data_type == "e":
        raise DataError(f"{holds} the error {cell.value}. Mend its formula, or clear the cell.")
    shown_as_read = cell.number_format.replace("\\", "").lower().startswith("yyyy-mm-dd")
    if not shown_as_read and _is_task(name, reading.columns):
        raise DataError(
            f"{holds} the date or time {_text(cell)}, which may have been typed as something else, like 1/2. "
            "Format the column as text and type it again. If a date is meant, give it the format yyyy-mm-dd."
        )


def _is_task(name: str, columns: Columns) -> bool:
    """Whether a column holds a prompt, a response or a label, unlike the day on which a row was added."""
    [own, *labels] = (
        re.sub(r"[\s_-]+", "_", each.strip().casefold()) for each in (name, columns.label_key or "", *USUAL_LABELS)
    )
    return own in labels or columns.holds_chat([name])
