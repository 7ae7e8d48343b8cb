"""How interactive requests share the engines' devices with whatever waits for them: another role, or a weight sync.

A lease lasts until its rollouts have ended, so interactive requests may join it for that long. Then they are paused,
and go on in the next lease. A lease in which they are alone lasts half as long as they had to wait for it, so training
keeps about two thirds of the time.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from async_rlhf.cluster.device_group import Lease
from async_rlhf.tasks import Changes, cancel, spawn

SHORTEST_SLICE = 0.05
LONGEST_SLICE = 10.0


class Preemption:
    """Pauses a lease's interactive requests when their share of the time is over."""

    def __init__(self, pause: Callable[[], None]) -> None:
        """`pause` makes the engines return their interactive replies as they are, after one more token."""
        self._pause = pause
        self._rollouts = 0
        self._watched: Lease | None = None
        self._changes = Changes()
        self._tasks: set[asyncio.Task[None]] = set()

    @contextlib.contextmanager
    def using(self, lease: Lease, interactive: bool) -> Iterator[None]:
        """Surrounds each request, inside its lease."""
        if interactive and lease is not self._watched:
            self._watched = lease
            for earlier in self._tasks:  # only one lease is in progress at a time
                earlier.cancel()
            spawn(self._tasks, self._end_when_due(lease))
        self._rollouts += not interactive
        try:
            yield
        finally:
            self._rollouts -= not interactive
            self._changes.notify()

    async def close(self) -> None:
        await cancel(self._tasks)

    async def _end_when_due(self, lease: Lease) -> None:
        await lease.wanted.wait()
        share = min(max((lease.began - lease.asked) / 2, SHORTEST_SLICE), LONGEST_SLICE)
        await asyncio.sleep(lease.began + share - asyncio.get_running_loop().time())
        await self._changes.until(lambda: not self._rollouts)
        lease.admits_preemptible = False
        if not lease.ended.is_set():
            self._pause()
