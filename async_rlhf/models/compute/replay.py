"""Routing replay: a policy computes each token with the experts that its sampler took."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import numpy as np
import torch
from torch import Tensor

from async_rlhf.errors import WorkerError
from async_rlhf.models.compute import shortcuts
from async_rlhf.models.compute.choices import RouterKind, choosing, tap_routers, try_routers
from async_rlhf.models.compute.network import Network
from async_rlhf.models.compute.pack import Pack
from async_rlhf.models.compute.packing import ModelInput
from async_rlhf.models.compute.routers import has_experts, routed_layers
from async_rlhf.routing import expert_dtype
from async_rlhf.token_arrays import Array

logger = logging.getLogger(__name__)


class Replay:
    """Gives a network's routers the experts of a pack's rows, and counts the tokens for which that is a change."""

    def __init__(self, network: Network, kind: RouterKind) -> None:
        self._kind, self._ranks = kind, network.ranks
        layers = routed_layers(network.model)
        self._layers, self._blocks = len(layers), [layer.block[-1] for layer in layers if layer.block]
        self._counts: list[Tensor] | None = None  # for each pack: its rerouted tokens, and all that it replayed

    @classmethod
    def of(cls, network: Network, *, warns: bool) -> Self | None:
        """Collective: tap the network's routers, if the run replays and a trial shows that they follow."""
        model, ranks = network.model, network.ranks
        if not (network.config.replays_routing and has_experts(model)):
            return None
        row = shortcuts.probe_rows(model)[-1]

        def forward() -> Tensor:
            return network.run(lambda: shortcuts.plain_hidden(model, row, network.device.torch))

        with torch.no_grad(), Network.computing(network):  # without the attention over packs
            found = try_routers(model, forward, len(row))
        if ranks.max(int(isinstance(found, str))) or isinstance(found, str):
            if warns and ranks.rank == 0:
                fault = found if isinstance(found, str) else "another rank found a fault"
                logger.warning("%s is trained without routing replay: %s.", model.name_or_path, fault)
            return None
        tap_routers(model, found)
        return cls(network, found)

    @contextmanager
    def following(self, pack: Pack, rows: Sequence[ModelInput]) -> Iterator[None]:
        """Surrounds a pack's forward. A token whose experts are not known takes the router's own."""
        if not any(row.routing for row in rows):
            yield
            return
        routing, uses = self._of_pack(pack, rows)
        experts = torch.from_numpy(np.ascontiguousarray(routing.swapaxes(0, 1))).to(pack.device)
        counts, weights = self._counts, pack.tensor([uses])  # a later copy would wait for the forward
        differs: list[Tensor] = []  # per layer

        def choose(layer: int, own: Tensor) -> Tensor:
            given = torch.where(experts[layer] < 0, own, experts[layer])
            if counts is not None and len(differs) < self._layers:  # or else it is a recomputation
                differs.append((given.sort().values != own.sort().values).any(-1))
            return given

        with choosing(choose):
            yield
        if counts is not None:
            counts.append(torch.stack([(weights * torch.stack(differs).any(0)).sum(), weights.sum()]))

    def start_counting(self) -> None:
        self._counts = []

    def metrics(self) -> dict[str, float]:
        """Collective: end the count, and give its result."""
        counts, self._counts = self._counts or [], None
        nothing = torch.zeros(2, dtype=torch.int64, device=self._ranks.device.torch)
        rerouted, replayed = self._ranks.sum(sum(counts, nothing)).tolist()
        return {"rerouted_tokens": rerouted / replayed} if replayed else {}

    def _of_pack(self, pack: Pack, rows: Sequence[ModelInput]) -> tuple[Array, Array]:
        """The routing of this rank's tokens, and for each the number of rows that replay it."""
        size, kind = max(pack.size, pack.own.stop), self._kind
        routing = np.full((size, self._layers, kind.chosen), -1, expert_dtype(kind.experts))
        uses = np.zeros(size, np.int64)
        for row, indices in zip(rows, pack.indices, strict=True):
            if row.routing:
                routing[indices] = own = self._fitted(row.routing.whole())
                uses[indices] += own[:, 0, 0] >= 0
        return routing[pack.own], uses[pack.own]

    def _fitted(self, routing: Array) -> Array:
        """The routed layers' part of what an engine has reported. vLLM reports the dense blocks too."""
        if routing.shape[1] != self._layers and routing.shape[1] > max(self._blocks, default=0):
            routing = routing[:, self._blocks]
        fits = routing.shape[1:] == (self._layers, self._kind.chosen) and routing.max() < self._kind.experts
        # A layer that an engine has failed to record holds zeros, which name one expert twice.
        if not fits or ((routing[..., :1] == routing[..., 1:2]) & (routing[..., :1] >= 0)).any():
            raise WorkerError(
                f"The experts that the engine reports do not fit the model, whose {self._layers} routed layers each "
                f"take {self._kind.chosen} different experts of {self._kind.experts}. Pass --actor.no_routing_replay."
            )
        return routing
