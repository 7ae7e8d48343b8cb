"""The parts of a step on a GPU: one flash kernel for all rows, which reads no more of the cache than each row sees.

A layer that the kernel does not fit, such as one with sinks or capped scores, is left to the plain parts.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, groupby

import numpy as np
import torch
from torch import Tensor

from async_rlhf.engines.local.attention import Decode, Kernel, MaskRule, Part, Prefill
from async_rlhf.engines.local.cache import Cache
from async_rlhf.models.device import has_flash_attention, upload
from async_rlhf.models.torch_private import flash_attention


class FlashDecode:
    """What `Decode` does, with the same arguments."""

    def __init__(self, span: slice, cache: Cache, positions: Tensor, longest: int) -> None:
        self._plain = Decode(span, cache, positions, longest)
        self._span, self._cache, self._positions = span, cache, positions
        self._windows = _Windows(longest)
        self._layouts: dict[tuple[int, int], tuple[Tensor, ...]] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: MaskRule, kernel: Kernel) -> Tensor:
        if not (_fits(query, value, kernel) and (window := self._windows[rule])):
            return self._plain.attend(layer, query, key, value, rule, kernel)
        _, heads, channels = key.shape
        keys, values = (tensor.view(-1, 1, channels) for tensor in self._cache.layer(layer, key, value))
        lines, *bounds = self._layout(heads, window)
        keys[lines, 0], values[lines, 0] = key[self._span], value[self._span]
        # Each key head is a sequence with one query, whose heads share it. The kernel then splits long ones up.
        grouped = query[self._span].reshape(lines.numel(), -1, channels)
        output = flash_attention(grouped, keys, values, *bounds, longest=(1, window), scale=kernel.scale)
        return output.reshape(len(lines), -1, channels)

    def _layout(self, heads: int, window: int) -> tuple[Tensor, ...]:
        """The lines of the cache that the new tokens take, and the kernel's bounds."""
        if (heads, window) not in self._layouts:
            sequences = torch.arange(len(self._positions) * heads + 1, device=self._positions.device)
            positions = self._positions[:, None].expand(-1, heads)
            lines = sequences[:-1].view(-1, heads) * self._cache.positions + positions
            lengths = (positions + 1).clamp(max=window).flatten()
            ends = lines.flatten() + 1
            starts = torch.cat([ends - lengths, ends[-1:]])
            self._layouts[heads, window] = lines, sequences.int(), starts.int(), lengths.int()
        return self._layouts[heads, window]


class FlashPrefill:
    """What some `Prefill`s do that follow each other, and have one cache."""

    def __init__(self, prefills: Sequence[Prefill], device: torch.device) -> None:
        self._prefills, self._cache, self._device = prefills, prefills[0].cache, device
        self._span = slice(prefills[0].span.start, prefills[-1].span.stop)
        self._new = [each.span.stop - each.span.start for each in prefills]
        self._kept = [each.prefix.positions if each.prefix else 0 for each in prefills]
        self._lengths = [new + kept for new, kept in zip(self._new, self._kept, strict=True)]
        self._windows = _Windows(max(self._lengths))
        self._has_blocks = any(each.blocks for each in prefills)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: MaskRule, kernel: Kernel) -> Tensor:
        looks_ahead = kernel.two_way and self._has_blocks
        if looks_ahead or not (_fits(query, value, kernel) and (window := self._windows[rule])):
            return torch.cat([each.attend(layer, query, key, value, rule, kernel) for each in self._prefills])
        keys, values = self._cache.layer(layer, key, value)
        tokens, slots, positions = self._copies
        keys[slots, :, positions], values[slots, :, positions] = key[tokens], value[tokens]
        for each in self._prefills:
            if prefix := each.prefix:
                kept = (each.slots, slice(None), slice(prefix.positions))
                keys[kept], values[kept] = prefix.layer(layer, key, value)
        query_starts, first_slots, lengths = self._bounds
        return flash_attention(
            query[self._span],
            _by_token(keys),
            _by_token(values),
            query_starts,
            first_slots * (keys.shape[1] * keys.shape[2]),
            lengths,
            longest=(max(self._new), max(self._lengths)),
            scale=kernel.scale,
            window=window,
        )

    @cached_property
    def _copies(self) -> Sequence[Tensor]:
        """Each token that goes into the cache, once for each row of its group, with the slot and the position."""
        grids = []
        for each, new, kept in zip(self._prefills, self._new, self._kept, strict=True):
            slots, offsets = np.mgrid[each.slots, :new].reshape(2, -1)
            grids.append([each.span.start + offsets, slots, kept + offsets])
        return upload(torch.from_numpy(np.concatenate(grids, axis=1)), self._device).unbind()

    @cached_property
    def _bounds(self) -> Sequence[Tensor]:
        slots = [each.slots.start for each in self._prefills]
        bounds = list(accumulate(self._new, initial=0)), [*slots, slots[-1]], self._lengths
        return [upload(torch.tensor(each, dtype=torch.int32), self._device) for each in bounds]


def flash_prefills(prefills: Sequence[Prefill], device: torch.device) -> list[Part]:
    return [FlashPrefill(list(same), device) for _, same in groupby(prefills, key=lambda each: each.cache)]


class _Windows(dict[MaskRule, int | None]):
    """How many tokens a rule lets a token see, itself included, up to a length. None for one that is no window."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __missing__(self, rule: MaskRule) -> int | None:
        keys = np.arange(self._length)[None]
        queries = keys[0, -2:, None]  # two, which tells a window from fixed chunks
        visible = rule(0, 0, torch.from_numpy(queries), torch.from_numpy(keys)).numpy()
        window = int(visible[-1].sum())
        self[rule] = window if np.array_equal(visible, (keys <= queries) & (keys > queries - window)) else None
        return self[rule]


def _fits(query: Tensor, value: Tensor, kernel: Kernel) -> bool:
    plain = kernel.softcap is None and kernel.sinks is None and query.shape[2] == value.shape[2]
    return plain and query.stride(2) == 1 and has_flash_attention(query)


def _by_token(cached: Tensor) -> Tensor:
    """A layer's cache as [token, head, channel], where a slot's tokens start at `slot * heads * positions`."""
    slots, heads, positions, channels = cached.shape
    tokens = ((slots - 1) * heads + 1) * positions
    return cached.as_strided((tokens, heads, channels), (channels, positions * channels, 1))
