"""Splits a pack's tokens over ranks, as DeepSpeed-Ulysses does (Jacobs et al., 2023).

Most layers treat tokens one by one, so each rank computes a stretch of them. For attention the ranks trade: each gets
all tokens of some heads. So it sees the whole prefix tree, and the kernels need not know of the split.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


class SequenceSplit:
    """The ranks that share a pack. Every method that takes tensors is collective, and so is its backward."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()

    def share(self, count: int) -> slice:
        """This rank's stretch of so many tokens or heads. All are equally long, so the last may reach into padding."""
        each = math.ceil(count / self.size)
        return slice(self.rank * each, (self.rank + 1) * each)

    def to_heads(self, query: Tensor, key: Tensor, value: Tensor, tokens: int) -> tuple[Tensor, ...]:
        """From [1, all heads, own tokens, width] to [1, own heads, all `tokens`, width].

        Heads that do not divide are padded. A key head is copied to every rank that has one of its query heads.
        """
        heads, groups = query.shape[1], query.shape[1] // key.shape[1]
        own = math.ceil(heads / self.size)
        group = math.gcd(own, groups)
        if group < groups:
            key, value = (states.repeat_interleave(groups // group, dim=1) for states in (key, value))
        sent = [
            _padded(states[0].transpose(0, 1), 1, self.size * count).unflatten(1, (self.size, count)).transpose(0, 1)
            for states, count in ((query, own), (key, own // group), (value, own // group))
        ]
        return tuple(each.flatten(0, 1)[:tokens].transpose(0, 1)[None] for each in _AllToAll.apply(self.group, *sent))

    def to_tokens(self, output: Tensor, heads: int) -> Tensor:
        """From [1, all tokens, own heads, width] to [1, own tokens, all `heads`, width]."""
        own = math.ceil(output.shape[1] / self.size)
        [received] = _AllToAll.apply(self.group, _padded(output[0], 0, self.size * own).unflatten(0, (self.size, own)))
        return received.transpose(0, 1).flatten(1, 2)[None, :, :heads]

    def own_heads(self, per_head: Tensor) -> Tensor:
        own = self.share(len(per_head))
        return _padded(per_head, 0, own.stop)[own]

    def all_tokens(self, states: Tensor) -> Tensor:
        """From [own tokens, width] to all of them, padding included."""
        return _AllToAll.apply(self.group, states.expand(self.size, -1, -1))[0].flatten(0, 1)

    def total(self, part: Tensor) -> Tensor:
        """The sum over the ranks, for a loss that all of them then compute alike."""
        return _Total.apply(self.group, part)


def _padded(states: Tensor, dim: int, length: int) -> Tensor:
    lacking = length - states.shape[dim]
    return F.pad(states, (0, 0) * (states.dim() - dim - 1) + (0, lacking)) if lacking > 0 else states


class _AllToAll(torch.autograd.Function):
    """A trade of tensors, in which rank i gets entry i of every rank's.

    One node of the graph trades them all, so every rank does so in one order.
    """

    @staticmethod
    def forward(ctx: Any, group: dist.ProcessGroup, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        received = tuple(torch.empty_like(tensor, memory_format=torch.contiguous_format) for tensor in tensors)
        for tensor, into in zip(tensors, received, strict=True):
            dist.all_to_all_single(into, tensor.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_AllToAll.apply(ctx.group, *grads)


class _Total(torch.autograd.Function):
    """The sum over the ranks, as an autograd function."""

    @staticmethod
    def forward(ctx: Any, group: dist.ProcessGroup, part: Tensor) -> Tensor:
        dist.all_reduce(total := part.clone(), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad
