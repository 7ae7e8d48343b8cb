"""Attention over a key-value cache, plugged into a transformers model through its attention interface.

A step is one flat sequence: a token for every row that is decoding, then the prompts that are being admitted, less
what is kept of them. All other layers treat tokens one by one, so only attention has to know which is which, and
nothing is padded.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from async_rlhf.engines.local.cache import Cache, transposes
from async_rlhf.engines.local.images import Blocks

IMPLEMENTATION = "async_rlhf_rollout"
QUERY_CHUNK = 1024  # bounds the masks and scores of a long prompt

MaskRule = Callable[[int, int, Tensor, Tensor], Tensor]  # (batch, head, query position, key position) -> visible


@dataclass(frozen=True, slots=True)
class Kernel:
    """Softmax attention on [batch, head, token, channel], with the variations that a layer may ask for."""

    scale: float
    softcap: float | None
    sinks: Tensor | None  # per query head, a logit that takes weight and gives nothing
    two_way: bool = False  # an image's tokens see each other

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        if self.softcap is None and self.sinks is None:
            return nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=self.scale)
        return self.grouped(query, key, value, mask)

    def grouped(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """Attend by plain matrix products, which take keys in any layout and several query heads per key head."""
        by_key, by_query = (*key.shape[:2], -1), (*query.shape[:3], -1)
        scores = (query.reshape(*by_key, query.shape[3]) @ key.mT).view(by_query)
        weights = self.weights(scores.float(), mask).to(value.dtype)
        return (weights.reshape(*by_key, key.shape[2]) @ value).view(by_query)

    def weights(self, scores: Tensor, mask: Tensor) -> Tensor:
        if self.softcap is None:
            scores = torch.add(mask, scores, alpha=self.scale)
        else:
            scores = torch.add(mask, torch.tanh(scores * (self.scale / self.softcap)), alpha=self.softcap)
        if self.sinks is None:
            return scores.softmax(dim=-1)
        sinks = self.sinks.view(1, scores.shape[1], -1, 1).expand(*scores.shape[:3], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(dim=-1)[..., :-1]


class Part(Protocol):
    """Some of a step's tokens."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: MaskRule, kernel: Kernel) -> Tensor:
        """Cache their keys and values, and return their outputs. It is given all of the step's tokens."""


class Decode:
    """The part of a step that decodes: its tokens in `span`, one for each row in the first slots of a cache."""

    def __init__(self, span: slice, cache: Cache, positions: Tensor, longest: int) -> None:
        self._span = span
        self._cache = cache
        self._positions = positions
        self._slots = torch.arange(len(positions), device=positions.device)
        self._longest = longest
        self._masks: dict[MaskRule, Tensor] = {}
        self._bags: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: MaskRule, kernel: Kernel) -> Tensor:
        keys, values = self._cache.layer(layer, key, value)
        rows, heads, room, channels = self._slots.shape[0], *keys.shape[1:]
        if query.shape[0] != rows:
            query, key, value = query[self._span], key[self._span], value[self._span]
        keys[self._slots, :, self._positions] = key if key.dtype == keys.dtype else key.float()
        values[self._slots, :, self._positions] = value
        if (mask := self._masks.get(rule)) is None:
            mask = self._masks[rule] = _additive_mask(rule, self._positions, self._longest, keys.dtype)[:, None, None]
        # Query heads that share a key head pose as its tokens, so the cache is never repeated.
        if not transposes(keys):
            seen = (slice(rows), slice(None), slice(self._longest))
            return kernel(query.unflatten(1, (heads, -1)), keys[seen], values[seen], mask).flatten(1, 2)
        scores = self._product(query.float(), keys.mT, channels).view(rows, heads, -1, room)
        weights = kernel.weights(scores.narrow(3, 0, self._longest), mask).to(values.dtype)
        return self._product(weights, values, self._longest).view(rows, query.shape[1], -1)

    def _product(self, weights: Tensor, table: Tensor, terms: int) -> Tensor:
        """`weights.view(rows, heads, -1, terms) @ table[:rows, :, :terms]` as a matrix, by sums of the table's lines.

        For hundreds of products this thin, a CPU's embedding kernel is several times as fast as its BLAS.
        """
        weights, (_, heads, height, width) = weights.reshape(-1), table.shape
        if (bags := self._bags.get(shapes := (weights.shape[0], heads, height, terms))) is None:
            first_lines = torch.arange(len(self._slots) * heads, dtype=torch.int32).view(-1, 1, 1) * height
            lines = first_lines + torch.arange(terms, dtype=torch.int32)
            lines = lines.expand(-1, len(weights) // lines.numel(), -1).flatten()
            bags = self._bags[shapes] = lines, torch.arange(0, len(lines), terms, dtype=torch.int32)
        return torch.embedding_bag(table.view(-1, width), *bags, per_sample_weights=weights)[0]


@dataclass(frozen=True, slots=True)
class Prefill:
    """The part of a step that reads a prompt: its tokens in `span`, which follow `prefix`.

    The rows in `slots` share it.
    """

    span: slice
    cache: Cache
    slots: slice
    prefix: Cache | None
    blocks: Blocks = ()

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: MaskRule, kernel: Kernel) -> Tensor:
        keys, values = (tensor[self.slots] for tensor in self.cache.layer(layer, key, value))
        query, key, value = (tensor[self.span].transpose(0, 1)[None] for tensor in (query, key, value))
        start = self.prefix.positions if self.prefix else 0
        end = start + query.shape[2]
        keys[:, :, start:end], values[:, :, start:end] = key, value
        if self.prefix:
            keys[:, :, :start], values[:, :, :start] = self.prefix.layer(layer, key, value)
            key, value = keys[:1, :, :end], values[:1, :, :end]
        return _attend_prompt(query, key, value, rule, kernel, self.blocks if kernel.two_way else ())


class DecodeStep:
    """The layout of one forward pass."""

    def __init__(self, parts: Sequence[Part], two_way: frozenset[str]) -> None:
        self.two_way = two_way  # types of layer
        self.rotations: tuple[Tensor, Tensor] | None = None  # a `LeanBlock` leaves them here for the next
        self._parts = parts
        self._layers = 0  # counting calls also serves models that run a layer twice

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: MaskRule, kernel: Kernel) -> Tensor:
        """Takes and returns [token, head, channel]."""
        if query.dtype != value.dtype or key.dtype != value.dtype:  # under autocast, rotary embeddings give float32
            query, key = query.to(value.dtype), key.to(value.dtype)
        layer, self._layers = self._layers, self._layers + 1
        return _joined([part.attend(layer, query, key, value, rule, kernel) for part in self._parts])


def _attend_prompt(query: Tensor, key: Tensor, value: Tensor, rule: MaskRule, kernel: Kernel, blocks: Blocks) -> Tensor:
    """Attend over a prompt. The queries belong to its last tokens, since a prefix may be cached."""
    attend, length = kernel.__call__, key.shape[2]
    # Keys in a CPU's cache lie channel by channel. For a few queries, reordering them would cost more than attending.
    if key.stride(3) != 1 and key.dtype == query.dtype and query.shape[2] < query.shape[3]:
        attend = kernel.grouped
    else:
        key = key if key.stride(3) == 1 else query.new_empty(key.shape).copy_(key)
        if (groups := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    outputs, end = [], length - query.shape[2]
    for chunk in query.split(QUERY_CHUNK, dim=2):
        start, end = end, end + chunk.shape[2]
        touched = [(max(first, start), last) for first, last in blocks if first < end and start < last]
        seen = max([end, *(last for _, last in touched)])
        mask = _additive_mask(rule, torch.arange(start, end, device=query.device), seen, value.dtype)
        for first, last in touched:
            mask[first - start : last - start, first:last].tril_()  # it hides nothing where it is 0
        outputs.append(attend(chunk, key[:, :, :seen], value[:, :, :seen], mask)[0].transpose(0, 1))
    return _joined(outputs)


def _joined(outputs: list[Tensor]) -> Tensor:
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _additive_mask(rule: MaskRule, positions: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    visible = rule(0, 0, positions[:, None], torch.arange(length, device=positions.device)[None])
    return torch.where(visible, 0.0, -math.inf).to(dtype)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: MaskRule,
    *,
    rollout_step: DecodeStep,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name, argument in others.items():
        if isinstance(argument, Tensor) and name != "position_ids":
            raise NotImplementedError(f"its attention takes `{name}`")
    two_way = ("sliding_attention" if others.get("sliding_window") else "full_attention") in rollout_step.two_way
    kernel = Kernel(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, s_aux, two_way)
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return rollout_step.attend(query, key, value, attention_mask, kernel)[None].contiguous(), None


def _mask_rule(*, mask_function: MaskRule, **_: Any) -> MaskRule:
    """In place of a mask, hand each layer the model's own rule for it, sliding window included."""
    return mask_function


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask_rule)
