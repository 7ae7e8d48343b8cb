"""Limits what a file may unpack to. Where a repeated value is stored once, a tiny file can fill any disk."""

from pathlib import Path

from async_rlhf.errors import DataError

ALWAYS_ALLOWED = 1_000_000_000  # bytes
MAX_RATIO = 10_000


class Unpacking:
    """Counts the bytes that come out of a file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._size = path.stat().st_size
        self._left = self._limit = max(ALWAYS_ALLOWED, MAX_RATIO * self._size)

    def add(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise DataError(
                f"{self._path} has {self._size:,} bytes but unpacks to more than {self._limit:,}, which is the limit "
                "for a file of that size. Remove the large values that repeat, or save the rows as JSON Lines."
            )
