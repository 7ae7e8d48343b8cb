"""The actor's side of the weight sync."""

from __future__ import annotations

from collections import deque
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import TYPE_CHECKING

import torch.distributed as dist

from async_rlhf.weight_sync.channel import Channel
from async_rlhf.weight_sync.checksum import WeightChecksum
from async_rlhf.weight_sync.connection import LinkEnd
from async_rlhf.weight_sync.handover import Handover, Offer
from async_rlhf.weight_sync.hasher import WeightHasher, Weights
from async_rlhf.weight_sync.link import Link, LinkError, Transport
from async_rlhf.weight_sync.update import WeightUpdate

if TYPE_CHECKING:
    from async_rlhf.config import Config
    from async_rlhf.models.device import Device
    from async_rlhf.models.roles.actor import Actor

PICKUP_TIMEOUT = 30.0  # a receiver in this process comes at once, or was cancelled


class WeightSender:
    """Sends one actor rank's weights. All ranks make the same blocking calls, and the first rank's results count.

    Losing an engine never raises here and never leaves a rank behind in the actor's collectives, so the actor
    survives it. The loss is reported as text instead.
    """

    def __init__(
        self, config: Config, device: Device, actor: Actor, transport: Transport, local_engine: object = None
    ) -> None:
        self._config, self._device, self._actor, self._transport = config, device, actor, transport
        self._rank, self._ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        # Shorter than the driver's deadline, which would take the actor for the one that hangs.
        self._timeout = config.cluster.call_timeout / 2
        self._handover = Handover.of(local_engine) if transport in ("shared", "local") else None
        engine = config.rollout.engine
        self._to_vllm = not self._handover and (engine == "vllm" or (engine == "auto" and device.is_gpu))
        self._hasher = WeightHasher()
        self._offer: Offer | None = None
        self._connection: LinkEnd | None = None

    def listen(self, host: str, engines: int) -> Link | None:
        """Drop any earlier link. The first rank opens a new one on `host`, and returns it."""
        self.close()
        if self._rank:
            return None
        senders = self._ranks if self._transport == "ipc" else 1
        readers = engines * (self._config.vllm.tensor_parallel_size if self._to_vllm else 1)
        channel = Channel.listen(host, self._transport, senders, readers, self._timeout)
        self._connection = LinkEnd(channel, 0, self._device.torch)
        return channel.link

    def connect(self, link: Link) -> str | None:
        """Wait for all engines to join the link. Returns the cause if they do not."""
        try:
            if 0 < self._rank < link.senders:
                self._connection = LinkEnd(Channel.join(link), self._rank, self._device.torch)
            if self._connection:
                self._connection.open()
        except LinkError as error:
            return str(error)
        return None

    def send(self, update: WeightUpdate) -> WeightChecksum:
        """Send what the update holds. The checksum counts the rest of the model as it was last sent."""
        version, hasher = update.version, self._hasher
        if self._transport == "shared":
            assert self._handover
            self._handover.put(version, Offer(None))
            return WeightChecksum(version)
        dtype = self._device.compute_dtype
        weights = self._actor.weights(dtype, checkpoint_names=self._to_vllm, part=update.part)
        hasher.begin(update)
        counted = hasher.passing(weights) if self._rank == 0 or self._handover else weights
        try:
            if self._handover:
                self._hand_over(self._handover, counted, version)
            elif self._connection:
                self._connection.write(counted, int(self._config.rollout.sync_bucket_mb * 2**20))
            elif self._rank == 0:
                raise LinkError("no engine is connected")
        except LinkError as error:
            _drain(weights)
            return WeightChecksum(version, error=str(error))
        _drain(counted)
        return hasher.checksum(version)

    def abort(self, cause: str = "an engine was lost") -> None:
        """From any thread: end a pending `connect` or `send`, on both sides. The link is of no use afterwards."""
        if connection := self._connection:
            connection.channel.fail(cause)
        if offer := self._offer:
            offer.taken.cancel()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _hand_over(self, handover: Handover, weights: Weights, version: int) -> None:
        self._offer = offer = Offer(weights)
        handover.put(version, offer)
        with suppress(TimeoutError, CancelledError):
            offer.taken.result(min(self._timeout, PICKUP_TIMEOUT))
        self._offer = None
        if offer.taken.cancel():
            handover.withdraw(version)
            raise LinkError("the engine did not come for the weights")
        offer.taken.result()  # it is still reading, and its reads are the actor's own bounded collectives


def _drain(weights: Weights) -> None:
    """Go through the remaining tensors. Gathering one is a collective, so every rank must, whoever reads them."""
    deque(weights, maxlen=0)
