"""One member's end of a link, through which whole sets of weights go."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from async_rlhf.weight_sync.buckets import pack, unpack
from async_rlhf.weight_sync.channel import Channel
from async_rlhf.weight_sync.hasher import Weights
from async_rlhf.weight_sync.link import LinkError
from async_rlhf.weight_sync.wires import Wire, open_wire


class LinkEnd:
    """Writes or reads weights over a link, and blocks. A peer's failure raises LinkError, and its own reaches all."""

    def __init__(self, channel: Channel, member: int, device: torch.device) -> None:
        self.channel = channel
        self._member, self._device = member, device
        self._wire: Wire | None = None

    def open(self) -> None:
        with self._guarded():
            self._wire = open_wire(self.channel, self._member, self._device)

    def write(self, weights: Weights, bucket_bytes: int) -> None:
        with self._guarded():
            wire = self._open_wire()
            for bucket in pack(weights, bucket_bytes, self._device):
                wire.send(bucket)
                del bucket  # before the next one is filled
            wire.send(None)

    def read(self) -> Weights:
        """The tensors of one sync. If reading or loading them raises, the caller passes that on to `fail`."""
        wire = self._open_wire()
        while bucket := wire.receive():
            yield from unpack(bucket)
            del bucket

    def fail(self, error: BaseException) -> None:
        """Tell all peers, and hang up."""
        side = "the actor" if self._member < self.channel.link.senders else "an engine"
        self.channel.fail(str(error) if isinstance(error, LinkError) else f"{side} failed with {error!r}")
        self.close()

    def close(self) -> None:
        wire, self._wire = self._wire, None
        if wire:
            wire.close()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise

    def _open_wire(self) -> Wire:
        if self._wire is None:
            raise LinkError("the link has failed before, and was not connected again")
        return self._wire
