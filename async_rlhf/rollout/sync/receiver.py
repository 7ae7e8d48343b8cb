"""The engine's side of the weight sync."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Protocol, TypeVar

import torch

from async_rlhf.rollout.sync.channel import Channel
from async_rlhf.rollout.sync.connection import Connection
from async_rlhf.rollout.sync.handover import Handover
from async_rlhf.rollout.sync.link import Link, LinkError
from async_rlhf.rollout.sync.receipt import Receipt
from async_rlhf.rollout.sync.tally import Tally, Weights
from async_rlhf.tasks import finish, in_thread, observe

if TYPE_CHECKING:
    from async_rlhf.config import Config
    from async_rlhf.models.device import Device
    from async_rlhf.rollout.engine import Engine
    from async_rlhf.rollout.local.engine import TransformersEngine

T = TypeVar("T")


class Receiver(Protocol):
    """An engine raises for its own faults, such as an unknown name. A peer's failure is reported as text."""

    async def connect(self, link: Link, index: int) -> str | None:
        """Join the link as engine `index`, in place of any earlier one. Returns the cause if a peer failed."""

    async def receive(self, version: int) -> Receipt:
        """Load the next weights. Generation that is in flight pauses, and goes on under them."""


def receiver_for(engine: Engine, config: Config, device: Device | None) -> Receiver:
    """`device` is that of a transformers engine. vLLM has its own."""
    from async_rlhf.rollout.local.engine import TransformersEngine

    if isinstance(engine, TransformersEngine):
        assert device is not None
        return TransformersReceiver(engine, device.torch, config.cluster.call_timeout / 2)

    from async_rlhf.rollout.vllm.engine import VllmEngine
    from async_rlhf.rollout.vllm.receiver import VllmReceiver

    assert isinstance(engine, VllmEngine)
    return VllmReceiver(engine, config.vllm.tensor_parallel_size)


async def minding(channel: Channel, transfer: Awaitable[T]) -> T:
    """Break the link if the transfer fails, so that no peer waits for it. That is also how to cancel one."""
    future = asyncio.ensure_future(transfer)
    try:
        return await asyncio.shield(future)
    except BaseException as error:
        future.add_done_callback(observe)
        cause = f"an engine failed with {error!r}" if isinstance(error, Exception) else "the sync was cancelled"
        await finish(asyncio.gather(in_thread(channel.fail, cause), asyncio.wait([future])))
        raise


class TransformersReceiver:
    """Takes weights from its link if it has one, and otherwise from a sender in this process."""

    def __init__(self, engine: TransformersEngine, device: torch.device, timeout: float) -> None:
        self._engine, self._device, self._timeout = engine, device, timeout
        self._handover = Handover.of(engine)
        self._connection: Connection | None = None

    async def connect(self, link: Link, index: int) -> str | None:
        if self._connection:
            await in_thread(self._connection.close)
        try:
            channel = await in_thread(Channel.join, link)
            self._connection = Connection(channel, link.senders + index, self._device)
            await minding(channel, in_thread(self._connection.open))
        except LinkError as error:
            return str(error)
        return None

    async def receive(self, version: int) -> Receipt:
        try:
            if connection := self._connection:
                return await minding(connection.channel, self._from_link(connection, version))
            return await self._from_handover(version)
        except LinkError as error:
            return Receipt(version, error=str(error))

    async def _from_link(self, connection: Connection, version: int) -> Receipt:
        try:
            return await self._load(connection.read(), version)
        except Exception as error:
            await in_thread(connection.fail, error)
            raise

    async def _from_handover(self, version: int) -> Receipt:
        try:
            offer = await asyncio.wait_for(self._handover.take(version), self._timeout)
        except TimeoutError:
            raise LinkError(f"waited {self._timeout:.0f} s for the actor (half of --cluster.call_timeout)") from None
        if not offer.taken.set_running_or_notify_cancel():
            raise LinkError("the actor called the sync off")
        try:
            return await finish(self._load(offer.weights, version))
        finally:
            offer.taken.set_result(None)

    async def _load(self, weights: Weights | None, version: int) -> Receipt:
        if weights is None:
            await self._engine.load(None, version)
            return Receipt(self._engine.version)
        tally = Tally()
        dtypes: dict[str, torch.dtype] = {}

        def noting_dtypes() -> Weights:
            for name, tensor in weights:
                dtypes[name] = tensor.dtype
                yield name, tensor

        # A model may keep some tensors in float32. Narrowing them again gives back the bits that were sent.
        await self._engine.load(noting_dtypes(), version, lambda name, held: tally.add(name, held.to(dtypes[name])))
        return tally.receipt(self._engine.version)
