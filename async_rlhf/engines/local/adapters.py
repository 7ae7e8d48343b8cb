"""Adds adapters to a forward pass, each to its own tokens, for the length of that pass alone.

A layer's factors of all adapters lie side by side, and a mask leaves each token the ranks of its own adapter. So a
layer takes the same few operators however many adapters there are.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from async_rlhf.engines.factors import LowRank, side_by_side
from async_rlhf.models.adapters.token_rows import AtLookUp

_Ranks = tuple[int, ...]  # a layer's rank in each adapter of a mix


@dataclass(frozen=True, eq=False)
class DeviceAdapter:
    """A snapshot's factors on the engine's device."""

    factors: Mapping[nn.Module, LowRank]


class AdapterMix:
    """The adapters of one forward pass. None among them is the base."""

    def __init__(self, adapters: Iterable[DeviceAdapter | None]) -> None:
        self.numbers = {adapter: number for number, adapter in enumerate(dict.fromkeys(adapters))}
        changes = [adapter.factors if adapter else {} for adapter in self.numbers]
        self._layers: defaultdict[_Ranks, dict[nn.Module, LowRank]] = defaultdict(dict)  # those that share a mask
        for layer in dict.fromkeys(layer for own in changes for layer in own):
            ranks = tuple(len(own[layer].a) if layer in own else 0 for own in changes)
            self._layers[ranks][layer] = side_by_side([own[layer] for own in changes if layer in own])
        self._rank_owners = {  # the number of each rank's adapter
            ranks: torch.arange(len(ranks)).repeat_interleave(torch.tensor(ranks)).to(factors.a.device)
            for ranks, (factors, *_) in ((ranks, layers.values()) for ranks, layers in self._layers.items())
        }

    @contextmanager
    def applied(self, owners: Tensor | None = None, kept: Tensor | None = None) -> Iterator[None]:
        """Inside, the layers compute with the adapters.

        A mix of several needs each token's adapter by its number, and the indices of the tokens `kept` for the head.
        """
        before = [(layer, vars(layer).get("forward")) for layers in self._layers.values() for layer in layers]
        try:
            for ranks, masks in self._masks(owners, kept).items():
                for layer, factors in self._layers[ranks].items():
                    adapted = _embedding if isinstance(layer, nn.Embedding) else _linear
                    vars(layer)["forward"] = partial(adapted, layer.forward, *factors, masks)
            yield
        finally:
            for layer, forward in before:
                vars(layer).pop("forward", None)
                if forward:
                    vars(layer)["forward"] = forward

    def _masks(self, owners: Tensor | None, kept: Tensor | None) -> dict[_Ranks, dict[int, Tensor]]:
        """Which ranks are another adapter's, as [token, rank], by the number of tokens that a layer may be given."""
        if len(self.numbers) == 1:
            return {ranks: {} for ranks in self._layers}
        assert owners is not None and kept is not None
        masks = {}
        for ranks, of_ranks in self._rank_owners.items():
            foreign = owners[:, None] != of_ranks
            masks[ranks] = {len(kept): foreign[kept], len(foreign): foreign}
        return masks


def _linear(forward: Callable[[Tensor], Tensor], a: Tensor, b: Tensor, masks: dict[int, Tensor], x: Tensor) -> Tensor:
    return _add(forward(x), F.linear(x if x.dtype == a.dtype else x.to(a.dtype), a), b, masks)


def _embedding(
    forward: Callable[..., Tensor], a: Tensor, b: Tensor, masks: dict[int, Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    with AtLookUp(lambda ids, found: _add(found, F.embedding(ids, a.T), b, masks)):
        return forward(*args, **kwargs)


def _add(output: Tensor, narrow: Tensor, b: Tensor, masks: dict[int, Tensor]) -> Tensor:
    if masks:
        narrow.masked_fill_(masks[narrow.shape[-2]], 0)  # a product with zero would pass an overflow on
    return output.add_(F.linear(narrow, b))
