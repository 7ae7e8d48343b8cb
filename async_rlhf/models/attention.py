"""Attention over a pack. It follows the pack's segments, so no mask over the whole pack is ever built."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, PreTrainedModel

from async_rlhf.models.device import has_flash_attention
from async_rlhf.models.packing import ModelInput, Pack, Segments
from async_rlhf.models.transformers_private import using_attention

logger = logging.getLogger(__name__)

NAME = "async_rlhf_packed"
KERNEL_TOLERANCE = 0.03  # of the norm; rounding to bf16 costs about 0.003, and a wrong mask or scale over 0.1
# Queries are padded over a prefix that is at most this share of them. The causal kernel beats one with a mask.
MAX_PADDING = 0.25


class Heads(NamedTuple):
    """What decides which code the flash kernel runs."""

    queries: int
    keys: int
    width: int
    dtype: torch.dtype
    device: torch.device


@contextmanager
def packed_attention(model: PreTrainedModel) -> Iterator[None]:
    """Inside, the model takes a `pack` keyword. Outside it is an ordinary model, which an engine may share."""
    AttentionInterface.register(NAME, attend)
    with using_attention(model, NAME):
        yield


@torch.compiler.disable  # it follows the pack's segments, so each pack would need a graph of its own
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
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary embeddings leave float32
    if not softcap and has_flash_attention(query, value):
        heads = Heads(query.shape[1], key.shape[1], query.shape[-1], query.dtype, query.device)
        if type(query) is not Tensor or not kernel_fault(heads):  # a fake tensor has no values to try it with
            return attend_at_once(query, key, value, pack, scale, sliding_window), None
    return attend_by_segment(query, key, value, pack, scale, sliding_window, softcap), None


def attend_by_segment(
    query: Tensor, key: Tensor, value: Tensor, pack: Pack, scale: float, window: int | None, cap: float | None = None
) -> Tensor:
    if value.is_cpu and value.dtype == torch.bfloat16:  # on short segments, its kernels take eight times as long
        with torch.autocast("cpu", enabled=False):
            return attend_by_segment(query.float(), key.float(), value.float(), pack, scale, window, cap).bfloat16()

    def kernel(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
        queries = q[None].transpose(1, 2).split(segments.query_lengths, dim=2)
        keys, values = (states[None].transpose(1, 2).split(segments.key_lengths, dim=2) for states in (k, v))
        outputs = [_attend_segment(*states, scale, window, cap) for states in zip(queries, keys, values, strict=True)]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)

    return _attend_in_parts(kernel, query, key, value, pack.layout(window))


def attend_at_once(query: Tensor, key: Tensor, value: Tensor, pack: Pack, scale: float, window: int | None) -> Tensor:
    """One flash kernel for many segments. Its causal mask aligns a segment's last query with its last key."""
    from torch.nn.attention.varlen import varlen_attn

    # torch 2.11 has no such switch, and passes grouped heads straight to the kernel.
    grouped = {"enable_gqa": query.shape[1] != key.shape[1]} if _takes_gqa(varlen_attn) else {}

    def kernel(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
        output: Any = varlen_attn(
            q.contiguous(),
            k,
            v,
            segments.query_offsets,
            segments.key_offsets,
            max(segments.query_lengths),
            max(segments.key_lengths),
            scale=scale,
            window_size=(window - 1 if window else -1, 0),
            **grouped,  # type: ignore[arg-type]
        )
        return output[None]

    return _attend_in_parts(kernel, query, key, value, pack.layout(window))


def _attend_in_parts(
    kernel: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, parts: list[Segments]
) -> Tensor:
    """Give `kernel` each part's queries and its copies of keys and values, all as [tokens, heads, width].

    Of several parts no copies are kept. The backward pass makes them again, a part at a time.
    """
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))

    def attend_part(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
        # On a GPU, an embedding sums its copies' gradients in float32. `index_select` would round after each.
        k, v = (F.embedding(segments.key_places, x.flatten(1)).unflatten(1, x.shape[1:]) for x in (k, v))
        return kernel(q, k, v, segments)

    if len(parts) == 1:
        return attend_part(query, key, value, parts[0])
    queries = query.split([sum(part.query_lengths) for part in parts])
    outputs = [
        checkpoint(attend_part, q, key, value, part, use_reentrant=False, preserve_rng_state=False)
        for q, part in zip(queries, parts, strict=True)
    ]
    return torch.cat(outputs, dim=1)


@functools.cache
def _takes_gqa(kernel: Callable[..., Any]) -> bool:
    return "enable_gqa" in inspect.signature(kernel).parameters


@functools.cache
def kernel_fault(heads: Heads) -> str | None:
    """Why the flash kernel must not be used. It is tried once, in the trial forward with which a model is loaded."""
    try:
        error = attention_error(attend_at_once, heads)
        fault = None if error < KERNEL_TOLERANCE else f"it is off by {error:.0%} in a trial"
    except torch.OutOfMemoryError:
        raise
    except (ImportError, RuntimeError, TypeError, ValueError) as refusal:
        fault = f"{type(refusal).__name__}: {refusal}"
    if fault:
        logger.warning("Attention does without torch's flash kernel for packs, which is slower: %s", fault)
    return fault


def attention_error(attention: Callable[..., Tensor], heads: Heads) -> float:
    """The largest relative error in a trial pack's output and gradients, against the definition in float32."""
    # A lone row, and a trunk that is longer than a kernel's block. Its branches fork again, and make several parts.
    trunk = np.arange(150)
    rows = [
        ModelInput.of_last_token(trunk[:fork], rest) for fork in range(130, 151, 5) for rest in ([0, 1, 1], [0, 2, 2])
    ]
    pack = Pack([ModelInput.of_last_token(trunk[1:22]), *rows], heads.device)
    random = torch.Generator().manual_seed(0)
    query, key, value, weights = (
        torch.randn(1, count, pack.tokens.shape[1], heads.width, generator=random).to(heads.dtype)
        for count in (heads.queries, heads.keys, heads.keys, heads.queries)
    )
    scale = 1.5 * heads.width**-0.5  # not the default, which would hide a scale that is ignored

    def results(function: Callable[..., Tensor], window: int | None, where: Any) -> list[Tensor]:
        states = [state.to(where, copy=True).requires_grad_() for state in (query, key, value)]
        output = function(*states, pack, scale, window)
        gradients = torch.autograd.grad(output, states, weights.transpose(1, 2).contiguous().to(output))
        return [result.detach().float().cpu() for result in (output, *gradients)]

    errors = []
    with torch.enable_grad(), torch.autocast(heads.device.type, enabled=False):
        for window in (None, 5):
            actual = results(attention, window, heads.device)
            expected = results(_attend_by_definition, window, torch.float32)
            errors += [(ours - plain).norm() / plain.norm() for ours, plain in zip(actual, expected, strict=True)]
    return float(torch.stack(errors).nan_to_num(torch.inf).max())


def _attend_by_definition(q: Tensor, k: Tensor, v: Tensor, pack: Pack, scale: float, window: int | None) -> Tensor:
    visible = torch.zeros(q.shape[2], q.shape[2], dtype=torch.bool)
    for places in map(torch.from_numpy, pack.places):
        earlier = torch.ones(len(places), len(places), dtype=torch.bool).tril()
        visible[places[:, None], places] = earlier.triu(1 - window) if window else earlier
    k, v = (states.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for states in (k, v))
    return ((q @ k.mT * scale).masked_fill(~visible, -torch.inf).softmax(-1) @ v).transpose(1, 2)


def _attend_segment(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, cap: float | None) -> Tensor:
    queries, keys, groups = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
    # Of CUDA's kernels only flash takes grouped heads. Without it torch would hold a score for each pair of tokens.
    if groups > 1 and (cap or q.is_cuda):
        k, v = (states.repeat_interleave(groups, dim=1) for states in (k, v))
    if keys <= (1 + MAX_PADDING) * queries and not cap and (not window or keys <= window):
        padded = F.pad(q, (0, 0, keys - queries, 0)) if keys > queries else q
        output = F.scaled_dot_product_attention(padded, k, v, is_causal=True, scale=scale, enable_gqa=True)
        return output[:, :, -queries:]
    visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    if window:
        visible = visible.triu(keys - queries - window + 1)
    if not cap:
        return F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
    scores = torch.tanh(q @ k.mT * (scale / cap)) * cap
    return scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(v.dtype) @ v
