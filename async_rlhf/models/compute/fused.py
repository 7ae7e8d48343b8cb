"""Norms and gated feed-forward blocks that take fewer passes over memory, and keep less for the backward pass.

Each architecture has its own classes for them, so a layer is known by its parts, and then by a trial of its forward.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from async_rlhf.models.compute.gating import GateFunction, gate_of, through_gate

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def use_fused_layers(model: nn.Module, *, recomputed: bool = False) -> None:
    """Switch the model's layers over. Parameters and their names stay as they are.

    `recomputed` says that its blocks are checkpointed, so that they keep nothing anyway.
    """
    for layer in model.modules():
        if "forward" not in vars(layer) and (forward := _norm_forward(layer) or _gated_forward(layer, recomputed)):
            layer.forward = forward


def fusable(block: nn.Module) -> tuple[bool, bool]:
    """Whether all of its norms would be fused, and whether its feed-forward part would. It may have no weights."""
    norms = [layer for layer in block.modules() if type(layer).__name__.endswith("Norm") and layer.state_dict()]
    return all(map(_norm_forward, norms)), any(_gated_forward(layer, False) for layer in block.modules())


def _norm_forward(layer: nn.Module) -> Callable[..., Tensor] | None:
    eps, weight = getattr(layer, "variance_epsilon", getattr(layer, "eps", None)), getattr(layer, "weight", None)
    if not (type(layer).__name__.endswith("RMSNorm") and isinstance(eps, float) and isinstance(weight, Tensor)):
        return None
    if weight.dim() != 1 or len(layer.state_dict()) > 1:
        return None
    # One row is so small that the epsilon shows.
    x, scale = _drawn(2, len(weight)) * torch.tensor([[1], [eps**0.5]]), _drawn(len(weight))
    trial = copy(layer)
    vars(trial)["weight"] = scale
    for offset in (0, 1):  # Gemma's weights count from 1
        if _gives(trial, x, F.rms_norm(x, scale.shape, offset + scale, eps)):
            return partial(_normalise, layer, eps, offset)
    return None


def _normalise(layer: Any, eps: float, offset: int, *args: Any, **named: Any) -> Tensor:
    weight = layer.weight
    if len(args) != 1 or named or (x := args[0]).dtype != weight.dtype or isinstance(weight, DTensor):
        return type(layer).forward(layer, *args, **named)
    if x.is_cpu or offset:  # torch's kernel would need the sum rounded to 16 bits
        scale = weight.float() + offset if offset else weight
        return _Norm.apply(x, scale, eps) if torch.is_grad_enabled() else _normed(x, scale, eps)[0]
    with torch.autocast(x.device.type, enabled=False):
        return F.rms_norm(x, weight.shape, weight, eps)


def _normed(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The norm's output, and the factor of each row."""
    wide = x.float()
    factor = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
    return (wide * factor).mul_(weight.float()).to(x.dtype), factor


class _Norm(torch.autograd.Function):
    """An RMS norm that keeps only its input, as torch's kernel for GPUs does. It computes in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        output, factor = _normed(x, weight, eps)
        ctx.save_for_backward(x, weight, factor)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, factor = ctx.saved_tensors
        grad, scale, unit = grad.float(), weight.float(), x.float() * factor
        both = grad * unit
        grad_weight = both.reshape(-1, len(weight)).sum(0) if ctx.needs_input_grad[1] else None
        along = both.mul_(scale).mean(-1, keepdim=True)
        return (grad * scale).addcmul_(unit, along, value=-1).mul_(factor), grad_weight, None


def _gated_forward(layer: nn.Module, recomputed: bool) -> Callable[..., Tensor] | None:
    parts = dict(layer.named_children())
    others = [part for name, part in parts.items() if name not in _PROJECTIONS]
    if len(parts) != 4 or len(others) != 1 or not (gate := gate_of(others[0])):
        return None
    # A tensor of its own may hold a value that the trial cannot see, such as a factor of 1, and change later.
    if [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]:
        return None
    # Its matrices may be anywhere, so the trial has others. Their outputs are so large that a clamp shows.
    x, trial = _drawn(1, 4, 8), copy(layer)
    first, second, last = (partial(F.linear, weight=matrix) for matrix in 20 * _drawn(3, 8, 8))
    vars(trial).update(zip(_PROJECTIONS, (first, second, last), strict=True))
    if not _gives(trial, x, last(gate.function(first(x)) * second(x))):
        return None
    return partial(_feed_forward, layer, gate, recomputed)


def _feed_forward(layer: Any, gate: GateFunction, recomputed: bool, *args: Any, **named: Any) -> Tensor:
    if len(args) != 1 or named:
        return type(layer).forward(layer, *args, **named)
    return through_gate(gate, layer, args[0], remake=not recomputed)


def _drawn(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def _gives(trial: nn.Module, x: Tensor, expected: Tensor) -> bool:
    try:
        actual = trial.forward(x)
    except (TypeError, ValueError, AttributeError, RuntimeError):  # it takes other arguments, or needs other parts
        return False
    return (
        isinstance(actual, Tensor) and actual.shape == expected.shape and torch.allclose(actual, expected, 1e-5, 1e-5)
    )
