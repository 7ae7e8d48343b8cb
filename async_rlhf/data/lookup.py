"""Finds a row's cells by the names of their columns, and those that hold text which nothing has read."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from async_rlhf.data.cells import is_absent, is_empty, object_in, plain, text_if_number
from async_rlhf.data.chats import before_last_reply, read_chat
from async_rlhf.data.dialects import is_chat
from async_rlhf.data.rows import MISSING, BadRow, listed, quoted
from async_rlhf.text.chat_template import text_of


class Cells:
    """One row's cells by name, and what those that were taken stand for.

    An exact match of a name wins. Otherwise case, spaces and hyphens do not matter.
    """

    def __init__(self, columns: Mapping[Any, Any], ignored: frozenset[str] = frozenset()) -> None:
        self.columns = columns
        self.uses: dict[str, str] = {}
        self._ignored = ignored
        self._names = tuple(columns)
        self._spellings = _spellings(self._names)

    def get(self, key: str) -> Any:
        """The cell, or MISSING. A dotted key that is not itself a column reaches into nested mappings."""
        if (name := self.name_of(key)) is not None:
            return MISSING if folded_key(key) in self._ignored else self.columns[name]
        outer, dot, inner = key.partition(".")
        if dot and isinstance(nested := self.get(outer), Mapping):
            return Cells(nested).get(inner)
        return MISSING

    def name_of(self, key: str) -> str | None:
        if key in self.columns:
            return key
        if len(names := self._spellings.get(folded_key(key), ())) > 1:
            raise BadRow(f"several columns could be {key!r}", f"Rename one of {listed(names)}")
        return names[0] if names else None

    def present(self, keys: Iterable[str]) -> list[str]:
        keys = _possible(self._names, tuple(keys))
        return [key for key in keys if self.get(key) is not MISSING] if keys else []

    def first(self, keys: Iterable[str]) -> str | None:
        """The first of these columns that holds something, or else the first that exists."""
        if len(found := self.present(keys)) < 2:
            return found[0] if found else None
        return next((key for key in found if not is_empty(self.get(key))), found[0])

    def all_uses(self) -> dict[str, str]:
        """What each column stands for, or "" for one that was not taken."""
        return dict.fromkeys(map(str, self.columns), "") | self.uses

    def take(self, key: str | None, use: str) -> Any:
        """The cell, or MISSING. Its column is marked as read."""
        if key is None or (cell := self.get(key)) is MISSING:
            return MISSING
        self.uses[self.name_of(key) or self.name_of(key.partition(".")[0]) or key] = use
        return cell


def unshown(cells: Cells, keys: Iterable[str], shown: Sequence[str]) -> Iterator[str]:
    """Those of these columns that were not taken, and hold text which is in none of the `shown` texts."""
    for key in cells.present(keys):
        if cells.name_of(key) in cells.uses or is_empty(cell := cells.get(key)):
            continue
        cell = object_in(object_in(cell), "[") if isinstance(cell, str) else plain(cell)
        if is_chat(cell):
            messages = read_chat(cell, None, None, [], images=True, weighted=False).messages
            parts = [text_of(message.get("content")) for message in before_last_reply(messages)]
        else:
            parts = [*_leaves(cell)]
        if not all(holds(shown, part) for part in parts):
            yield key


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif not is_absent(value) and isinstance(text := text_if_number(value), str):
        yield text


def holds(texts: Sequence[str], part: str) -> bool:
    """Whether `part` is in the texts, apart from white space, in which copies of a text often differ."""
    if any(part.strip() in text for text in texts):
        return True
    return "".join(part.split()) in "".join("".join(texts).split())


def missing_column(key: str, flag: str, usual: Iterable[str], columns: Iterable[Any]) -> BadRow:
    names = [str(name) for name in columns]
    folded = {fold(name): name for name in names[:1000] if len(name) < 100}
    close = difflib.get_close_matches(fold(key), folded, n=1, cutoff=0.7) or [n for n in usual if n in folded]
    advice = f"Did you mean {flag} {quoted(folded[close[0]])}?" if close else f"Choose one with {flag}."
    return BadRow(f"there is no column {key!r}", f"The columns are {listed(names) or 'none'}. {advice}")


@functools.lru_cache(maxsize=256)
def folded_key(key: str) -> str:
    return fold(key)


def fold(name: str) -> str:
    name = name.lower() if name.isascii() else unicodedata.normalize("NFKC", name).replace("\ufeff", "").casefold()
    return name if name.isidentifier() else re.sub(r"[\s_-]+", "_", name.strip())


@functools.lru_cache(maxsize=64)  # nearly every row has the columns of the one before
def _spellings(names: tuple[Any, ...]) -> dict[str, list[str]]:
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(fold(str(name)), []).append(name)
    return spellings


@functools.lru_cache(maxsize=256)
def _possible(names: tuple[Any, ...], keys: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(key for key in keys if "." in key or folded_key(key) in _spellings(names))
