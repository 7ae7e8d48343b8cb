"""Records which experts the tokens of a step take, and hands each row its own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from async_rlhf.engines.local.cache import Cache
from async_rlhf.engines.local.switch import decoding
from async_rlhf.engines.partial_completion import PartialCompletion
from async_rlhf.models.compute import shortcuts
from async_rlhf.models.compute.choices import choosing, tap_routers, tapped_kind, try_routers
from async_rlhf.models.compute.routers import has_experts
from async_rlhf.models.device import Device
from async_rlhf.routing import expert_dtype, unknown


def prepare_recording(model: PreTrainedModel, device: Device) -> None:
    """Tap the routers of a model that only the engine holds. The actor makes the same trial, and warns if it fails."""
    if has_experts(model):
        row = shortcuts.probe_rows(model)[-1]
        with decoding(model, "eager"), torch.no_grad(), device.autocast():
            found = try_routers(model, lambda: shortcuts.plain_hidden(model, row, device.torch), len(row))
        if not isinstance(found, str):
            tap_routers(model, found)


class ExpertRecorder:
    """Records the forwards of a model whose routers are tapped. It never waits for the device."""

    def __init__(self, model: PreTrainedModel) -> None:
        kind = tapped_kind(model)
        self._dtype = getattr(torch, expert_dtype(kind.experts).name) if kind else None
        self.last: Tensor | None = None  # the routing of the last forward's tokens

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Surrounds one forward."""
        chosen: list[Tensor] = []
        with choosing(lambda _, own: chosen.append(own)):
            yield
        self.last = torch.stack(chosen, 1).to(self._dtype) if self._dtype else None

    def add_to(self, cache: Cache, start: int) -> None:
        """Note that the last forward has extended a prefix of `start` tokens."""
        if self.last is not None:
            earlier = [] if cache.experts is None else [cache.experts[:start]]
            cache.experts = np.concatenate([*earlier, self.last.cpu().numpy()])


class StepRows:
    """The rows of a step, in the order of its tokens. It keeps no prefix's cache alive."""

    def __init__(
        self,
        running: Sequence[PartialCompletion],
        admitted: Sequence[Sequence[PartialCompletion]],
        prefixes: Mapping[PartialCompletion, Cache],
    ) -> None:
        kept = [prefixes.get(group[0]) or Cache() for group in admitted]
        self._running = list(running)
        self._admitted = [(group, each.positions, each.experts) for group, each in zip(admitted, kept, strict=True)]

    def hand_out(self, experts: Tensor) -> None:
        """Add the step's routing to the rows' traces, before they get their new tokens."""
        routing, start = experts.cpu().numpy().copy(), 0  # the tensor may be one that the next step writes to
        added = sum(len(group[0].tokens) - kept for group, kept, _ in self._admitted)
        has_cache = len(routing) == len(self._running) + added
        for row in self._running:
            if has_cache:
                row.experts.add(routing[start : (start := start + 1)])
            else:
                row.experts.start_over(routing[start : (start := start + len(row.tokens))])
        for group, kept, before in self._admitted:
            own = routing[start : (start := start + len(group[0].tokens) - kept)]
            for row in group:
                row.experts.start_over(unknown(kept, routing) if before is None else before, own)
        assert start == len(routing), "the routers have seen other tokens than the step's"
