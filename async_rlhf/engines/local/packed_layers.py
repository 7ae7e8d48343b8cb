"""Linear layers on copies of their weights that are prepared for decoding on a CPU."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from async_rlhf.models.compute.kernels import Product, prepacked
from async_rlhf.models.io.nf4 import packed_weights
from async_rlhf.models.vision.towers import tower_parameters

Packed = Mapping[nn.Module, Product]

_SAME_INPUT = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}  # as a rule, among siblings


def pack_weights(model: PreTrainedModel, compute_dtype: torch.dtype) -> Packed:
    """The forwards of linear layers on prepared copies of their weights, where that is faster.

    That leaves out the towers, and layers in 4 bits, whose copies would take all the memory that those save. It also
    leaves out those that autocast narrows, such as an actor's LoRA factors, since it does not reach a packed product.
    """
    left_out = {model.get_submodule(name.rpartition(".")[0]) for name in tower_parameters(model)}
    left_out |= {weight.layer for weight in packed_weights(model)}
    groups: defaultdict[object, list[nn.Module]] = defaultdict(list)
    for name, layer in model.named_modules():
        if type(layer) not in (nn.Linear, Conv1D) or layer in left_out:
            continue
        if (weight := _weight(layer)).is_cpu and weight.dtype == compute_dtype:
            parent, _, own = name.removesuffix(".base_layer").rpartition(".")
            groups[parent, _SAME_INPUT.get(own, own), weight.shape[1]].append(layer)
    # The largest first, so that the others can use the memory that its packing has needed.
    ordered = sorted(groups.values(), key=lambda layers: -sum(_weight(layer).numel() for layer in layers))
    return {layer: forward for layers in ordered for layer, forward in _forwards(layers).items()}


class _JointProduct:
    """One product for several layers, since with few rows much of a product's time goes into starting it.

    The first layer to get an input computes all their outputs, and the others take theirs if they get the same tensor.
    """

    def __init__(self, product: Product, widths: list[int]) -> None:
        self._product, self._widths = product, widths
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}  # that no layer has taken yet

    def forward(self, number: int, x: Tensor) -> Tensor:
        if x is not self._input or number not in self._outputs:
            # Copies, since a model may take any view of a layer's output.
            outputs: Any = torch.split_with_sizes_copy(self._product(x), self._widths, -1)  # type: ignore[func-returns-value]
            self._outputs = dict(enumerate(outputs))
        output = self._outputs.pop(number)
        self._input = x if self._outputs else None
        return output


def _forwards(layers: list[nn.Module]) -> Packed:
    weights, biases = [_weight(layer) for layer in layers], [getattr(layer, "bias", None) for layer in layers]
    if len(layers) == 1:
        return {layers[0]: product} if (product := prepacked(weights[0], biases[0])) else {}
    bias = None
    if any(own is not None for own in biases):
        pairs = zip(weights, biases, strict=True)
        bias = torch.cat([weight.new_zeros(len(weight)) if own is None else own.detach() for weight, own in pairs])
    if not (product := prepacked(torch.cat(weights), bias)):
        return {}
    joint = _JointProduct(product, [len(weight) for weight in weights])
    return {layer: partial(joint.forward, number) for number, layer in enumerate(layers)}


def _weight(layer: nn.Module) -> Tensor:
    """As [output, input]."""
    weight = layer.get_parameter("weight").detach()
    return weight.T if isinstance(layer, Conv1D) else weight
