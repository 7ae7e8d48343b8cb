"""Where a sender meets the receiver of an engine in its own process."""

import asyncio
from concurrent.futures import Future
from dataclasses import dataclass, field

from async_rlhf.weight_sync.hasher import Weights


@dataclass(frozen=True, slots=True)
class Offer:
    """The weights that a sender holds ready for an engine in its process."""

    weights: Weights | None  # None: the engine uses the actor's own model
    # Running while the engine reads the weights, and done afterwards. Until then the sender may cancel it.
    taken: Future[None] = field(default_factory=Future)


class Handover:
    """Passes offers from a sender to a receiver. Either may come first, and the sender is on another thread."""

    def __init__(self) -> None:
        self._slots: dict[int, Future[Offer]] = {}

    @staticmethod
    def of(engine: object) -> "Handover":
        """The engine's handover. It is kept on the engine, which is all that the two sides have in common."""
        return vars(engine).setdefault("_handover", Handover())

    def put(self, version: int, offer: Offer) -> None:
        slot = self._slots.setdefault(version, Future())
        if slot.done():  # left over from a sync that was called off
            slot = self._slots[version] = Future()
        if slot.set_running_or_notify_cancel():
            slot.set_result(offer)

    def withdraw(self, version: int) -> None:
        self._slots.pop(version, None)

    async def take(self, version: int) -> Offer:
        try:
            return await asyncio.wrap_future(self._slots.setdefault(version, Future()))
        finally:
            self.withdraw(version)
