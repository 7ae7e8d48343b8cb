"""Short segments of similar sizes, padded and stacked, so that one call of a plain attention kernel takes them all."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from async_rlhf.models.compute.pack import Segments

MOST_KEYS = 512  # a segment with more is worth a call of its own,
MOST_SCORES = 2**16  # and so is one with more pairs of a query and a key
MOST_FILLER = 0.2  # the share of a stack's queries, and of its keys, that may be padding


class Stacked(NamedTuple):
    """The queries or the keys of some stacks, laid end to end."""

    indices: Tensor
    shapes: list[tuple[int, int]]  # per stack: its segments, and the tokens of each

    def cut(self, states: Tensor) -> list[Tensor]:
        """From [indices, heads, width] to each stack's [segments, heads, tokens, width]."""
        parts = states.split([count * length for count, length in self.shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, self.shapes, strict=True)]


class Stacks(NamedTuple):
    """All segments of a part of a pack, in stacks. Padding repeats a segment's last token."""

    queries: Stacked
    keys: Stacked
    masks: list[Tensor | None]  # per stack of several: [segments, 1, queries, keys], true where a key is seen
    order: Tensor | None  # where each query lies among the stacks'; None if every segment is alone, and in its place


def stacks_of(segments: Segments, window: int | None, *, apart: bool) -> Stacks:
    """The segments in stacks, made once for all layers. With `apart`, each is a stack by itself."""
    if (window, apart) not in segments.layouts:
        sizes = np.array([segments.query_lengths, segments.key_lengths]).T
        groups = [] if apart else _similar(sizes)
        stacked = 0 < len(groups) < len(sizes)
        segments.layouts[window, apart] = _stack(segments, sizes, groups, window) if stacked else _alone(segments)
    return cast(Stacks, segments.layouts[window, apart])


def is_short(queries: int, keys: int) -> bool:
    return keys <= MOST_KEYS and queries * keys <= MOST_SCORES


def _alone(segments: Segments) -> Stacks:
    queries = Stacked(segments.key_indices[:0], [(1, length) for length in segments.query_lengths])
    keys = Stacked(segments.key_indices, [(1, length) for length in segments.key_lengths])
    return Stacks(queries, keys, [None] * len(keys.shapes), None)


def _similar(sizes: np.ndarray) -> list[list[int]]:
    """Groups of segments, from each one's numbers of queries and of keys."""
    groups: list[list[int]] = []
    widest = total = np.zeros(2, np.int64)
    for index in np.lexsort(-sizes.T[::-1]).tolist():
        widest, total = np.maximum(widest, sizes[index]), total + sizes[index]
        if groups and is_short(*widest) and (total >= (1 - MOST_FILLER) * widest * (len(groups[-1]) + 1)).all():
            groups[-1].append(index)
        else:
            groups.append([index])
            widest = total = sizes[index]
    return groups


def _stack(segments: Segments, sizes: np.ndarray, groups: Sequence[list[int]], window: int | None) -> Stacks:
    device, starts = segments.key_indices.device, sizes.cumsum(0) - sizes
    queries, keys, masks = [], [], list[Tensor | None]()
    for group in groups:
        own, seen = sizes[group].T[..., None]
        rows, columns = np.minimum(np.arange(own.max()), own - 1), np.arange(seen.max())
        queries.append(starts[group, :1] + rows)
        keys.append(starts[group, 1:] + np.minimum(columns, seen - 1))
        masks.append(None)
        if len(group) > 1:
            positions = (seen - own + rows)[:, None, :, None]
            last = positions if segments.causal else np.broadcast_to(seen[:, None, None] - 1, positions.shape)
            visible = (columns <= last) & (columns > positions - (window or len(columns)))
            masks[-1] = torch.from_numpy(visible).to(device)
    query_indices, key_indices = (np.concatenate(parts, axis=None) for parts in (queries, keys))
    order = np.unique(query_indices, return_index=True)[1]
    on_device = [torch.from_numpy(indices).to(device) for indices in (query_indices, key_indices, order)]
    return Stacks(
        Stacked(on_device[0], [part.shape for part in queries]),
        Stacked(segments.key_indices[on_device[1]], [part.shape for part in keys]),
        masks,
        on_device[2],
    )
