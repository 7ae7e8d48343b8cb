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

T = TypeVar("T")


class Receiver(Protocol):
    """An engine raises for its own faults, such as an unknown name. A peer's failure is reported as text."""

    @property
    def can_keep_tower(self) -> bool:
        """Whether the engine still holds the tower of the last load, and could take the other weights alone."""

    async def connect(self, link: Link, index: int) -> str | None:
        """Join the link as engine `index`, in place of any earlier one. Returns the cause if a peer failed."""

    async def receive(self, version: int, keep_tower: bool = False) -> WeightChecksum:
        """Load the next weights. Generation that is in flight pauses, and goes on under them.

        With `keep_tower` they come without the tower, and the checksum counts that as it was last loaded.
        """

    async def load(self, folder: Path, version: int, keep_tower: bool = False) -> WeightChecksum:
        """The same, from the files that `write_weights` has left there."""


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
