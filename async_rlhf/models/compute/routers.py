"""Finds the layers in which a model routes tokens to experts."""

from typing import NamedTuple

from torch import nn


class RoutedLayer(NamedTuple):
    """A router and the experts among which it chooses. LoRA may have wrapped either."""

    name: str  # of the module that holds both
    router: nn.Module
    experts: nn.Module


def routed_layers(model: nn.Module) -> list[RoutedLayer]:
    """The model's routed layers, from its first to its last. A dense model has none."""
    found = []
    for name, module in model.named_modules():
        children = dict(module.named_children())
        router = children.get("router", children.get("gate"))
        if router is not None and "experts" in children:
            found.append(RoutedLayer(name, router, children["experts"]))
    return found
