"""Attention over a stack of short segments, by batched products in bf16.

On cores with bf16 instructions that takes half the time of torch's kernel. It rounds where a GPU's flash kernel does,
but for the gradient of the weights.
"""

from typing import Any

import torch
from torch import Tensor


def attend_by_products(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Takes and gives float32 [segments, heads, tokens, width], whose values bf16 holds."""
    return _Products.apply(q, k, v, mask, scale)


class _Products(torch.autograd.Function):
    """The query heads that share a key head pose as its tokens, so no key is repeated."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
        ctx.shapes, ctx.scale = [states.shape for states in (q, k, v)], scale
        by_head, batches = (*q.shape[:3], -1), k.shape[0] * k.shape[1]
        q, k, v = (_narrow(states, batches) for states in (q, k, v))
        # A product sums in float32 and rounds its result. A second one gives what the first has lost.
        rounded = q @ k.mT
        lost = torch.baddbmm(rounded, q, k.mT, beta=-1)
        scores = rounded.float().add_(lost).view(by_head)
        scores = torch.add(torch.where(mask, 0.0, -torch.inf), scores, alpha=scale, out=scores)
        weights = _narrow(scores.softmax(-1), batches)
        ctx.save_for_backward(q, k, v, weights)
        return (weights @ v).float().view(by_head)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, weights = ctx.saved_tensors
        grad, wide = _narrow(grad, len(q)), weights.float()
        by_score = (grad @ v.mT).float().mul_(wide)
        by_score = by_score.addcmul_(wide, by_score.sum(-1, keepdim=True), value=-1).mul_(ctx.scale).bfloat16()
        grads = by_score @ k, by_score.mT @ q, weights.mT @ grad
        return *(each.float().view(shape) for each, shape in zip(grads, ctx.shapes, strict=True)), None, None


def _narrow(states: Tensor, batches: int) -> Tensor:
    return states.to(torch.bfloat16, memory_format=torch.contiguous_format).view(batches, -1, states.shape[-1])
