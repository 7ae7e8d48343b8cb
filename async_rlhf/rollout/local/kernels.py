"""Faster forwards for the layers that take most of a decoding step on a CPU. They stay in exact float32."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def faster_forward(module: nn.Module, *, pack: bool) -> Callable[[Tensor], Tensor] | None:
    if type(module) not in (nn.Linear, Conv1D) or not torch.backends.mkldnn.is_available():
        return None
    weight, bias = module.weight, module.bias
    if weight.device.type != "cpu" or weight.dtype != torch.float32:
        return None
    weight = weight.detach().T if type(module) is Conv1D else weight.detach()
    if pack:
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
    linear = torch.ops.mkldnn._linear_pointwise.default
    plain = module.forward
    return lambda x: plain(x) if torch.is_autocast_enabled("cpu") else linear(x, weight, bias, "none", [], "")
