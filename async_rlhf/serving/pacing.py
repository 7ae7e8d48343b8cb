"""Spreads a burst of callers over several passes of the event loop, so that the application's tasks run in between."""

import asyncio
from collections import deque

CALLS_AT_ONCE = 256


class Pacer:
    """Lets a few callers through in each pass of the loop, and holds the others in order of arrival."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._arrived = 0  # in this pass
        self._held: deque[asyncio.Future[None]] = deque()

    def hold(self) -> asyncio.Future[None] | None:
        """What a caller must await first, if anything. It is no coroutine, which would cost a burst twice as much."""
        self._arrived += 1
        if self._arrived == 1:
            self._loop.call_soon(self._next_pass)
        if self._arrived <= CALLS_AT_ONCE:
            return None
        self._held.append(released := self._loop.create_future())
        return released

    def _next_pass(self) -> None:
        for _ in range(min(len(self._held), CALLS_AT_ONCE)):
            if not (released := self._held.popleft()).done():
                released.set_result(None)
        self._arrived = CALLS_AT_ONCE if self._held else 0  # newcomers stay behind those who wait
        if self._held:
            self._loop.call_soon(self._next_pass)
