"""The order of rows: mixing data sets and shuffling epochs.

Both use a bit generator's raw output, which numpy keeps stable, so that a checkpoint's position survives an upgrade.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from async_rlhf.errors import DataError

Order = NDArray[np.intp]

MAX_REPEATS = 20_000_000  # rows that mixing may add to an epoch
_BLOCK = 1 << 16


def shuffled(size: int, seed: int, epoch: int) -> Order:
    return np.random.PCG64([seed % 2**64, 0, epoch]).random_raw(size).argsort(kind="stable")


def mixed(sizes: Sequence[int], weights: Sequence[float], seed: int, limit: int) -> Order:
    """Draw a data set by weight and take its next row, until every row has been taken. Used-up ones start again.

    The result indexes the data sets' rows laid end to end.
    """
    counts = np.array(sizes)
    shares = np.array(weights) / sum(weights)
    if min(limit, (counts / shares).max()) > counts.sum() + MAX_REPEATS:
        raise DataError(
            f"With --data.prompt_probs as given, an epoch needs about {(counts / shares).max():,.0f} prompts to get "
            f"through all {counts.sum():,} rows. Raise the smallest weight, or set --data.max_samples."
        )
    generator = np.random.PCG64([seed % 2**64, 1])
    starts, taken = counts.cumsum() - counts, np.zeros_like(counts)
    blocks: list[Order] = []
    while (taken < counts).any() and taken.sum() < limit:
        drawn = shares.cumsum()[:-1].searchsorted(generator.random_raw(_BLOCK) / 2.0**64, side="right")
        block, needed = np.empty(_BLOCK, dtype=np.intp), 0
        for data_set, size in enumerate(sizes):
            slots = np.flatnonzero(drawn == data_set)
            block[slots] = starts[data_set] + (taken[data_set] + np.arange(len(slots))) % size
            if (left := size - taken[data_set]) > 0:
                needed = max(needed, slots[left - 1] + 1 if left <= len(slots) else _BLOCK)
            taken[data_set] += len(slots)
        blocks.append(block[:needed])
    return np.concatenate(blocks)[:limit]
