"""Parses a JSON file with `json`, one value or one item of a list at a time, so that its size does not matter.

It takes what scripts and people write beyond the standard: NaN, tabs inside strings, and comments between rows.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from async_rlhf.data.formats.decoding import read_chunks
from async_rlhf.data.reading import Reading
from async_rlhf.data.rows import MAX_DEPTH, MAX_ROW_CHARS, TOO_LARGE, quoted
from async_rlhf.errors import DataError

# What may stand between two rows: commas, the marks of joined files, comments and Markdown fences.
_GAP = re.compile(r"(?:[\s,\ufeff\x1a]+|(?://|#|```)[^\n]*|/\*.*?\*/)*+", re.DOTALL)
_MARGIN = 32  # a value or an error this near the end of what was read may only be cut off there
_MAX_DOCUMENT_CHARS = 1_000_000_000  # of an object that is the whole file, and may hold all the rows
_TOO_LARGE = {
    MAX_ROW_CHARS: TOO_LARGE,
    _MAX_DOCUMENT_CHARS: f"the JSON has more than {_MAX_DOCUMENT_CHARS:,} characters in one piece, which is the limit. "
    "Write the rows as JSON Lines.",
}
_TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep, which is the limit."


def read_values(path: Path, reading: Reading) -> Iterator[tuple[int, int, Any]]:
    """Each value, after the number of the list that holds it (or 0) and its line. Lists come item by item."""
    decode = json.JSONDecoder(parse_float=_exact_float, object_pairs_hook=_unique_keys, strict=False).raw_decode
    chunks, text, has_more = read_chunks(path, reading), "", True
    done, done_line = 0, 1  # where the last value ended
    lists = opened = 0  # a count of the brackets around lists, and the line of the one that is open
    limit = _MAX_DOCUMENT_CHARS
    while True:
        start = _GAP.match(text, done).end()  # type: ignore[union-attr]
        line, invalid = done_line + text.count("\n", done, start), None
        is_bracket = text.startswith("]" if opened else "[", start)
        try:
            value, end = (None, start + 1) if is_bracket else decode(text, start)
            _check_depth(value, text, start, end)
        except json.JSONDecodeError as error:
            runs_on = "Unterminated" in error.msg or text.startswith("/*", start)
            invalid, end = _invalid(error, start, line), len(text) if runs_on else error.pos
        except (RecursionError, ValueError) as error:
            cause = _TOO_DEEP if isinstance(error, RecursionError) else error
            raise DataError(f"{path}, line {line}: {cause}") from None
        if max(end - start, start - done) > limit:
            raise DataError(f"{path}, line {line}: {_TOO_LARGE[limit]}")
        if has_more and end + _MARGIN > len(text):
            more = _take(chunks, len(text) - done)
            text, done, has_more = text[done:] + more, 0, bool(more)
            continue
        if start == len(text):
            break
        if invalid:
            raise DataError(f"{path}, line {line}: {invalid}")
        if is_bracket:
            lists, opened = lists + 1, 0 if opened else line
        else:
            yield opened and lists, line, value
        done, done_line, limit = end, line + text.count("\n", start, end), MAX_ROW_CHARS
    if opened:
        raise DataError(f"{path}, line {done_line}: the file is cut off. The ']' for line {opened} is missing.")


def _exact_float(text: str) -> float | str:
    """A number that no float can hold stays text, so that a label is never rounded."""
    number = float(text)
    digits = text.lower().partition("e")[0].replace(".", "").strip("-0")
    return text if len(digits) > 17 or (digits and not 0 < abs(number) < float("inf")) else number


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if result[key] != value:
                raise ValueError(f"the key {quoted(key)} appears twice, with different values. Remove one.")
    return result


def _take(chunks: Iterator[str], size: int) -> str:
    """More than `size` characters, or the rest. The text so doubles, and a long value is parsed only a few times."""
    taken = []
    for chunk in chunks:
        taken.append(chunk)
        if (size := size - len(chunk)) < 0:
            break
    return "".join(taken)


def _check_depth(value: Any, text: str, start: int, end: int) -> None:
    if isinstance(value, dict | list) and text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
            level = [child for child in children if isinstance(child, dict | list)]
        if level:
            raise ValueError(_TOO_DEEP)


def _invalid(error: json.JSONDecodeError, start: int, first_line: int) -> str:
    line = first_line + error.doc.count("\n", start, error.pos)
    found = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    at = f"{quoted(found)}{f' in line {line}' if line != first_line else ''}" if found else "the end"
    cause = error.msg.removesuffix(" at")
    if found.startswith(("}", "]")) and error.doc[start : error.pos].rstrip().endswith(","):
        cause = "There is a comma too many before the closing bracket"
    return f"this is not valid JSON. {cause} at {at}."
