"""Attention over a key-value cache, plugged into a transformers model through its attention interface.

A step is one flat sequence: a token for every row that is decoding, then the whole prompts that are being admitted.
All other layers treat tokens one by one, so only attention has to know which is which, and nothing is padded.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "async_rlhf_rollout"
QUERY_CHUNK = 1024  # bounds the masks and scores of a long prompt

MaskRule = Callable[[int, int, Tensor, Tensor], Tensor]  # (batch, head, query position, key position) -> visible


class Cache:
    """Keys and values of every attention layer, as [slot, head, position, channel], written in place.

    Row i of the batch owns slot i. What lies beyond a row's length is stale but finite, and is masked.
    """

    def __init__(self) -> None:
        self.slots = self.positions = 0
        self.tensors: list[Tensor] = []  # keys and values by turns

    def layer(self, index: int, key: Tensor, value: Tensor) -> list[Tensor]:
        if 2 * index == len(self.tensors):
            self.tensors += [
                new.new_zeros(self.slots, new.shape[0], self.positions, new.shape[2]) for new in (key, value)
            ]
        return self.tensors[2 * index : 2 * index + 2]

    def resize(self, slots: int, positions: int) -> None:
        kept_slots, kept_positions = min(slots, self.slots), min(positions, self.positions)
        for index, old in enumerate(self.tensors):  # one at a time, so that the cache never exists twice
            self.tensors[index] = old.new_zeros(slots, old.shape[1], positions, old.shape[3])
            self.tensors[index][:kept_slots, :, :kept_positions] = old[:kept_slots, :, :kept_positions]
        self.slots, self.positions = slots, positions

    def move(self, source: int, target: int, length: int) -> None:
        for tensor in self.tensors:
            tensor[target, :, :length] = tensor[source, :, :length]

    def bytes_per_token(self) -> int:
        return sum(tensor[0, :, 0].nbytes for tensor in self.tensors)


@dataclass(frozen=True, slots=True)
class Prefill:
    """A prompt's place in the step, and the slots of all the rows that start from it."""

    span: slice
    slots: slice


class Step:
    """The layout of one forward pass. The first `decoding` tokens belong to the rows in the first slots."""

    def __init__(self, cache: Cache, positions: Tensor, decoding: int, longest: int, prefills: list[Prefill]) -> None:
        self.cache = cache
        self.decoding = decoding
        self.longest = longest  # among the decoding rows
        self.prefills = prefills
        self.positions = positions[:decoding]
        self.slots = torch.arange(decoding, device=positions.device)
        self.layers = 0  # counting calls also serves models that run a layer twice
        self.masks: dict[MaskRule, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: MaskRule, kernel: "Kernel") -> Tensor:
        """Takes [head, token, channel] and returns [token, head, channel]."""
        keys, values = self.cache.layer(self.layers, key, value)
        self.layers += 1
        outputs = []
        if count := self.decoding:
            keys[self.slots, :, self.positions] = key[:, :count].transpose(0, 1)
            values[self.slots, :, self.positions] = value[:, :count].transpose(0, 1)
            # Query heads that share a key head pose as its tokens, so the cache is read once and never repeated.
            grouped = query[:, :count].transpose(0, 1).unflatten(1, (key.shape[0], -1))
            seen = (slice(count), slice(None), slice(self.longest))
            outputs.append(kernel(grouped, keys[seen], values[seen], self._mask(rule, value.dtype)).flatten(1, 2))
        for prefill in self.prefills:
            span = prefill.span
            keys[prefill.slots, :, : span.stop - span.start] = key[:, span]
            values[prefill.slots, :, : span.stop - span.start] = value[:, span]
            outputs += _attend_prompt(query[:, span], key[:, span], value[:, span], rule, kernel)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _mask(self, rule: MaskRule, dtype: torch.dtype) -> Tensor:
        if rule not in self.masks:
            self.masks[rule] = _additive_mask(rule, self.positions, self.longest, dtype)[:, None, None]
        return self.masks[rule]


@dataclass(frozen=True, slots=True)
class Kernel:
    """Softmax attention on [batch, head, token, channel], with the variations that a layer may ask for."""

    scale: float
    softcap: float | None
    sinks: Tensor | None  # per query head, a logit that takes weight and gives nothing

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        if self.softcap is None and self.sinks is None:
            return nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=self.scale)
        scores = (query @ key.mT).float() * self.scale
        if self.softcap is not None:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        scores += mask
        if self.sinks is not None:
            sinks = self.sinks.view(1, query.shape[1], -1, 1).expand(*scores.shape[:3], 1)
            scores = torch.cat([scores, sinks], dim=-1)
        return scores.softmax(dim=-1)[..., : key.shape[2]].to(value.dtype) @ value


def _attend_prompt(query: Tensor, key: Tensor, value: Tensor, rule: MaskRule, kernel: Kernel) -> list[Tensor]:
    heads, length, _ = query.shape
    if (groups := heads // key.shape[0]) > 1:
        key, value = key.repeat_interleave(groups, dim=0), value.repeat_interleave(groups, dim=0)
    outputs = []
    for start in range(0, length, QUERY_CHUNK):
        end = min(start + QUERY_CHUNK, length)
        mask = _additive_mask(rule, torch.arange(start, end, device=query.device), end, value.dtype)
        output = kernel(query[None, :, start:end], key[None, :, :end], value[None, :, :end], mask)
        outputs.append(output[0].transpose(0, 1))
    return outputs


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
    rollout_step: Step,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name, argument in others.items():
        if isinstance(argument, Tensor) and name != "position_ids":
            raise NotImplementedError(f"its attention takes `{name}`")
    kernel = Kernel(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, s_aux)
    if query.dtype != value.dtype or key.dtype != value.dtype:  # under autocast, rotary embeddings give float32
        query, key = query.to(value.dtype), key.to(value.dtype)
    return rollout_step.attend(query[0], key[0], value[0], attention_mask, kernel)[None].contiguous(), None


def _mask_rule(*, mask_function: MaskRule, **_: Any) -> MaskRule:
    """In place of a mask, hand each layer the model's own rule for it, sliding window included."""
    return mask_function


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask_rule)
