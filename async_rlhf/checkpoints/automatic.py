"""The checkpoints that nobody asks for: a rolling one by time, and one when a run fails. Neither may end the run."""

import shutil
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from async_rlhf.config import Config
from async_rlhf.options.tree import OPTIONS

SHORTEST_INTERVAL = 300.0  # seconds
INTERVAL_PER_COST = 25  # so saving takes at most 4% of the run, even if training stood still for all of it
GUESSED_RATE = 1e9  # bytes that a node writes in a second, until a checkpoint has been timed
SPARE = 2**28  # bytes of disk and of memory that are left over


class RankNeeds(NamedTuple):
    """What one rank of a trained role needs for a checkpoint, and what its node has. Sizes are in bytes."""

    node: str
    sees_folder: bool
    free_memory: int
    copy: int  # its share, which it copies to host memory
    share: float  # of the checkpoint on disk
    export: float  # its share of the exported model


def rolls(config: Config) -> bool:
    """Whether the run saves a rolling checkpoint."""
    return config.ckpt.save_steps < 0 and not _is_off(config) and not config.ckpt.disable_ds


def saves_on_failure(config: Config) -> bool:
    return not _is_off(config) and (config.ckpt.save_hf or not config.ckpt.disable_ds)


def _is_off(config: Config) -> bool:
    return config.ckpt.save_steps < 0 and OPTIONS["ckpt.save_steps"].is_given(config)


def guessed_cost(size: float, nodes: int) -> float:
    return size / nodes / GUESSED_RATE


def interval_for(cost: float) -> float:
    return max(SHORTEST_INTERVAL, INTERVAL_PER_COST * cost)


class Timer:
    """Says when the next rolling checkpoint is due. Every checkpoint starts the interval anew."""

    def __init__(self) -> None:
        self.cost: float | None = None  # seconds that the last checkpoint took
        self._since = time.monotonic()

    def is_due(self, guess: float = 0.0) -> bool:
        return time.monotonic() - self._since >= interval_for(guess if self.cost is None else self.cost)

    def restart(self, cost: float | None = None) -> None:
        self.cost = self.cost if cost is None else cost
        self._since = time.monotonic()


def obstacle(folder: Path, ranks: Sequence[RankNeeds], *, exports: bool) -> str | None:
    """Why a checkpoint cannot be saved now. With `exports`, the final model must still fit after it. Blocking."""
    if blind := sorted({rank.node for rank in ranks if not rank.sees_folder}):
        return f"the node {blind[0]} cannot see {folder}. Put --ckpt.path on storage that all nodes share."
    copies: Counter[str] = Counter()
    for rank in ranks:
        copies[rank.node] += rank.copy
    for rank in ranks:
        if copies[rank.node] + SPARE > rank.free_memory:
            return (
                f"its copy needs {gigabytes(copies[rank.node])} of host memory on {rank.node}, "
                f"which has {gigabytes(rank.free_memory)} free."
            )
    return lack_of_room(folder, sum(rank.share + exports * rank.export for rank in ranks))


def lack_of_room(folder: Path, size: float) -> str | None:
    """The cause in words, if the folder, which need not exist yet, has no room for that many bytes. Blocking."""
    folder = folder.absolute()
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if size + SPARE <= free:
        return None
    return (
        f"the run needs {gigabytes(size + SPARE)} in {folder}, which has {gigabytes(free)} free. "
        "Free some space, or move --ckpt.path to a larger disk."
    )


def gigabytes(size: float) -> str:
    return f"{size / 1e6:,.1f} MB" if size < 1e8 else f"{size / 1e9:,.{int(size < 1e10)}f} GB"
