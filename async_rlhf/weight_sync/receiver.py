"""The engine's side of the weight sync."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from pathlib import Path
from typing import Protocol, TypeVar

from async_rlhf.tasks import finish, in_thread, observe
from async_rlhf.weight_sync.channel import Channel
from async_rlhf.weight_sync.checksum import WeightChecksum
from async_rlhf.weight_sync.link import Link
from async_rlhf.weight_sync.update import Contents, WeightUpdate

T = TypeVar("T")


class Receiver(Protocol):
    """Loads weight updates into an engine. It raises for the engine's own faults, and reports a peer's as text."""

    @property
    def needs(self) -> Contents:
        """The least that the next update must hold, given what the engine still has from earlier ones."""

    async def connect(self, link: Link, index: int) -> str | None:
        """Join the link as engine `index`, in place of any earlier one. Returns the cause if a peer failed."""

    async def receive(self, update: WeightUpdate) -> WeightChecksum:
        """Load the next weights. Generation that is in flight pauses, and goes on under them.

        The checksum is of the whole model: it counts what the update leaves out as that was last loaded.
        """

    async def load(self, folder: Path, update: WeightUpdate) -> WeightChecksum:
        """Do as `receive` does, with the files that `write_weights` has left in `folder`."""


async def fail_link_on_error(channel: Channel, transfer: Awaitable[T]) -> T:
    """Break the link if the transfer fails, so that no peer waits for it. That is also how to cancel one."""
    future = asyncio.ensure_future(transfer)
    try:
        return await asyncio.shield(future)
    except BaseException as error:
        future.add_done_callback(observe)
        cause = f"an engine failed with {error!r}" if isinstance(error, Exception) else "the sync was cancelled"
        await finish(asyncio.gather(in_thread(channel.fail, cause), asyncio.wait([future])))
        raise
