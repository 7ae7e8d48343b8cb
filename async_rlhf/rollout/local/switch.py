"""Put a model into its decoding state for a while. It may be the actor's own, so every change is undone."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from async_rlhf.models.device import suits_onednn

TYPICAL_ROWS = 64


@contextmanager
def decoding(model: PreTrainedModel, attention: str, *, pack: bool = False) -> Iterator[None]:
    """No dropout, this attention implementation, and maybe packed weights. The weights must not change meanwhile."""
    with ExitStack() as undo:

        def override(owner: object, name: str, value: object) -> None:
            attributes = vars(owner)
            if name in attributes:
                undo.callback(attributes.__setitem__, name, attributes[name])
            else:
                undo.callback(attributes.pop, name)
            attributes[name] = value

        for module in model.modules():
            override(module, "training", False)
            if isinstance(config := vars(module).get("config"), PreTrainedConfig):
                # The public setter also overwrites nested configs, whose own choices would be lost.
                override(config, "_attn_implementation_internal", attention)
            if pack and (forward := _packed_forward(module)):
                override(module, "forward", forward)
        yield


def _packed_forward(layer: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """A linear layer's forward on a copy of its weight in oneDNN's own layout, where that is faster.

    Every product needs that layout. With as few rows as decoding has, making it anew takes a quarter of the time.
    """
    if type(layer) not in (nn.Linear, Conv1D):
        return None
    weight = layer.get_parameter("weight").detach()
    weight = weight.T if isinstance(layer, Conv1D) else weight
    if not suits_onednn(weight.new_empty(TYPICAL_ROWS, 0), weight):
        return None
    packed, bias = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS), layer.bias
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x, packed, bias, "none", [], "")
