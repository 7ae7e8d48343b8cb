"""Spread a model over its ranks, a block at a time: its layers and experts are split, and FSDP2 shards the rest."""

import logging
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import PreTrainedModel

from async_rlhf.models.io.loading import named_blocks
from async_rlhf.models.parallel.experts import ExpertSplit, planned_experts
from async_rlhf.models.parallel.ranks import Ranks, local
from async_rlhf.models.parallel.ulysses import SequenceSplit
from async_rlhf.models.transformers_private import set_weight_conversions, weight_conversions
from async_rlhf.models.vision.towers import tower_parameters

# It warns of every gather over two dimensions of a mesh, as of split experts, which users can do nothing about.
logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)

# The styles in transformers' tensor-parallel plans that are understood here.
_LINEAR_STYLES = {
    "colwise": ColwiseParallel(),
    "colwise_gather_output": ColwiseParallel(output_layouts=Replicate()),
    "rowwise": RowwiseParallel(),
    "rowwise_split_input": RowwiseParallel(input_layouts=Replicate()),
}
_SHARED_BY_HEADS = "replicated_with_grad_allreduce"  # each rank sees only its own heads' part of the gradient


class Sharding:
    """Shards `model`, as it was loaded, under `root`, the module that every computation enters through.

    If the model `sees`, its tower is gathered with the root. So a rank may encode any number of images, or none.
    """

    def __init__(
        self, root: nn.Module, model: PreTrainedModel, ranks: Ranks, *, reshard_after_forward: bool, sees: bool
    ) -> None:
        self._root, self._ranks = root, ranks
        self._shared_by_heads: list[nn.Module] = []
        device = ranks.device
        mesh = partial(_mesh, dist.group.WORLD, device.torch.type)
        if ranks.grid.tensor > 1:
            shape = (ranks.grid.shards, ranks.grid.tensor)
            self._mesh = mesh(shape, ("data", "tensor"))
        else:
            self._mesh = mesh((ranks.size,), ("data",))
        self.split: SequenceSplit | None = None
        if ranks.grid.sequence > 1:
            grid = (ranks.grid.data, ranks.grid.sequence, ranks.grid.tensor)
            self.split = SequenceSplit(mesh(grid, ("data", "sequence", "tensor")).get_group("sequence"))
        tower = tower_parameters(model) if sees else {}
        precision = MixedPrecisionPolicy(device.compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        shard = partial(fully_shard, mp_policy=precision, reshard_after_forward=reshard_after_forward)
        experts = planned_experts(model) if ranks.grid.experts > 1 else []
        self._expert_splits: list[ExpertSplit] = []
        if experts:
            grid = (ranks.grid.expert_shards, ranks.grid.experts, ranks.grid.tensor)
            by_experts = mesh(grid, ("shards", "experts", "copies"))

        for number, (name, block) in enumerate(list(named_blocks(model))):
            self._receive(block, owner=number % ranks.size)
            if next(block.named_parameters(name))[0] in tower:
                continue
            if ranks.grid.tensor > 1:
                self._split(block, model.config.get_text_config().base_model_tp_plan or {}, self._mesh["tensor"])
            for module in [module for module in block.modules() if module in experts]:
                self._expert_splits.append(split := ExpertSplit(module, by_experts["experts"]))
                shard(split.experts, mesh=by_experts["shards"])
            shard(block, mesh=self._mesh["data"])
        shard(root, mesh=self._mesh["data"], reshard_after_forward=False)

        # transformers remembers the renamings that it used, and a rank has used only those of its own blocks.
        renamings: list[Any] = [None] * ranks.size
        dist.all_gather_object(renamings, weight_conversions(model))
        set_weight_conversions(model, max(renamings, key=lambda used: len(used or ())))

    def reshard(self) -> None:
        """Free the whole weights that a forward without a backward leaves behind."""
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def reset(self) -> None:
        """Forget a forward or a backward that has ended halfway. Releases before torch 2.13 can only reshard."""
        getattr(self._root, "reset_iter_state", self.reshard)()

    def finish_gradients(self) -> None:
        """Bring together the gradients that FSDP does not."""
        # A pool's adapter comes after the sharding, so every rank has all of it. It is averaged as FSDP would.
        if copied := [p for p in self._root.parameters() if p.requires_grad and not isinstance(p, DTensor)]:
            flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in copied])
            parts = self._ranks.sum(flat).div_(self._ranks.size).split([p.numel() for p in copied])
            for parameter, part in zip(copied, parts, strict=True):
                parameter.grad = part.view_as(parameter)
        for module in self._shared_by_heads:
            for parameter in module.parameters():
                if parameter.grad is not None:
                    dist.all_reduce(local(parameter.grad), group=self._mesh.get_group("tensor"))
        # An expert's gradient comes from all ranks' tokens, but FSDP has averaged it over only those that hold it.
        for split in self._expert_splits:
            for parameter in split.experts.parameters():
                if parameter.grad is not None:
                    local(parameter.grad).div_(self._ranks.grid.experts)

    def _receive(self, block: nn.Module, owner: int) -> None:
        """Give every rank the block that its owner loaded."""
        tensors = [*block.named_parameters(), *block.named_buffers()]
        dtypes = [tensor.dtype for _, tensor in tensors]  # loading keeps some in float32
        dist.broadcast_object_list(dtypes, src=owner)
        device = self._ranks.device.torch
        for (name, tensor), dtype in zip(tensors, dtypes, strict=True):
            if tensor.is_meta:
                data = torch.empty(tensor.shape, dtype=dtype, device=device)
            else:
                data = tensor.detach().to(device).contiguous()
            dist.broadcast(data, src=owner)
            holder, _, leaf = name.rpartition(".")
            value = nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data
            setattr(block.get_submodule(holder), leaf, value)

    def _split(self, block: nn.Module, plan: dict[str, str], mesh: DeviceMesh) -> None:
        for layer, style in _planned_layers(block, plan):
            if style == _SHARED_BY_HEADS:
                self._shared_by_heads.append(layer)
                continue
            parts: list[Any] = [layer]
            if hasattr(layer, "lora_A"):  # of LoRA's two factors, the one on the cut side is cut alike
                factors: Any = layer.lora_B if style.startswith("colwise") else layer.lora_A
                parts = [layer.base_layer, *factors.values()]
            for part in parts:
                parallelize_module(part, mesh, _LINEAR_STYLES[style], src_data_rank=None)


@lru_cache(maxsize=16)
def _mesh(world: object, device: str, shape: tuple[int, ...], names: tuple[str, ...]) -> DeviceMesh:
    """Collective. The roles of a `world` take turns, so they share meshes, whose groups cost threads and GPU memory."""
    return init_device_mesh(device, shape, mesh_dim_names=names)


def _planned_layers(block: nn.Module, plan: dict[str, str]) -> Iterator[tuple[nn.Module, str]]:
    """The layers to cut. An attention or MLP module is cut only if the plan covers all of its weights."""
    styles = {pattern.partition(".*.")[2]: style for pattern, style in plan.items()}
    for name, module in block.named_modules():
        layers = [
            (child, styles.get(f"{name}.{leaf}", ""))
            for leaf, child in module.named_children()
            if next(child.parameters(), None) is not None
        ]
        if next(module.parameters(recurse=False), None) is None and all(
            style == _SHARED_BY_HEADS
            or (style in _LINEAR_STYLES and type(getattr(layer, "base_layer", layer)) is nn.Linear)
            for layer, style in layers
        ):
            yield from layers
