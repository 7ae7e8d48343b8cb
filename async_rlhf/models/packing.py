"""Which samples a rank computes together, and how they lie in one row of tokens without padding."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from async_rlhf.models.prefixes import PrefixTree
from async_rlhf.types import Floats, Ints, Trajectory

# Attention copies a prefix's keys and values for each branch. It holds at most this many per token of the pack.
MAX_EXPANSION = 4
# Different prompts are kept together for a common prefix of this many tokens. Less is chance, or a template's header.
MIN_PREFIX = 64


@dataclass(frozen=True, slots=True, eq=False)
class ModelInput:
    """What a model is fed for one sample, and where its output is read."""

    prompt: Ints  # rows with the same are kept together, however short it is
    rest: Ints
    reads: np.ndarray  # positions in prompt + rest
    targets: Ints  # per read: the token whose log-probability is wanted
    unit: int | None = None  # consecutive rows with one number are never split over ranks or micro-batches
    temperatures: Floats | None = None  # per read, if they are not all the run's

    @classmethod
    def of_actions(cls, trajectory: Trajectory) -> Self:
        """Read before each action. The last action, and whatever follows it, is never fed."""
        actions = np.flatnonzero(trajectory.action_mask)
        prompt, response = trajectory.prompt_ids, trajectory.response_ids
        return cls(prompt, response[: actions.max(initial=0)], len(prompt) - 1 + actions, response[actions])

    @classmethod
    def of_last_token(cls, prompt: ArrayLike, rest: ArrayLike = ()) -> Self:
        prompt, rest = np.asarray(prompt, np.int32), np.asarray(rest, np.int32)
        return cls(prompt, rest, np.array([len(prompt) + len(rest) - 1]), np.zeros(1, np.int32))

    @property
    def tokens(self) -> Ints:
        return np.concatenate([self.prompt, self.rest])

    def __len__(self) -> int:
        return len(self.prompt) + len(self.rest)


def prefix_tree(rows: Sequence[ModelInput]) -> PrefixTree:
    return PrefixTree.of([row.tokens for row in rows])


class _Line:
    """The units, in the order of their first rows' prefix tree. A row that names no unit is one by itself.

    A stretch of the line computes what each of its units adds, and again the prefix that its first unit shares.
    """

    def __init__(self, rows: Sequence[ModelInput]) -> None:
        units: list[list[int]] = []
        for unit, run in groupby(range(len(rows)), key=lambda index: rows[index].unit):
            indices = list(run)
            units += [[index] for index in indices] if unit is None else [indices]
        tree = prefix_tree([rows[unit[0]] for unit in units])
        self.units = [units[number] for number in tree.order]
        self.shared = np.append(tree.shared, 0)
        members = [[rows[index] for index in unit] for unit in self.units]
        sizes = [prefix_tree(unit).added.sum() if unit[1:] else len(unit[0]) for unit in members]
        self.added = np.array(sizes, np.int64) - tree.shared
        # Equal responses add no tokens, but the output head runs for each. A row's first read is at its prompt's end.
        self.reads = np.array([sum(len(row.reads[1:]) for row in unit) for unit in members], np.int64)
        self._prompts = np.array([len(unit[0].prompt) for unit in members], np.int64)

    def rows(self, start: int, end: int) -> list[int]:
        return [index for unit in sorted(self.units[start:end]) for index in unit]

    def runs(self, limits: np.ndarray) -> Iterator[tuple[np.ndarray, list[int]]]:
        """Cut each subtree that is worth keeping together into runs within the limits: their loads, and their rows."""
        totals = np.cumsum([np.append(0, part) for part in (self.added, self.reads, np.ones_like(self.added))], axis=1)
        related = self.shared[1:-1] >= np.minimum(self._prompts[:-1], self._prompts[1:]).clip(max=MIN_PREFIX)
        for start, stop in pairwise([0, *np.flatnonzero(~related) + 1, len(self.units)]):
            while start < stop:
                before = totals[:, start] - [self.shared[start], 0, 0]
                fitting = min(map(np.searchsorted, totals, before + limits + 1)) - 1
                ends = np.arange(np.clip(fitting, start + 1, stop), start, -1)
                # Cut where the most tokens are done for each that the next run must compute again.
                end = ends[((totals[0, ends] - totals[0, start]) / (self.shared[ends] + MIN_PREFIX)).argmax()]
                yield totals[:, end] - before, self.rows(start, end)
                start = end


def share_of(rows: Sequence[ModelInput], rank: int, ranks: int) -> list[int]:
    """A stretch of the line for each rank, so that the busiest computes as few tokens as it can."""
    line = _Line(rows)
    totals = np.append(0, np.maximum(line.added, line.reads).cumsum())

    def cuts(most: int) -> list[int]:
        ends = [0]
        for _ in range(ranks):
            start = ends[-1]
            ends.append(max(start, int(totals.searchsorted(totals[start] - line.shared[start] + most, "right")) - 1))
        return ends

    least = bisect_left(range(totals[-1]), len(line.units), key=lambda most: cuts(most)[-1])
    return line.rows(*cuts(least)[rank : rank + 2])


def micro_batches(rows: Sequence[ModelInput], budget: int, max_units: int | None) -> list[list[int]]:
    """Few batches of at most `budget` distinct tokens. A unit that has more gets a batch of its own."""
    limits = np.array([budget, budget, max_units or len(rows)])  # tokens, reads and units
    runs = list(_Line(rows).runs(limits))

    # First fit, largest first.
    loads = np.zeros((len(runs), 3), np.int64)
    batches: list[list[int]] = []
    for load, members in sorted(runs, key=lambda run: -run[0][0]):
        fitting = np.flatnonzero((loads[: len(batches)] + load <= limits).all(axis=1))
        if len(fitting):
            loads[fitting[0]] += load
            batches[fitting[0]] += members
        else:
            loads[len(batches)] = load
            batches.append(members)
    return batches


class Segments(NamedTuple):
    """Consecutive segments of a pack, with the keys that each attends to: those of its prefix, and then its own."""

    query_lengths: list[int]
    key_lengths: list[int]
    key_places: Tensor
    query_offsets: Tensor  # the lengths summed up from 0, for a variable-length kernel
    key_offsets: Tensor


class Pack:
    """The prefix tree of some rows, laid end to end. A prefix that several rows have in common comes once.

    A segment is what one row adds to those before it. So there is one for each leaf, however often the tree forks.
    """

    def __init__(self, rows: Sequence[ModelInput], device: torch.device) -> None:
        self.device = device
        self.places: list[np.ndarray] = [np.empty(0)] * len(rows)  # per row: where its tokens lie in the pack
        self.layouts: dict[int | None, list[Segments]] = {}  # by the sliding windows that layers have asked for
        self._segments: list[tuple[np.ndarray, int]] = []  # a row's places, and how many of the last are its own
        tokens, positions = [], []
        places, size = np.empty(0, np.int64), 0
        for index, shared, added in zip(*prefix_tree(rows), strict=True):
            self.places[index] = places = np.concatenate([places[:shared], size + np.arange(added)])
            tokens.append(rows[index].tokens[shared:])
            positions.append(shared + np.arange(added))
            size += added
            if added:
                self._segments.append((places, int(added)))

        reads = [places[row.reads] for row, places in zip(rows, self.places, strict=True)]
        self.tokens, self.positions = self.tensor(tokens)[None], self.tensor(positions)[None]
        self.reads, self.targets = self.tensor(reads), self.tensor([row.targets for row in rows])

    def tensor(self, parts: Sequence[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts, dtype=np.int64)).to(self.device)

    def layout(self, window: int | None) -> list[Segments]:
        """All segments, in as few parts as MAX_EXPANSION allows. Keys that have left the window are left out."""
        if window in self.layouts:
            return self.layouts[window]
        keys = [places[-(own + window - 1) :] if window else places for places, own in self._segments]
        parts: list[tuple[list[int], list[int]]] = []
        room = 0
        for (_, own), places in zip(self._segments, keys, strict=True):
            if len(places) > room:
                parts.append(([], []))
                room = MAX_EXPANSION * self.tokens.shape[1]
            parts[-1][0].append(own)
            parts[-1][1].append(len(places))
            room -= len(places)
        # A copy to a GPU waits for all work before it, so the parts travel together.
        key_places = self.tensor(keys).split([sum(key_lengths) for _, key_lengths in parts])
        sums = [np.cumsum([0, *lengths]) for part in parts for lengths in part]
        offsets = self.tensor(sums).int().split([len(part) for part in sums])
        self.layouts[window] = [
            Segments(*part, *tensors)
            for part, *tensors in zip(parts, key_places, offsets[::2], offsets[1::2], strict=True)
        ]
        return self.layouts[window]
