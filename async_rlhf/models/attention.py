"""Attention over a pack. It follows the pack's segments, so no mask over the whole pack is ever built."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from async_rlhf.models.device import has_flash_attention
from async_rlhf.models.packing import Pack

NAME = "async_rlhf_packed"


@contextmanager
def packed_attention(model: PreTrainedModel) -> Iterator[None]:
    """Inside, the model takes a `pack` keyword. Outside it is an ordinary model, which an engine may share."""
    AttentionInterface.register(NAME, attend)
    previous = model.config._attn_implementation
    model.config._attn_implementation = NAME
    try:
        yield
    finally:
        model.config._attn_implementation = previous


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    pack: Pack,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, heads, tokens, width] in, [1, tokens, heads, width] out."""
    if attention_mask is not None or any(
        others.get(name) is not None for name in ("s_aux", "position_bias", "indices")
    ):
        raise NotImplementedError("its attention has sinks, a bias or a mask of its own")
    pack.windows.add(sliding_window)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary embeddings leave float32
    if not softcap and has_flash_attention(query, value):
        return attend_at_once(query, key, value, pack, scale, sliding_window), None

    lengths = [len(segment.span) for segment in pack.segments]
    queries, keys, values = (states.split(lengths, dim=2) for states in (query, key, value))
    outputs = []
    for q, k, v, (_, parent) in zip(queries, keys, values, pack.segments, strict=True):
        if parent is not None:
            k, v = torch.cat([keys[parent], k], dim=2), torch.cat([values[parent], v], dim=2)
        outputs.append(_attend_segment(q, k, v, scale, sliding_window, softcap).transpose(1, 2))
    return torch.cat(outputs, dim=1), None


def attend_at_once(query: Tensor, key: Tensor, value: Tensor, pack: Pack, scale: float, window: int | None) -> Tensor:
    """One flash kernel for all segments. Its causal mask aligns a segment's last query with its last key."""
    from torch.nn.attention.varlen import varlen_attn

    key_indices, *layout = pack.varlen
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    output: Any = varlen_attn(
        query.contiguous(),
        key.index_select(0, key_indices),
        value.index_select(0, key_indices),
        *layout,  # type: ignore[arg-type]
        scale=scale,
        window_size=(window - 1 if window else -1, 0),
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return output[None]


def _attend_segment(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, cap: float | None) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    if queries == keys and not cap and (not window or keys <= window):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    if window:
        visible = visible.triu(keys - queries - window + 1)
    if not cap:
        return F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
    k, v = (states.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for states in (k, v))
    scores = torch.tanh(q @ k.mT * (scale / cap)) * cap
    return scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(v.dtype) @ v
