"""Walks a JSON file one value at a time, in bounded memory and with line numbers.

It is built on `json`, which unlike the streaming parsers takes what Python scripts write: NaN and integers of any size.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from async_rlhf.data.formats.decoding import read_chunks
from async_rlhf.data.reading import Reading, Records
from async_rlhf.data.rows import MAX_DEPTH, MAX_ROW_CHARS, TOO_LARGE, quoted
from async_rlhf.errors import DataError

# What may stand between two rows: commas, the marks of joined files, comments and Markdown fences.
_GAP = re.compile(r"(?:[\s,\ufeff\x1a]+|(?://|#|```)[^\n]*|/\*.*?\*/)*+", re.DOTALL)
_LOOKAHEAD = 1 << 12


class TooLarge(DataError):
    """A value is larger than a row may be. The scanner still stands at its beginning."""


class Scanner:
    def __init__(self, path: Path, reading: Reading) -> None:
        self.path = path
        self._chunks = read_chunks(path, reading)
        self._decoder = json.JSONDecoder(parse_float=_exact_float, object_pairs_hook=_unique_keys, strict=False)
        self._text = ""
        self._at = 0
        self._line = 1

    def where(self) -> str:
        return f"{self.path}, line {self._line}"

    def peek(self) -> str:
        """Move to the next token and return its first character, or "" at the end."""
        while True:
            end = _GAP.match(self._text, self._at).end()  # type: ignore[union-attr]
            if end + _LOOKAHEAD < len(self._text) or not self._read_more():
                self._move_to(end)
                return self._text[end : end + 1]
            if end - self._at > MAX_ROW_CHARS:
                raise DataError(f"{self.where()}: more than {MAX_ROW_CHARS:,} characters follow without a row.")

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                cut_off = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated string")
                if cut_off and len(self._text) - self._at > MAX_ROW_CHARS:
                    raise TooLarge(f"{self.where()}: {TOO_LARGE}. Write the rows as JSON Lines.") from None
                if not (cut_off and self._read_more()):
                    raise self._invalid(error) from None
            except RecursionError:
                raise self._too_deep() from None
            except ValueError as error:
                raise DataError(f"{self.where()}: {error}") from None
        if end - self._at > MAX_ROW_CHARS:
            raise TooLarge(f"{self.where()}: {TOO_LARGE}. Write the rows as JSON Lines.")
        brackets = self._text.count("[", self._at, end) + self._text.count("{", self._at, end)
        if brackets > MAX_DEPTH and _deeper_than(value, MAX_DEPTH):
            raise self._too_deep()
        self._move_to(end)
        return value

    def items(self) -> Records:
        """The items of the list that begins here."""
        for _ in self._until("]"):
            yield self.where(), self.value()

    def members(self) -> Iterator[str]:
        """The keys of the object that begins here. The caller reads each one's value."""
        for _ in self._until("}"):
            name = self.value()
            if self.peek() != ":":
                raise DataError(f"{self.where()}: this is not valid JSON, since a ':' is missing.")
            self._at += 1
            yield name

    def _until(self, closing: str) -> Iterator[None]:
        opened = self._line
        self._at += 1
        while (token := self.peek()) != closing:
            if not token:
                raise DataError(f"{self.where()}: the file is cut off. The {closing!r} for line {opened} is missing.")
            yield
        self._at += 1

    def _move_to(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        """Double what is left to read, so that a long value is parsed only a few times."""
        parts = [self._text[self._at :]]
        added = 0
        while added <= len(parts[0]) and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            added += len(chunk)
        if added:
            self._text, self._at = "".join(parts), 0
        return added > 0

    def _invalid(self, error: json.JSONDecodeError) -> DataError:
        line = self._line + self._text.count("\n", self._at, error.pos)
        found = self._text[error.pos : error.pos + 30].partition("\n")[0]
        place = (quoted(found) if found else "the end") + (f" in line {line}" if line != self._line else "")
        cause = error.msg.removesuffix(" at")
        if found.startswith(("}", "]")) and self._text[self._at : error.pos].rstrip().endswith(","):
            cause = "There is a comma too many before the closing bracket"
        return DataError(f"{self.where()}: this is not valid JSON. {cause} at {place}.")

    def _too_deep(self) -> DataError:
        return DataError(f"{self.where()}: the row is nested more than {MAX_DEPTH} levels deep, which is the limit.")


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


def _deeper_than(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)
