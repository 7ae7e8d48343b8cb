"""Faster ways to compute the same numbers: fused activations, and the best matrix products that a CPU has."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.pytorch_utils import Conv1D

from async_rlhf.models.device import emulates_bfloat16, prefers_onednn, suits_onednn
from async_rlhf.models.torch_private import onednn_linear, onednn_packed_linear

Product = Callable[[Tensor], Tensor]
DECODED_ROWS = 64  # typically


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, outside autograd. The weight may be a transposed view."""
    if emulates_bfloat16(weight):
        with torch.autocast("cpu", enabled=False):
            return product(x.bfloat16().float(), weight.float(), None if bias is None else bias.float()).bfloat16()
    if prefers_onednn(x, weight):
        return onednn_linear(x, weight, bias)
    return F.linear(x, weight, bias)


def outer_sum(a: Tensor, b: Tensor) -> Tensor:
    """a.T @ b, outside autograd: the gradient of a weight."""
    if emulates_bfloat16(a):
        return outer_sum(a.float(), b.float()).bfloat16()
    if not prefers_onednn(a, b):
        return a.T @ b
    like = a.new_empty(0)  # only its dtype and layout are read
    return torch.mkldnn_linear_backward_weights(a.to_mkldnn(), b.to_mkldnn(), like, False)[0]


def prepacked(weight: Tensor, bias: Tensor | None) -> Product | None:
    """x @ weight.T + bias on a copy of the weight in oneDNN's own layout, or None where that is no faster.

    Every product needs that layout. With as few rows as decoding has, making it anew takes a quarter of the time.
    """
    if emulates_bfloat16(weight):
        wide = prepacked(weight.float(), None if bias is None else bias.float())
        return wide and (lambda x: wide(x.bfloat16().float()).bfloat16())
    if weight.is_cpu and weight.dtype == torch.bfloat16 and _packs_bfloat16():
        narrow = _pack(weight.contiguous(), bias)
        return lambda x: narrow(x if x.dtype == torch.bfloat16 else x.bfloat16())
    return _pack(weight, bias) if suits_onednn(weight.new_empty(DECODED_ROWS, 0), weight) else None


def _pack(weight: Tensor, bias: Tensor | None) -> Product:
    return onednn_packed_linear(weight, bias, DECODED_ROWS)


@cache
def _packs_bfloat16() -> bool:
    """Whether oneDNN packs weights in bf16. It is tried, since that depends on the cores and on how torch was built."""
    x, weight = torch.randn(2, 40, 96, generator=torch.Generator().manual_seed(0)).bfloat16()
    try:
        return torch.allclose(_pack(weight, x[:, 0].clone())(x), F.linear(x, weight, x[:, 0]), rtol=0.02, atol=0.1)
    except (RuntimeError, AttributeError):
        return False


class _Linear(torch.autograd.Function):
    """A linear layer whose forward and backward use `product` and `outer_sum`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        rows = grad.flatten(0, -2)
        grad_weight = None
        if ctx.needs_input_grad[1]:  # in the weight's own layout, which saves a copy
            x = x.flatten(0, -2)
            grad_weight = outer_sum(rows, x) if weight.is_contiguous() else outer_sum(x, rows).T
        grad_x = product(grad, weight.T) if ctx.needs_input_grad[0] else None
        return grad_x, grad_weight, rows.sum(0) if ctx.needs_input_grad[2] else None


def _forward(layer: nn.Linear | Conv1D, x: Tensor) -> Tensor:
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    if not (emulates_bfloat16(layer.weight) or prefers_onednn(x, weight)):
        return type(layer).forward(layer, x)  # type: ignore[arg-type]
    return _Linear.apply(x.to(weight.dtype), weight, layer.bias)


def use_fast_kernels(model: nn.Module, *, products: bool = True) -> None:
    """Switch the model's layers over.

    Parameters, their names and the config stay as they are. The `products` are for a CPU.
    """
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, NewGELUActivation | FastGELUActivation):
                setattr(parent, name, nn.GELU(approximate="tanh"))
            elif products and type(child) in (nn.Linear, Conv1D):
                child.forward = partial(_forward, child)  # type: ignore[arg-type]
