"""Faster ways to compute the same numbers: fused activations, and oneDNN's float32 products on a CPU."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.pytorch_utils import Conv1D

from async_rlhf.models.device import prefers_onednn


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, outside autograd. The weight may be a transposed view."""
    if prefers_onednn(x, weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def outer_sum(a: Tensor, b: Tensor) -> Tensor:
    """a.T @ b, outside autograd: the gradient of a weight."""
    if not prefers_onednn(a, b):
        return a.T @ b
    like = a.new_empty(0)  # only its dtype and layout are read
    return torch.mkldnn_linear_backward_weights(a.to_mkldnn(), b.to_mkldnn(), like, False)[0]


class _Linear(torch.autograd.Function):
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
    if not prefers_onednn(x, weight):
        return type(layer).forward(layer, x)  # type: ignore[arg-type]
    return _Linear.apply(x, weight, layer.bias)


def use_fast_kernels(model: nn.Module) -> None:
    """Parameters, their names and the config stay as they are."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, NewGELUActivation | FastGELUActivation):
                setattr(parent, name, nn.GELU(approximate="tanh"))
            elif type(child) in (nn.Linear, Conv1D):
                child.forward = partial(_forward, child)  # type: ignore[arg-type]
