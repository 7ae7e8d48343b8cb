"""Two ways to compute attention over a pack's segments: one flash kernel for many, or a plain call for each stack."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from async_rlhf.models.compute.pack import Pack, Segments
from async_rlhf.models.compute.stack_products import attend_by_products
from async_rlhf.models.compute.stacks import is_short, stacks_of
from async_rlhf.models.device import cpu_has_bfloat16
from async_rlhf.models.torch_private import varlen_attention_backward

# Queries are padded over a prefix that is at most this share of them. The causal kernel beats one with a mask.
MAX_PADDING = 0.25

Kernel = Callable[[Tensor, Tensor, Tensor, Segments], Tensor]


class Scoring(NamedTuple):
    """Which keys a layer's queries see, and how it weighs them."""

    scale: float
    window: int | None = None  # only so many of the last tokens
    chunk: int | None = None  # only those in the same stretch of so many positions
    two_way: bool = False  # an image's tokens also see the later ones of that image
    cap: float | None = None
    sinks: Tensor | None = None  # per head, a score that takes weight and gives nothing

    @property
    def fused(self) -> bool:
        """Whether torch's own attention computes it."""
        return not self.cap and self.sinks is None


def attend_by_segment(query: Tensor, key: Tensor, value: Tensor, pack: Pack, scoring: Scoring) -> Tensor:
    narrow = value.is_cpu and value.dtype == torch.bfloat16

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
        # Also for a segment alone, so that its rounding does not depend on what it is packed with.
        if narrow and scoring.fused and is_short(q.shape[2], k.shape[2]) and cpu_has_bfloat16():
            visible = _visible(q, k, scoring.window, causal) if mask is None else mask
            return attend_by_products(q, k, v, visible, scoring.scale)
        return _attend_stack(q, k, v, mask, scoring, causal)

    def kernel(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
        stacks = stacks_of(segments, scoring.window, apart=not scoring.fused)
        queries = stacks.queries.cut(q if stacks.order is None else copies(q, stacks.queries.indices))
        keys, values = (stacks.keys.cut(copies(states, stacks.keys.indices)) for states in (k, v))
        each = zip(queries, keys, values, stacks.masks, strict=True)
        output = torch.cat([attend(*stack, segments.causal).transpose(1, 2).flatten(0, 1) for stack in each])
        # Both are views of one layout, or a compiled block would need a graph for each.
        return (output if stacks.order is None else output.index_select(0, stacks.order))[None]

    if not narrow:
        return _attend_pack(kernel, query, key, value, pack, scoring)
    with torch.autocast("cpu", enabled=False):  # on short segments, torch's kernel takes eight times as long in bf16
        return _attend_pack(kernel, query.float(), key.float(), value.float(), pack, scoring).bfloat16()


def attend_at_once(query: Tensor, key: Tensor, value: Tensor, pack: Pack, scoring: Scoring) -> Tensor:
    """One flash kernel for many segments. Its causal mask aligns a segment's last query with its last key."""

    def kernel(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
        k, v = copies(k, segments.key_indices), copies(v, segments.key_indices)
        window = (scoring.window - 1 if scoring.window else -1, 0 if segments.causal else -1)
        if scoring.sinks is None:
            return _flash(q.contiguous(), k, v, segments, scoring.scale, window)[None]
        return _FlashWithSinks.apply(q.contiguous(), k, v, scoring.sinks, segments, scoring.scale, window)[None]

    return _attend_pack(kernel, query, key, value, pack, scoring)


def _attend_pack(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, pack: Pack, scoring: Scoring) -> Tensor:
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    output = _attend_in_parts(kernel, query, key, value, pack.layout(scoring.window, scoring.chunk))
    if not scoring.two_way:
        return output
    indices, parts = pack.image_layout(scoring.window)
    return output.index_copy(1, indices, _attend_in_parts(kernel, query[indices], key, value, parts))


def _attend_in_parts(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, parts: list[Segments]) -> Tensor:
    """Give `kernel` each part's queries, and the keys and values that it copies from, all as [tokens, heads, width].

    Of several parts no copies are kept. The backward pass makes them again, a part at a time.
    """
    if len(parts) == 1:
        return kernel(query, key, value, parts[0])
    queries = query.split([sum(part.query_lengths) for part in parts])
    outputs = [
        checkpoint(kernel, q, key, value, part, use_reentrant=False, preserve_rng_state=False)
        for q, part in zip(queries, parts, strict=True)
    ]
    return torch.cat(outputs, dim=1)


def copies(states: Tensor, indices: Tensor) -> Tensor:
    """`states[indices]`. On a GPU, an embedding sums the copies' gradients in float32, where indexing would round."""
    return F.embedding(indices, states.flatten(1)).unflatten(-1, states.shape[1:])


def _flash(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: tuple[int, int], **more: Any
) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    if _takes_gqa(varlen_attn):  # torch 2.11 has no such switch, and passes grouped heads straight to the kernel
        more["enable_gqa"] = q.shape[1] != k.shape[1]
    return varlen_attn(q, k, v, *segments.bounds, scale=scale, window_size=window, **more)


@functools.cache
def _takes_gqa(kernel: Callable[..., Any]) -> bool:
    return "enable_gqa" in inspect.signature(kernel).parameters


class _FlashWithSinks(torch.autograd.Function):
    """The flash kernel, for layers with attention sinks.

    A sink only adds to the softmax's denominator, so it scales the output of a kernel that knows no sinks. The kernel's
    backward pass rebuilds the weights from that denominator. Given the larger one, it is exact too.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, *call: Any) -> Tensor:
        from torch.nn.attention.varlen import AuxRequest

        output, log_sum = _flash(q, k, v, *call, return_aux=AuxRequest(lse=True))  # the latter is [heads, tokens]
        with_sinks = torch.logaddexp(log_sum, sinks.float()[:, None])
        output = output.mul_((log_sum - with_sinks).exp().T[..., None])
        ctx.save_for_backward(q, k, v, output, with_sinks, sinks)
        ctx.call = call
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, log_sum, sinks = ctx.saved_tensors
        segments, scale, window = ctx.call
        grads = varlen_attention_backward(grad.contiguous(), q, k, v, output, log_sum, segments.bounds, scale, window)
        shares = (sinks.float()[:, None] - log_sum).exp()
        grad_sinks = -(shares * (grad * output).sum(-1, dtype=torch.float32).T).sum(1)
        return *grads, grad_sinks.to(sinks.dtype), None, None, None


def _attend_stack(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scoring: Scoring, causal: bool) -> Tensor:
    """Attention over [segments, heads, tokens, width]. Without a `mask` it is one segment."""
    scale, window, _, _, cap, sinks = scoring
    queries, keys, groups = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
    fused = scoring.fused
    # Of CUDA's kernels only flash takes grouped heads. Without it torch would hold a score for each pair of tokens.
    if groups > 1 and (q.is_cuda or not fused):
        k, v = (states.repeat_interleave(groups, dim=1) for states in (k, v))
    if mask is not None:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    if keys <= (1 + MAX_PADDING) * queries and fused and causal and (not window or keys <= window):
        padded = F.pad(q, (0, 0, keys - queries, 0)) if keys > queries else q
        output = F.scaled_dot_product_attention(padded, k, v, is_causal=True, scale=scale, enable_gqa=True)
        return output[:, :, -queries:]
    visible = _visible(q, k, window, causal)
    if fused:
        return F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
    scores = torch.tanh(q @ k.mT * (scale / cap)) * cap if cap else q @ k.mT * scale
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype).view(1, -1, 1, 1).expand(-1, -1, queries, -1)], dim=-1)
    return scores.softmax(-1, dtype=torch.float32)[..., :keys].to(v.dtype) @ v


def _visible(q: Tensor, k: Tensor, window: int | None, causal: bool) -> Tensor:
    """[queries, keys] of one segment, whose last query is at its last key."""
    queries, keys = q.shape[2], k.shape[2]
    visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
    if causal:
        visible = visible.tril(keys - queries)
    return visible.triu(keys - queries - window + 1) if window else visible
