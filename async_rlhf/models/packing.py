"""Which samples a rank computes together, and how they lie in one row of tokens without padding."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from async_rlhf.types import Floats, Ints, Trajectory

# Attention holds a copy of a shared prompt's keys and values per sample. This bounds them, in token budgets.
MAX_EXPANSION = 4


@dataclass(frozen=True, slots=True, eq=False)
class ModelInput:
    """What a model is fed for one sample, and where its output is read."""

    prompt: Ints  # computed once for the rows of a pack that have the same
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

    def __len__(self) -> int:
        return len(self.prompt) + len(self.rest)


def by_prompt(rows: Sequence[ModelInput]) -> list[list[int]]:
    groups = defaultdict(list)
    for index, row in enumerate(rows):
        groups[row.prompt.tobytes()].append(index)
    return list(groups.values())


def _units_by_prompt(rows: Sequence[ModelInput]) -> list[list[list[int]]]:
    """The units, grouped by the prompt of their first row. A row that names no unit is one by itself."""
    groups = defaultdict(list)
    for unit, run in groupby(range(len(rows)), key=lambda index: rows[index].unit):
        for members in ([index] for index in run) if unit is None else [list(run)]:
            groups[rows[members[0]].prompt.tobytes()].append(members)
    return list(groups.values())


def _beyond_prompt(rows: Sequence[ModelInput], unit: list[int]) -> int:
    """The tokens that a unit adds to a pack which has its first row's prompt already."""
    first, *others = (rows[index] for index in unit)
    return len(first.rest) + sum(len(r.rest) if np.array_equal(r.prompt, first.prompt) else len(r) for r in others)


def share_of(rows: Sequence[ModelInput], rank: int, ranks: int) -> list[int]:
    """Line the groups up and cut the line into equal numbers of tokens, so that at most ranks - 1 groups are split."""
    units = [(unit, len(group)) for group in _units_by_prompt(rows) for unit in group]
    costs = np.array([_beyond_prompt(rows, unit) + len(rows[unit[0]].prompt) / sharers for unit, sharers in units])
    owners = (costs.cumsum() - costs / 2) * ranks // costs.sum()
    return [index for (unit, _), owner in zip(units, owners, strict=True) if owner == rank for index in unit]


def micro_batches(rows: Sequence[ModelInput], budget: int, max_units: int | None) -> list[list[int]]:
    """Few batches of at most `budget` computed tokens. A unit that is longer gets a batch of its own."""
    limits = np.array([budget, MAX_EXPANSION * budget, max_units or len(rows)])

    # Cut each group into runs that fit. A load counts computed tokens, tokens without sharing, and units.
    runs: list[tuple[np.ndarray, list[int]]] = []
    for group in _units_by_prompt(rows):
        for unit in group:
            added = np.array([_beyond_prompt(rows, unit), sum(len(rows[index]) for index in unit), 1])
            if unit is not group[0] and (runs[-1][0] + added <= limits).all():
                runs[-1][0][:] += added
                runs[-1][1].extend(unit)
            else:
                added[0] += len(rows[unit[0]].prompt)
                runs.append((added, list(unit)))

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


class Segment(NamedTuple):
    """A run of a pack's tokens. It attends to itself causally, and to all of the segment with its shared prompt."""

    span: range
    parent: int | None = None


class Pack:
    """Rows laid end to end. A prompt that several rows share comes once, followed by the rest of each."""

    def __init__(self, rows: Sequence[ModelInput], device: torch.device) -> None:
        self.device = device
        self.segments: list[Segment] = []
        self.windows: set[int | None] = set()  # the sliding windows that attention layers have asked for
        tokens: list[Ints] = []
        positions: list[np.ndarray] = []

        def add(ids: Ints, position: int = 0, parent: int | None = None) -> range:
            start = self.segments[-1].span.stop if self.segments else 0
            span = range(start, start + len(ids))
            if span:
                self.segments.append(Segment(span, parent))
                tokens.append(ids)
                positions.append(position + np.arange(len(ids)))
            return span

        self.places: list[np.ndarray] = [np.empty(0)] * len(rows)  # per row: where its tokens lie in the pack
        for group in by_prompt(rows):
            prompt = rows[group[0]].prompt
            if len(group) == 1:
                self.places[group[0]] = _indices(add(np.concatenate([prompt, rows[group[0]].rest])))
                continue
            parent, shared = len(self.segments), add(prompt)
            for index in group:
                self.places[index] = _indices(shared, add(rows[index].rest, len(prompt), parent))

        reads = [places[row.reads] for row, places in zip(rows, self.places, strict=True)]
        self.tokens, self.positions = self.tensor(tokens)[None], self.tensor(positions)[None]
        self.reads, self.targets = self.tensor(reads), self.tensor([row.targets for row in rows])

    def tensor(self, parts: Sequence[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts, dtype=np.int64)).to(self.device)

    @cached_property
    def varlen(self) -> tuple[Tensor, Tensor, Tensor, int, int]:
        """For a variable-length kernel: all segments' key indices, query and key offsets, and the longest of each."""
        keys = [
            _indices(span) if parent is None else _indices(self.segments[parent].span, span)
            for span, parent in self.segments
        ]
        query_lengths, key_lengths = [len(span) for span, _ in self.segments], [len(indices) for indices in keys]
        query_offsets = self.tensor([np.cumsum([0, *query_lengths])]).int()
        key_offsets = self.tensor([np.cumsum([0, *key_lengths])]).int()
        return self.tensor(keys), query_offsets, key_offsets, max(query_lengths), max(key_lengths)


def _indices(*spans: range) -> np.ndarray:
    return np.concatenate([np.arange(span.start, span.stop) for span in spans])
