"""How a micro-batch's samples lie in one row of tokens without padding, and what each kind of layer needs of that."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from async_rlhf.models.compute.packing import ModelInput, prefix_tree
from async_rlhf.models.parallel.ulysses import SequenceSplit
from async_rlhf.token_arrays import read, read_bytes, read_ids

if TYPE_CHECKING:
    from async_rlhf.models.vision.images import Slots, Vision

# Attention copies a prefix's keys and values for each branch. It holds at most this many per token of the pack.
MAX_EXPANSION = 4

Segment = tuple[np.ndarray, int]  # the indices of the tokens that it sees, and how many of the last are its own


class Segments(NamedTuple):
    """Consecutive segments of a pack, with the keys that each attends to: those of its prefix, and then its own."""

    query_lengths: list[int]
    key_lengths: list[int]
    key_indices: Tensor
    query_offsets: Tensor  # the lengths summed up from 0, for a variable-length kernel
    key_offsets: Tensor
    causal: bool
    layouts: dict[object, object]  # by what kernels have asked for

    @property
    def bounds(self) -> tuple[Tensor, Tensor, int, int]:
        return self.query_offsets, self.key_offsets, max(self.query_lengths), max(self.key_lengths)


class Pack:
    """The prefix tree of some rows, laid end to end. A prefix that several rows have in common comes once.

    A segment is what one row adds to those before it. So there is one for each leaf, however often the tree forks.
    An *index* counts in the whole pack. With a `split`, the tensors for the model hold this rank's `own` indices.
    """

    def __init__(
        self,
        rows: Sequence[ModelInput],
        device: torch.device,
        vision: "Vision | None" = None,
        split: SequenceSplit | None = None,
    ) -> None:
        self.device, self.split = device, split
        self.size = 0
        self.indices: list[np.ndarray] = [np.empty(0)] * len(rows)  # per row: where its tokens lie in the pack
        self.segments: list[Segment] = []
        self.blocks: list[Segment] = []  # the images, in the layers of these types:
        self.two_way = vision.two_way if vision and any(row.images for row in rows) else frozenset()
        self.layouts: dict[object, object] = {}  # by what layers have asked for
        tokens, positions, slots = [], [], []
        indices = np.empty(0, np.int64)
        for index, shared, added in zip(*prefix_tree(rows), strict=True):
            row = rows[index]
            self.indices[index] = indices = np.concatenate([indices[:shared], self.size + np.arange(added)])
            tokens.append(row.tokens[shared:])
            positions.append((vision.positions(len(row), row.images) if vision else np.arange(len(row)))[..., shared:])
            self.size += int(added)
            if added:
                self.segments.append((indices, int(added)))
            if new := tuple(placed for placed in row.images if placed.start >= shared):
                assert vision, "the samples have images, and this model is given none"
                slots += [each._replace(indices=indices[each.indices]) for each in map(vision.slots, new)]
                self.blocks += [(indices[:end], end - start) for start, end in vision.blocks(new)]

        self.own = own = split.share(self.size) if split else slice(0, self.size)
        self.slots: list[Slots] = [each.within(own.start, own.stop) for each in slots]
        self.tokens, self.positions = (self._own_part(parts).unsqueeze(-2) for parts in (tokens, positions))

        reads = np.concatenate([indices[row.reads] for row, indices in zip(rows, self.indices, strict=True)])
        targets = np.concatenate([row.targets for row in rows])
        self._arrays = [(len(row.reads), row.arrays) for row in rows]
        self._read_count, self._firsts = len(reads), self._first_equals(rows, reads, targets)
        is_first = True if self._firsts is None else self._firsts == np.arange(len(reads))
        self._own_reads = np.flatnonzero((own.start <= reads) & (reads < own.stop) & is_first)
        if split:  # the head must run on every rank, so each has a spare read
            self._own_reads = np.append(self._own_reads, len(reads))
        self.reads = self.tensor([np.append(reads - own.start, 0)[self._own_reads]])
        self.targets = self.tensor([self._at_reads(targets)])

    def _first_equals(self, rows: Sequence[ModelInput], reads: np.ndarray, targets: np.ndarray) -> np.ndarray | None:
        """For each read, the first that asks the head for the same. It is None unless several rows share reads."""
        shared = [row.shared_reads for row in rows]
        if sum(each.any() for each in shared) < 2:
            return None
        apart = np.where(np.concatenate(shared), -1, np.arange(len(reads)))
        temperatures = read(self._arrays, "temperatures", 0.0)
        questions = np.stack([reads, targets, temperatures, apart], axis=1)
        _, firsts, groups = np.unique(questions, axis=0, return_index=True, return_inverse=True)
        return firsts[groups.ravel()]

    def tensor(self, parts: Sequence[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts, axis=-1, dtype=np.int64)).to(self.device)

    def _own_part(self, parts: Sequence[np.ndarray]) -> Tensor:
        padding = np.zeros((*parts[0].shape[:-1], max(self.own.stop - self.size, 0)), np.int64)
        return self.tensor([np.concatenate([*parts, padding], axis=-1)[..., self.own]])

    @property
    def computed(self) -> int:
        """This rank's tokens, without padding."""
        return len(range(self.size)[self.own])

    def array(self, name: str, default: ArrayLike | None = None) -> np.ndarray:
        """The entries of the rows' per-token array that go with `reads`. A read that has none gets `default`."""
        return self._at_reads(read(self._arrays, name, default))

    def ids(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The token ids that this array has for `reads`, without padding: each one's index in `reads`, and the ids."""
        indices, ids = read_ids(self._arrays, name)
        own = np.full(self._read_count + 1, -1)
        own[self._own_reads] = np.arange(len(self._own_reads))
        return own[indices][own[indices] >= 0], ids[own[indices] >= 0]

    def allowed(self) -> list[bytes | None] | None:
        """What a grammar allowed at each of `reads`, or None if no row had one."""
        if not self.has("allowed"):
            return None
        entries = [*read_bytes(self._arrays, "allowed"), None]  # with the spare read's
        return [entries[index] for index in self._own_reads]

    def has(self, name: str) -> bool:
        """Whether any row has this array."""
        return any(name in arrays for _, arrays in self._arrays)

    def _at_reads(self, values: np.ndarray) -> np.ndarray:
        spare = np.ones((1, *values.shape[1:]), values.dtype)
        return np.concatenate([values, spare])[self._own_reads]

    def gather(self, values: Tensor) -> Tensor:
        """Collective: from the results at `reads` to those at all reads of all rows."""
        if not self.split and self._firsts is None:
            return values
        whole = values.new_zeros(self._read_count + 1, *values.shape[1:])
        whole = whole.index_copy(0, self.tensor([self._own_reads]), values)
        whole = self.split.total(whole) if self.split else whole
        return whole[:-1].clone() if self._firsts is None else whole.index_select(0, self.tensor([self._firsts]))

    def row_means(self, values: Tensor) -> Tensor:
        """Collective: from [own tokens, width] to the mean over each row's tokens."""
        own = [
            indices[(self.own.start <= indices) & (indices < self.own.stop)] - self.own.start
            for indices in self.indices
        ]
        rows = zip(self.tensor(own).split([len(indices) for indices in own]), self.indices, strict=True)
        means = torch.stack([values[mine].sum(0) / len(indices) for mine, indices in rows])
        return self.split.total(means) if self.split else means

    def layout(self, window: int | None, chunk: int | None = None) -> list[Segments]:
        """All segments, for attention with this sliding window or in chunks of this size."""
        if (window, chunk) not in self.layouts:
            segments = list(_in_chunks(self.segments, chunk)) if chunk else self.segments
            self.layouts[window, chunk] = self._in_parts(segments, window, causal=True)
        return self.layouts[window, chunk]  # type: ignore[return-value]

    def image_layout(self, window: int | None) -> tuple[Tensor, list[Segments]]:
        """The indices of the images' tokens, and a segment for each image."""
        if (window, "images") not in self.layouts:
            indices = self.tensor([indices[-own:] for indices, own in self.blocks])
            self.layouts[window, "images"] = indices, self._in_parts(self.blocks, window, causal=False)
        return self.layouts[window, "images"]  # type: ignore[return-value]

    def _in_parts(self, segments: Sequence[Segment], window: int | None, *, causal: bool) -> list[Segments]:
        """The segments in as few parts as MAX_EXPANSION allows. Keys that have left the window are left out."""
        keys = [indices[-(own + window - 1) :] if window else indices for indices, own in segments]
        parts: list[tuple[list[int], list[int]]] = []
        room = 0
        for (_, own), indices in zip(segments, keys, strict=True):
            if len(indices) > room:
                parts.append(([], []))
                room = MAX_EXPANSION * self.size
            parts[-1][0].append(own)
            parts[-1][1].append(len(indices))
            room -= len(indices)
        # A copy to a GPU waits for all work before it, so the parts travel together.
        key_indices = self.tensor(keys).split([sum(key_lengths) for _, key_lengths in parts])
        sums = [np.cumsum([0, *lengths]) for part in parts for lengths in part]
        offsets = self.tensor(sums).int().split([len(part) for part in sums])
        return [
            Segments(*part, indices, query_offsets, key_offsets, causal, {})
            for part, indices, query_offsets, key_offsets in zip(
                parts, key_indices, offsets[::2], offsets[1::2], strict=True
            )
        ]


def _in_chunks(segments: Sequence[Segment], chunk: int) -> Iterator[Segment]:
    for indices, own in segments:
        first = len(indices) - own
        for start, end in pairwise([*range(first - first % chunk, len(indices), chunk), len(indices)]):
            yield indices[start:end], end - max(start, first)
