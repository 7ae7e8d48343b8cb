"""The transformers engine's side of the weight sync."""

from __future__ import annotations

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from async_rlhf.tasks import finish, in_thread
from async_rlhf.weight_sync.channel import Channel
from async_rlhf.weight_sync.checksum import WeightChecksum
from async_rlhf.weight_sync.connection import LinkEnd
from async_rlhf.weight_sync.files import read_weights
from async_rlhf.weight_sync.handover import Handover
from async_rlhf.weight_sync.hasher import WeightHasher, Weights
from async_rlhf.weight_sync.link import Link, LinkError
from async_rlhf.weight_sync.receiver import fail_link_on_error
from async_rlhf.weight_sync.update import Contents, WeightUpdate

if TYPE_CHECKING:
    from async_rlhf.engines.local.engine import TransformersEngine


class TransformersReceiver:
    """A `Receiver` that takes weights from its link if it has one, and otherwise from a sender in this process."""

    def __init__(self, engine: TransformersEngine, device: torch.device, timeout: float) -> None:
        self._engine, self._device, self._timeout = engine, device, timeout
        self._handover = Handover.of(engine)
        self._connection: LinkEnd | None = None
        self._hasher = WeightHasher()
        self.needs: Contents = "everything"

    async def connect(self, link: Link, index: int) -> str | None:
        if self._connection:
            await in_thread(self._connection.close)
        try:
            channel = await in_thread(Channel.join, link)
            self._connection = LinkEnd(channel, link.senders + index, self._device)
            await fail_link_on_error(channel, in_thread(self._connection.open))
        except LinkError as error:
            return str(error)
        return None

    async def receive(self, update: WeightUpdate) -> WeightChecksum:
        try:
            if connection := self._connection:
                return await fail_link_on_error(connection.channel, self._from_link(connection, update))
            return await self._from_handover(update)
        except LinkError as error:
            return WeightChecksum(update.version, error=str(error))

    async def load(self, folder: Path, update: WeightUpdate) -> WeightChecksum:
        return await self._load(read_weights(folder, update.holds), update)

    async def _from_link(self, connection: LinkEnd, update: WeightUpdate) -> WeightChecksum:
        try:
            return await self._load(connection.read(), update)
        except Exception as error:
            await in_thread(connection.fail, error)
            raise

    async def _from_handover(self, update: WeightUpdate) -> WeightChecksum:
        try:
            offer = await asyncio.wait_for(self._handover.take(update.version), self._timeout)
        except TimeoutError:
            raise LinkError(f"waited {self._timeout:.0f} s for the actor (half of --cluster.call_timeout)") from None
        if not offer.taken.set_running_or_notify_cancel():
            raise LinkError("the actor called the sync off")
        try:
            return await finish(self._load(offer.weights, update))
        finally:
            offer.taken.set_result(None)

    async def _load(self, weights: Weights | None, update: WeightUpdate) -> WeightChecksum:
        if weights is None:
            await self._engine.load(None, update.version)
            return WeightChecksum(self._engine.version)
        update, hasher = update.covering(self.needs), self._hasher  # the engine then names what is missing
        self.needs = "everything"  # if this load fails
        hasher.begin(update)
        dtypes: dict[str, torch.dtype] = {}

        def noting_dtypes() -> Weights:
            for name, tensor in weights:
                dtypes[name] = tensor.dtype
                yield name, tensor

        def count(name: str, held: torch.Tensor) -> None:
            # A model may keep some tensors in float32. Narrowing them again gives back the bits that were sent.
            hasher.add(name, held.to(dtypes[name]))

        await self._engine.load(noting_dtypes(), update.version, count, update.part)
        self.needs = "trained"
        return hasher.checksum(self._engine.version)
