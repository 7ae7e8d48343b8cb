"""The scheduler: one semaphore per set of devices.

Invariants:
- One turn is in progress at a time, and turns are given in order of arrival.
- A turn lasts until its remote work has ended, even if everybody who awaited that work was cancelled.
- Shared requests of one role join one turn. Once it is in progress, it admits no more while another waits,
  except guests: those promise to leave when they are told to.
- A role vacates only when another one is next.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from async_rlhf.tasks import observe

Work = Callable[[], Awaitable[Any] | Sequence[Awaitable[Any]]]


@dataclass(frozen=True)
class Resident:
    """A role that keeps state on the devices, and how it makes room for another."""

    key: Hashable
    vacate: Work | None = field(default=None, compare=False)
    restore: Work | None = field(default=None, compare=False)


class Turn:
    """The right to use a group's devices. It ends when the last of its users and of their remote calls has."""

    def __init__(self, residents: tuple[Resident, ...], shared: bool) -> None:
        self.residents = residents
        self.shared = shared
        self.ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.ready.add_done_callback(observe)
        self.ended = asyncio.Event()
        self.wanted = asyncio.Event()  # another turn waits behind it
        self.takes_guests = True
        self.asked = self.began = asyncio.get_running_loop().time()
        self._holds = 0

    def hold(self) -> None:
        self._holds += 1

    def release(self) -> None:
        self._holds -= 1
        if not self._holds:
            self.ended.set()

    def cover(self, work: Awaitable[Any]) -> asyncio.Future[Any]:
        """Extend the turn until `work` ends. Cancelling the returned future leaves both as they are."""
        future = asyncio.ensure_future(work)
        self.hold()
        future.add_done_callback(observe)
        future.add_done_callback(lambda _: self.release())
        return asyncio.shield(future)

    async def run(self, call: Work) -> Any:
        work = call()
        if isinstance(work, Sequence):
            return await asyncio.gather(*(self.cover(part) for part in work))
        return await self.cover(work)


class DeviceGroup:
    """Makes the roles that share a set of devices take turns, and delays nothing else.

    It works with any Ray actors::

        group = DeviceGroup("actor+ref")
        out = await group.run("actor", lambda: worker.forward.remote(batch), vacate=lambda: worker.empty_cache.remote())
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._semaphore = asyncio.Semaphore(1)
        self._turns: dict[Turn, asyncio.Task[None]] = {}  # in order of arrival
        self._current: Turn | None = None
        self._present: dict[Hashable, Resident] = {}
        self._vacated: set[Hashable] = set()

    async def run(
        self,
        role: Hashable,
        call: Work,
        *,
        vacate: Work | None = None,
        restore: Work | None = None,
        shared: bool = False,
    ) -> Any:
        """Await a turn for `role`, then the ObjectRef, or the list of them, that `call` returns.

        `vacate` runs before another role's turn, and `restore` undoes it before this role's next one. Calls of one
        role that are `shared` run at the same time. If one ref of a list fails, its error is raised at once, and the
        turn lasts until the others have ended.
        """
        async with self.turn(Resident(role, vacate, restore), shared=shared) as turn:
            return await turn.run(call)

    @contextlib.asynccontextmanager
    async def turn(self, *residents: Resident, shared: bool = False, guest: bool = False) -> AsyncIterator[Turn]:
        """Hold the devices, with all of `residents` on them. Internal: `run` is the public way in."""
        turn = (shared and self._joinable(residents, guest)) or self._enqueue(Turn(residents, shared))
        turn.hold()
        try:
            await asyncio.shield(turn.ready)
            yield turn
        finally:
            turn.release()

    def forget(self, resident: Resident) -> None:
        """Internal: the processes of this role are gone, so it has nothing to vacate or restore."""
        self._present.pop(resident.key, None)
        self._vacated.discard(resident.key)

    def _joinable(self, residents: tuple[Resident, ...], guest: bool) -> Turn | None:
        live = [turn for turn in self._turns if not turn.ended.is_set()]
        for turn in live:
            closed = not turn.takes_guests if guest else turn is self._current and len(live) > 1
            if turn.shared and turn.residents == residents and not closed:
                return turn
        return None

    def _enqueue(self, turn: Turn) -> Turn:
        for earlier in self._turns:
            earlier.wanted.set()
        self._turns[turn] = asyncio.create_task(self._serve(turn), name=f"turn on {self.name}")
        return turn

    async def _serve(self, turn: Turn) -> None:
        """Each turn has a task of its own, which no caller's cancellation reaches."""
        try:
            async with self._semaphore:
                if turn.ended.is_set():  # its users gave up while they waited
                    return
                self._current = turn
                try:
                    await self._hand_over(turn)
                    turn.began = asyncio.get_running_loop().time()
                    turn.ready.set_result(None)
                except Exception as error:
                    turn.ready.set_exception(error)
                await turn.ended.wait()
        finally:
            del self._turns[turn]

    async def _hand_over(self, turn: Turn) -> None:
        turn.hold()
        try:
            for resident in [r for r in self._present.values() if r not in turn.residents]:
                if self._present.pop(resident.key, None) and resident.vacate:
                    self._vacated.add(resident.key)
                    await turn.run(resident.vacate)
            for resident in turn.residents:
                self._present[resident.key] = resident
                if resident.key in self._vacated and resident.restore:
                    await turn.run(resident.restore)
                self._vacated.discard(resident.key)
        finally:
            turn.release()
