"""Splits a layer's experts over ranks. Each token travels to the ranks of its experts, and their outputs travel back.

transformers' plan for the architecture says which modules and weights are split, and its experts module computes a
rank's share with any of its kernels. The trade is done here, since releases such as 5.17 split experts only among ranks
that have the same tokens.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import PreTrainedModel

_BY_EXPERT = "grouped_gemm"  # the plans' style for a weight whose first dimension counts the experts
SCORED_ROWS = 2**15  # at once, since the module copies its rows several times, and a rank may get all ranks' tokens


def planned_experts(model: PreTrainedModel) -> list[nn.Module]:
    """The experts modules that can be split, each with any LoRA layers around it."""
    plan = getattr(model.config.get_text_config(), "base_model_ep_plan", None) or {}
    found = []
    for name, module in model.named_modules():
        own = re.sub(r"\.\d+\.", ".*.", f".{name}")
        if pattern := next((each for each in plan if own.endswith(f".{each}")), None):
            experts = unwrapped(module)[-1]
            count = getattr(experts, "num_experts", None)
            weights = experts.named_parameters(pattern)
            if count and all(plan.get(key) == _BY_EXPERT and len(weight) == count for key, weight in weights):
                found.append(module)
    return found


def unwrapped(module: Any) -> list[Any]:
    """peft puts a layer around the experts for each weight that it adapts. These, and last the experts."""
    return [module, *unwrapped(module.base_layer)] if hasattr(module, "base_layer") else [module]


class ExpertSplit:
    """One layer's experts, of which each rank of `mesh` keeps a stretch. Their forward and backward become collective.

    LoRA's factors are not split, since peft interleaves the experts in one of them. A rank uses its own experts' part.
    """

    def __init__(self, module: nn.Module, mesh: DeviceMesh) -> None:
        *self._adapters, self.experts = unwrapped(module)
        self.group = mesh.get_group()
        self._count = self.experts.num_experts // mesh.size()  # on each rank
        self._own = slice(self.group.rank() * self._count, (self.group.rank() + 1) * self._count)
        for name, weight in list(self.experts.named_parameters()):
            part = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
            holder, _, leaf = name.rpartition(".")
            setattr(self.experts.get_submodule(holder), leaf, nn.Parameter(part, weight.requires_grad))
        for adapter in self._adapters:  # peft would read the weights before FSDP has gathered them
            adapter.forward = partial(nn.Module.__call__, adapter.base_layer)
        # The shapes depend on the routing, so no compiled graph could hold them.
        self._compute, self.experts.forward = self.experts.forward, torch.compiler.disable(self._forward)

    def _forward(self, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of each token's `chosen` experts. A *route* is one token with one of its experts."""
        routes = chosen.flatten().long()
        order = routes.argsort(stable=True)  # by expert, and so by rank
        leaving = routes.new_zeros(self.group.size() * self._count).scatter_add_(0, routes, torch.ones_like(routes))
        dist.all_to_all_single(arriving := torch.empty_like(leaving), leaving, group=self.group)
        sent, received = self.sizes(leaving, arriving, len(routes))

        rows = _Trade.apply(self.group, states.index_select(0, order // chosen.shape[-1]), sent, received)
        experts = torch.arange(len(arriving), device=routes.device) % self._count
        outputs = self._own_outputs(rows, experts.repeat_interleave(arriving, output_size=len(rows)))
        del rows
        outputs = _Trade.apply(self.group, outputs.to(states.dtype), received, sent)
        outputs = torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, chosen.shape)
        return (outputs * weights[..., None]).sum(1).to(states.dtype)

    def sizes(self, leaving: Tensor, arriving: Tensor, routes: int) -> list[list[int]]:
        """How many of this rank's `routes` go to each rank, and how many come from each. The host waits for them."""
        return torch.stack([leaving, arriving]).view(2, -1, self._count).sum(2).tolist()

    def _own_outputs(self, rows: Tensor, experts: Tensor) -> Tensor:
        if not len(rows):  # a spare row keeps the weights in the backward, whose collectives the other ranks wait for
            return self._own_outputs(F.pad(rows, (0, 0, 0, 1)), experts.new_zeros(1))[:0]
        with self._as_own():
            size = len(rows) if torch.is_grad_enabled() else SCORED_ROWS  # a backward would keep all parts anyway
            parts = zip(rows.split(size), experts[:, None].split(size), strict=True)
            outputs = [self._compute(part, ids, part.new_ones(ids.shape)) for part, ids in parts]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    @contextmanager
    def _as_own(self) -> Iterator[None]:
        """Inside, the module is a plain one with only this rank's experts."""
        weights = {name: weight.to_local() for name, weight in self.experts.named_parameters()}
        for adapter in self._adapters:
            name, (left, right, scale) = adapter.parameter_name, adapter.get_delta_factors(*adapter.active_adapters)
            weights[name] = torch.baddbmm(weights[name], left[self._own], right[self._own], alpha=scale)
        with ExitStack() as undo:
            undo.callback(setattr, self.experts, "num_experts", self.experts.num_experts)
            self.experts.num_experts = self._count
            for name, weight in weights.items():
                holder, _, leaf = name.rpartition(".")
                attributes = vars(self.experts.get_submodule(holder))  # these hide parameters of the same name
                attributes[leaf] = weight
                undo.callback(attributes.pop, leaf)
            yield


class _Trade(torch.autograd.Function):
    """An all-to-all of rows: `sent[i]` of them go to rank i, and `received[i]` come from it."""

    @staticmethod
    def forward(ctx: Any, group: dist.ProcessGroup, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        ctx.group, ctx.sent, ctx.received = group, sent, received
        into = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(into, rows.contiguous(), received, sent, group=group)
        return into

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, None]:
        return None, _Trade.apply(ctx.group, grad, ctx.received, ctx.sent), None, None
