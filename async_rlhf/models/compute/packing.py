"""Which samples a rank computes, and which of them together."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from async_rlhf.models.compute.prefixes import PrefixTree
from async_rlhf.routing import Routing
from async_rlhf.token_arrays import TokenArrays, read_ids
from async_rlhf.types import Image, Images, Ints, TokenSequence

# Different prompts are kept together for a common prefix of this many tokens. Less is chance, or a template's header.
MIN_PREFIX = 64
FIRST_IMAGE_KEY = 2**30  # above every token id


@dataclass(frozen=True, slots=True, eq=False)
class ModelInput:
    """What a model is fed for one sample, and where its output is read."""

    prompt: Ints  # rows with the same are kept together, however short it is
    rest: Ints
    reads: np.ndarray  # positions in prompt + rest
    targets: Ints  # per read: the token whose log-probability is wanted
    unit: int | None = None  # consecutive rows with one number are never split over ranks or micro-batches
    arrays: TokenArrays = field(default_factory=dict)  # per read
    images: Images = ()
    routing: Routing | None = None  # the experts that its tokens are to take

    @classmethod
    def of_actions(cls, sequence: TokenSequence, *, routed: bool = False) -> Self:
        """Read before each action. The last action, and whatever follows it, is never fed.

        The array "targets" names other tokens to read than the actions.
        """
        actions = np.flatnonzero(sequence.action_mask)
        prompt, response = sequence.prompt_ids, sequence.response_ids
        rest = response[: actions.max(initial=0)]
        images = tuple(placed for placed in sequence.images if placed.start < len(prompt) + len(rest))
        targets = sequence.arrays.get("targets", response[actions])
        reads, arrays = sequence.reads, sequence.arrays
        routing = Routing.of(arrays, reads) if routed else None
        return cls(prompt, rest, reads, targets, arrays=arrays, images=images, routing=routing)

    @classmethod
    def of_last_token(cls, prompt: ArrayLike, rest: ArrayLike = (), images: Images = ()) -> Self:
        prompt, rest = np.asarray(prompt, np.int32), np.asarray(rest, np.int32)
        return cls(prompt, rest, np.array([len(prompt) + len(rest) - 1]), np.zeros(1, np.int32), images=images)

    @property
    def tokens(self) -> Ints:
        return np.concatenate([self.prompt, self.rest])

    @property
    def shared_reads(self) -> NDArray[np.bool_]:
        """Per read: whether the head computes it once for all rows that ask the same of the same prefix.

        That is so where every token is read, as a datum's are, unless the read has picks or a grammar.
        """
        shared = np.full(len(self.reads), len(self.reads) == len(self))
        for name in self.arrays.keys() & {"top_ids", "kept_ids", "barred_ids"} if shared.any() else ():
            shared[read_ids([(len(shared), self.arrays)], name)[0]] = False
        if "allowed" in self.arrays and shared.any():
            shared &= ~self.arrays["allowed"].astype(bool)
        return shared

    @property
    def own_reads(self) -> int:
        """How many reads it may add to those that go with its tokens."""
        if len(self.reads) != len(self):
            return len(self.reads[1:])  # the first is at its prompt's end
        return int(np.count_nonzero(~self.shared_reads[:-1] | (self.targets[:-1] != self.tokens[1:])))

    def __len__(self) -> int:
        return len(self.prompt) + len(self.rest)


def prefix_tree(rows: Sequence[ModelInput]) -> PrefixTree:
    """The rows' tree. A prefix is the same only if its images are, so each image counts as a token of its own.

    Nor is it the same if its tokens took other experts: each sample keeps its sampler's, whatever it is packed with.
    A pack fills in an image's tokens together, so it is shared only if all of them took the same.
    """
    numbers: dict[tuple[Image, bytes], int] = {}
    sequences = [row.tokens for row in rows]
    for row, tokens in zip(rows, sequences, strict=True):
        for image, start, end in row.images:
            experts = row.routing.digests[start:end].tobytes() if row.routing else b""
            tokens[start:end] = numbers.setdefault((image, experts), FIRST_IMAGE_KEY + len(numbers))
    if any(row.routing for row in rows):
        pairs = zip(rows, sequences, strict=True)
        sequences = [own.astype(np.int64) << 32 | (row.routing.digests if row.routing else 0) for row, own in pairs]
    return PrefixTree.of(sequences)


class _Line:
    """The units of some rows, lined up in the order of their first rows' prefix tree.

    A row that names no unit is one by itself. A stretch of the line computes what each of its units adds, and again the
    prefix that its first unit shares.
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
        # Equal responses add no tokens, but the output head runs for each.
        self.reads = np.array([sum(row.own_reads for row in unit) for unit in members], np.int64)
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
