"""The middle of a gated feed-forward block: activation(gates) * values, and the product that follows it.

Plain autograd keeps four tensors of the block's inner width. This keeps the gates and the values, and makes the other
two again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from async_rlhf.models.device import takes_own_kernels
from async_rlhf.models.torch_private import cuda_elementwise, is_view_of


class GateFunction(NamedTuple):
    """An activation of the form g * share(g), for torch and in CUDA's C++."""

    name: str
    function: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # from the gradient of its output, and its input
    exponent: str  # share(g) is the sigmoid of this
    slope: str  # the exponent's derivative


_GATES = (
    GateFunction("silu", F.silu, torch.ops.aten.silu_backward, "g", "T(1)"),
    GateFunction(
        "gelu",
        partial(F.gelu, approximate="tanh"),
        partial(torch.ops.aten.gelu_backward, approximate="tanh"),
        "g * (T(1.5957691216057308) + T(0.0713548162726009) * g * g)",
        "T(1.5957691216057308) + T(0.2140644488178027) * g * g",
    ),
)
_FORWARD = "template <typename T> T {name}_gated(T g, T v) {{ return g / (T(1) + ::exp(-({exponent}))) * v; }}"
_BACKWARD = """template <typename T> void {name}_gated_backward(T grad, T g, T v, T& grad_g, T& grad_v) {{
    T share = T(1) / (T(1) + ::exp(-({exponent})));
    grad_g = grad * v * share * (T(1) + g * (T(1) - share) * ({slope}));
    grad_v = grad * g * share;
}}"""


def gate_of(activation: nn.Module) -> GateFunction | None:
    """The gate that computes what this module does, if there is one."""
    if activation.state_dict() or next(activation.children(), None) is not None:
        return None
    x = torch.linspace(-6, 6, 25)
    try:
        actual = activation(x.clone())
    except (TypeError, RuntimeError):
        return None
    same = (gate for gate in _GATES if torch.allclose(gate.function(x), actual, atol=1e-6))
    return next(same, None) if isinstance(actual, Tensor) and actual.shape == x.shape else None


def through_gate(gate: GateFunction, layer: Any, x: Tensor, *, remake: bool) -> Tensor:
    """The layer's output. With `remake`, its last product does not keep its input.

    That takes hooks, which would replace those of a checkpoint around it.
    """
    if not torch.is_grad_enabled():
        return layer.down_proj(_gated(gate, layer.gate_proj(x), layer.up_proj(x)))
    if not remake:
        return layer.down_proj(_Gated.apply(layer.gate_proj(x), layer.up_proj(x), gate))
    gates, values = layer.gate_proj(x), layer.up_proj(x)
    inner = _Gated.apply(gates, values, gate)
    with _remaking(inner, partial(_gated, gate, gates.detach(), values.detach())):
        return layer.down_proj(inner)


def _remaking(inner: Tensor, make: Callable[[], Tensor]) -> saved_tensors_hooks:
    """Inside, autograd keeps no view of `inner`, and has it made again."""
    address, size = id(inner), inner.numel()  # the hooks live as long as the graph, so they must not hold it

    def pack(tensor: Tensor) -> Tensor | torch.Size:
        is_inner = is_view_of(tensor, address) and tensor.numel() == size and tensor.is_contiguous()
        return tensor.shape if is_inner else tensor.detach()

    return saved_tensors_hooks(pack, lambda kept: kept if isinstance(kept, Tensor) else make().view(kept))


def _gated(gate: GateFunction, gates: Tensor, values: Tensor) -> Tensor:
    if takes_own_kernels(gates):
        return cuda_elementwise(_FORWARD.format(**gate._asdict()), 1)(gates, values).contiguous()
    return gate.function(gates).mul_(values).contiguous()


class _Gated(torch.autograd.Function):
    """activation(gates) * values. On a GPU it is one kernel each way."""

    @staticmethod
    def forward(ctx: Any, gates: Tensor, values: Tensor, gate: GateFunction) -> Tensor:
        ctx.save_for_backward(gates, values)
        ctx.gate = gate
        return _gated(gate, gates, values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (gates, values), gate = ctx.saved_tensors, ctx.gate
        if takes_own_kernels(gates):
            return *cuda_elementwise(_BACKWARD.format(**gate._asdict()), 2)(grad, gates, values), None
        return gate.backward(grad * values, gates), gate.function(gates).mul_(grad), None
