"""Finds the layers in which a model routes tokens to experts."""

from typing import NamedTuple

from torch import nn


class RoutedLayer(NamedTuple):
    """A router and the experts among which it chooses. LoRA may have wrapped either."""

    name: str  # of the module that holds both
    router: nn.Module
    experts: nn.Module

    @property
    def block(self) -> tuple[int, ...]:
        """The numbers in its name, of which the last is its block's."""
        return tuple(int(part) for part in self.name.split(".") if part.isdecimal())


def has_experts(model: nn.Module) -> bool:
    """Whether the model is a mixture of experts, even if `routed_layers` cannot find its routers."""
    return any("experts" in name for name, _ in model.named_modules())


def routed_layers(model: nn.Module) -> list[RoutedLayer]:
    """The model's routed layers, from its first to its last. A dense model has none."""
    found = []
    for name, module in model.named_modules():
        children = dict(module.named_children())
        router = children.get("router", children.get("gate"))
        if router is not None and "experts" in children:
            found.append(RoutedLayer(name, router, children["experts"]))
    return found
