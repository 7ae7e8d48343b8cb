"""Counts the tokens that each expert of a mixture gets in an update, on the device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from async_rlhf.models.compute.pack import Pack
from async_rlhf.models.compute.routers import routed_layers
from async_rlhf.models.parallel.experts import unwrapped
from async_rlhf.models.parallel.ranks import Ranks

_CHOSEN = "chosen_experts"  # the attribute in which a module keeps its latest choice


class ExpertLoad:
    """The tokens of each routed layer's experts. A prefix counts for each sequence, so packing changes nothing.

    A hook only notes a layer's choice, and `add` counts it. So a block that is recomputed counts nothing again.
    """

    def __init__(self, model: nn.Module) -> None:
        self._layers: dict[str, tuple[nn.Module, int]] = {}  # by the block's number, with the number of experts
        self._counts: dict[str, Tensor] = {}
        for layer in routed_layers(model):
            router, experts = layer.router, layer.experts
            if not (count := getattr(unwrapped(experts)[-1], "num_experts", None)):
                continue
            if type(router).__name__ == "Llama4Router":
                router.register_forward_hook(_note_scores)
                watched = router
            else:
                experts.register_forward_pre_hook(_note_ids)
                watched = experts
            self._layers.setdefault(".".join(map(str, layer.block)), (watched, count))

    def add(self, pack: Pack) -> None:
        """Count the forward that has just computed this pack, if it was one of training."""
        if not self._layers or not torch.is_grad_enabled():
            return
        uses = pack.tensor([np.bincount(np.concatenate(pack.indices), minlength=pack.own.stop)[pack.own]])
        for layer, (module, count) in self._layers.items():
            chosen = vars(module).pop(_CHOSEN, None)
            if chosen is None or len(chosen) != len(uses):  # as in a tower, whose rows are no tokens
                continue
            if layer not in self._counts:
                self._counts[layer] = uses.new_zeros(count + 1)  # the last is for experts without weights
            self._counts[layer].index_add_(
                0, chosen.flatten().long().clamp(max=count), uses[:, None].expand_as(chosen).flatten()
            )

    def take(self) -> dict[str, Tensor]:
        """The counts since the last call, by layer."""
        for module, _ in self._layers.values():
            vars(module).pop(_CHOSEN, None)
        counts, self._counts = self._counts, {}
        return counts

    def peaks(self, counts: Mapping[str, Tensor], ranks: Ranks) -> dict[str, float]:
        """Collective: by layer, the tokens of its busiest expert over the mean. A layer without tokens is left out."""
        if not self._layers:
            return {}
        sizes = {layer: count + 1 for layer, (_, count) in self._layers.items()}
        nothing = torch.zeros(max(sizes.values()), dtype=torch.long, device=ranks.device.torch)
        own = torch.cat([counts.get(layer, nothing[:size]) for layer, size in sizes.items()])
        totals = zip(sizes, ranks.sum(own).cpu().split(list(sizes.values())), strict=True)
        loads = {layer: total[:-1].numpy() for layer, total in totals}
        return {layer: float(load.max() / load.mean()) for layer, load in loads.items() if load.any()}


def _note_ids(experts: nn.Module, args: tuple[Any, ...]) -> None:
    if torch.is_grad_enabled():
        for argument in args:
            if isinstance(argument, Tensor) and not argument.is_floating_point():
                setattr(experts, _CHOSEN, argument)


def _note_scores(router: Any, _: Any, output: tuple[Tensor, Tensor]) -> None:
    """Llama 4 gives its experts no ids, but a score for each, which is 0 unless it is chosen."""
    if torch.is_grad_enabled():
        setattr(router, _CHOSEN, output[0].detach().topk(router.top_k).indices)
