"""The prefix tree of some token sequences, held as the order in which a depth-first walk meets them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np


class PrefixTree(NamedTuple):
    """The prefix tree of some sequences, as their sorted order.

    Sorted, the sequences of a subtree are neighbours, and of those before it each shares most with the last.

    For [1, 2, 3], [5] and [1, 2, 4, 4], `order` is [0, 2, 1], `shared` is [0, 2, 0] and `added` is [3, 2, 1].
    """

    order: list[int]
    shared: np.ndarray  # in that order: how many tokens a sequence has in common with the one before it
    added: np.ndarray  # likewise: how many follow those. The sum is the number of distinct tokens

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray]) -> Self:
        # Big-endian bytes sort as the ids do. The last byte puts a sequence after those that go on from it.
        order = sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">u8").tobytes() + b"\xff")
        walk = [sequences[index] for index in order]
        shared = np.zeros(len(walk), np.int64)
        shared[1:] = [common_length(*pair) for pair in pairwise(walk)]
        return cls(order, shared, np.fromiter(map(len, walk), np.int64) - shared)


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())
