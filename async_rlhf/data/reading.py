"""What the readers of all formats share: the options for one data set, and the notes for the user."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from async_rlhf.data.columns import Columns
from async_rlhf.data.rows import Dropped

# Where a row stands, like "prompts.csv, line 7", and the row as the file has it.
Records = Iterator[tuple[str, Any]]

_EXAMPLES = 5


class InFolder(str):
    """A row's location, as text that also knows the folder from which the paths of its images start."""

    folder: Path

    def __new__(cls, where: str, folder: Path) -> Self:
        self = super().__new__(cls, where)
        self.folder = folder
        return self


class Notes:
    """Gathers remarks about rows, so that each kind makes one warning however many rows it concerns."""

    def __init__(self) -> None:
        self.dropped: Counter[str] = Counter()  # rows that were left out, by metric
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = {}

    def add(self, remark: str, where: str) -> None:
        self._counts[remark] += 1
        if self._counts[remark] <= _EXAMPLES:
            self._examples.setdefault(remark, []).append(where)

    def drop(self, reason: Dropped, where: str) -> None:
        self.dropped[reason.metric] += 1
        self.add(reason.remark, where)

    def count(self, remark: str) -> int:
        return self._counts[remark]

    def __iter__(self) -> Iterator[str]:
        for remark, count in self._counts.items():
            more = f" and {count - _EXAMPLES:,} more" if count > _EXAMPLES else ""
            total = f" ({count:,} rows)" if count > 1 else ""
            yield f"{'; '.join(self._examples[remark])}{more}{total}: {remark}"


@dataclass(frozen=True, slots=True)
class Reading:
    """The options with which a data set is read, and the notes that reading it leaves."""

    columns: Columns
    encoding: str | None
    delimiter: str | None
    split: str
    split_flag: str
    notes: Notes
    split_chosen: bool = False  # by the user
