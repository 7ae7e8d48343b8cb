"""Named arrays with an entry per sampled token, and the few operations that carry them from an engine to a loss.

    {"log_probs": float32 [tokens], "versions": int32 [tokens], "top_ids": int32 [tokens, 20]}

Nothing here knows an array by its name, so one that an engine adds reaches the loss with no further change. An entry
is a number or an array of numbers. Where a token has no entry, or a shorter one than other tokens, the gap holds NaN
in an array of floats and -1 in one of integers. Whoever reads an array gives a default for its gaps, or gets an error.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
TokenArrays = Mapping[str, Array]  # all have the same length


@dataclass(slots=True)
class SampledTokens:
    """Tokens as they are sampled or streamed. It is the form of `TokenArrays` that can grow: a list for each array.

    >>> tokens = SampledTokens()
    >>> tokens.append(7, {"log_probs": -0.5})
    >>> tokens.append(9, {"log_probs": -1.5, "entropy": 2.0})
    >>> tokens.arrays()["entropy"].tolist()
    [nan, 2.0]
    """

    ids: list[int] = field(default_factory=list)
    entries: dict[str, list[Any]] = field(default_factory=dict)  # each as long as `ids`; None is a gap

    @classmethod
    def of(cls, ids: Array, arrays: TokenArrays) -> Self:
        return cls(ids.tolist(), {name: a.tolist() if a.ndim == 1 else list(a) for name, a in arrays.items()})

    def append(self, token: int, entries: Mapping[str, Any]) -> None:
        self._add_names(entries)
        for name, own in self.entries.items():
            own.append(entries.get(name))
        self.ids.append(token)

    def extend(self, later: "SampledTokens") -> None:
        self._add_names(later.entries)
        for name, own in self.entries.items():
            own += later.entries.get(name) or [None] * len(later)
        self.ids += later.ids

    def arrays(self) -> TokenArrays:
        stacked = {name: _stack(own) for name, own in self.entries.items()}
        return {name: array for name, array in stacked.items() if array is not None}

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, span: slice) -> "SampledTokens":
        """A copy of a part, which may be taken while another thread adds tokens."""
        span = slice(*span.indices(len(self.ids)))  # the ids grow last
        return SampledTokens(self.ids[span], {name: own[span] for name, own in self.entries.copy().items()})

    def _add_names(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.entries:
                self.entries[name] = [None] * len(self.ids)


def cut(arrays: TokenArrays, start: int, end: int) -> TokenArrays:
    return {name: array[start:end] for name, array in arrays.items()}


def join(parts: Sequence[tuple[int, TokenArrays]]) -> TokenArrays:
    """The arrays of consecutive runs of tokens, end to end. Each part comes with its number of tokens."""
    names = dict.fromkeys(name for _, arrays in parts for name in arrays)
    return {name: _concatenate([(length, arrays.get(name)) for length, arrays in parts]) for name in names}


def read(parts: Sequence[tuple[int, TokenArrays]], name: str, default: ArrayLike | None = None) -> Array:
    """One array of such parts, as a new array with `default` in its gaps. With no default, each token needs an entry.

    If no part has the array, every entry is `default`, so give that the shape and the type of an entry.
    """
    if any(name in arrays for _, arrays in parts):
        array = _concatenate([(length, arrays.get(name)) for length, arrays in parts])
        gaps = np.isnan(array) if array.dtype.kind == "f" else array == -1
        if default is not None:
            return np.where(gaps, default, array).astype(array.dtype)
        if not gaps.all(axis=tuple(range(1, gaps.ndim))).any():
            return array
    elif default is not None:
        return np.repeat(_narrow(np.array([default])), sum(length for length, _ in parts), axis=0)
    known = ", ".join(sorted({name for _, arrays in parts for name in arrays})) or "none"
    raise LookupError(
        f"Some tokens have no entry in the array {name!r}. Give a default for them, or check the name. "
        f"The arrays of these tokens are: {known}."
    )


def _stack(entries: Sequence[Any]) -> Array | None:
    """The array of these entries, or None if all are gaps."""
    try:
        array = np.array(entries)
    except ValueError:  # their shapes differ
        array = np.array([None])
    if array.dtype != object:
        return _narrow(array)
    if all(entry is None for entry in entries):
        return None
    return _concatenate([(1, None if entry is None else _narrow(np.array([entry]))) for entry in entries])


def _concatenate(parts: Sequence[tuple[int, Array | None]]) -> Array:
    given = [array for _, array in parts if array is not None]
    if len(given) == len(parts) and len({array.shape[1:] for array in given}) == 1:
        return np.concatenate(given)
    dtype = np.result_type(*({array.dtype for array in given if array.size} or {given[0].dtype}))
    entry_shape = map(max, zip(*(array.shape[1:] for array in given), strict=True))
    whole = np.full((sum(length for length, _ in parts), *entry_shape), np.nan if dtype.kind == "f" else -1, dtype)
    start = 0
    for length, array in parts:
        if array is not None:
            whole[start : start + length][tuple(map(slice, array.shape))] = array
        start += length
    return whole


def _narrow(array: Array) -> Array:
    """At most 32 bits, and signed, so that it can hold a gap."""
    dtype = np.promote_types(array.dtype, np.int8)
    return array.astype(dtype if dtype.itemsize <= 4 else f"{dtype.kind}4", copy=False)
