"""The LoRA layers of an actor's model, on copies of their factors in the type that a GPU computes in.

The actor keeps the factors in float32. Narrowing, scaling and adding them would take four more kernels in each layer.
"""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, dtype, nn

from async_rlhf.engines.local.packed_layers import Packed
from async_rlhf.models.compute.kernels import Product


def narrow_lora(model: nn.Module, compute_dtype: dtype) -> Packed:
    """The forwards of the model's plain LoRA layers."""
    return {layer: _forward(layer, compute_dtype) for layer in model.modules() if _is_plain(layer)}


def _forward(layer: Any, compute_dtype: dtype) -> Product:
    [name] = layer.active_adapters
    a, b = (factor[name].weight.detach().to(compute_dtype) for factor in (layer.lora_A, layer.lora_B))
    return partial(_adapted, layer.base_layer, a, b.T, layer.scaling[name])


def _is_plain(layer: Any) -> bool:
    # By name, since peft is slow to import.
    if (type(layer).__module__, type(layer).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return False
    special = layer.merged or layer.disable_adapters or layer.lora_variant or any(layer.lora_bias.values())
    return not special and len(layer.lora_A) == 1 and layer.active_adapters == list(layer.lora_A)


def _adapted(base: nn.Module, a: Tensor, b: Tensor, scale: float, x: Tensor) -> Tensor:
    output = base(x).contiguous()
    output.view(-1, b.shape[1]).addmm_(F.linear(x, a).flatten(0, -2).to(output.dtype), b.to(output.dtype), alpha=scale)
    return output
