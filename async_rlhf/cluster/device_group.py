"""The scheduler: one semaphore per set of devices.

Invariants:
- One lease is in progress at a time, and leases are given in order of arrival.
- A lease lasts until its remote work has ended, even if everybody who awaited that work was cancelled.
- Shared requests of one role join one lease. Once it is in progress, it admits no more while another waits,
  except preemptible ones, which leave when they are told to.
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
class Member:
    """A role that keeps state on the devices, and how it makes room for another."""

    key: Hashable
    vacate: Work | None = field(default=None, compare=False)
    restore: Work | None = field(default=None, compare=False)


class Lease:
    """The right to use a group's devices. It ends when the last of its users and of their remote calls has."""

    def __init__(self, members: tuple[Member, ...], shared: bool) -> None:
        self.members = members
        self.shared = shared
        self.ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.ready.add_done_callback(observe)
        self.ended = asyncio.Event()
        self.wanted = asyncio.Event()  # another lease waits behind it
        self.admits_preemptible = True
        self.asked = self.began = asyncio.get_running_loop().time()
        self._holds = 0

    def hold(self) -> None:
        self._holds += 1

    def release(self) -> None:
        self._holds -= 1
        if not self._holds:
            self.ended.set()

    def cover(self, work: Awaitable[Any]) -> asyncio.Future[Any]:
        """Extend the lease until `work` ends. Cancelling the returned future leaves both as they are."""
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
    """A set of devices that several roles use, one at a time. It delays nothing else.

    It works with any Ray actors::

        group = DeviceGroup("actor+ref")
        out = await group.run("actor", lambda: worker.forward.remote(batch), vacate=lambda: worker.empty_cache.remote())
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._semaphore = asyncio.Semaphore(1)
        self._leases: dict[Lease, asyncio.Task[None]] = {}  # in order of arrival
        self._current: Lease | None = None
        self._present: dict[Hashable, Member] = {}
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
        """Await a lease for `role`, then the ObjectRef, or the list of them, that `call` returns.

        `vacate` runs before another role's lease, and `restore` undoes it before this role's next one. Calls of one
        role that are `shared` run at the same time. If one ref of a list fails, its error is raised at once, and the
        lease lasts until the others have ended.
        """
        async with self.lease(Member(role, vacate, restore), shared=shared) as lease:
            return await lease.run(call)

    @contextlib.asynccontextmanager
    async def lease(self, *members: Member, shared: bool = False, preemptible: bool = False) -> AsyncIterator[Lease]:
        """Hold the devices, with all of `members` on them. Internal: `run` is the public way in."""
        lease = (shared and self._joinable(members, preemptible)) or self._enqueue(Lease(members, shared))
        lease.hold()
        try:
            await asyncio.shield(lease.ready)
            yield lease
        finally:
            lease.release()

    def forget(self, member: Member) -> None:
        """Internal: the processes of this role are gone, so it has nothing to vacate or restore."""
        self._present.pop(member.key, None)
        self._vacated.discard(member.key)

    def _joinable(self, members: tuple[Member, ...], preemptible: bool) -> Lease | None:
        open_leases = [lease for lease in self._leases if not lease.ended.is_set()]
        for lease in open_leases:
            closed = not lease.admits_preemptible if preemptible else lease is self._current and len(open_leases) > 1
            if lease.shared and lease.members == members and not closed:
                return lease
        return None

    def _enqueue(self, lease: Lease) -> Lease:
        for earlier in self._leases:
            earlier.wanted.set()
        self._leases[lease] = asyncio.create_task(self._serve(lease), name=f"lease on {self.name}")
        return lease

    async def _serve(self, lease: Lease) -> None:
        """Each lease has a task of its own, which no caller's cancellation reaches."""
        try:
            async with self._semaphore:
                if lease.ended.is_set():  # its users gave up while they waited
                    return
                self._current = lease
                try:
                    await self._hand_over(lease)
                    lease.began = asyncio.get_running_loop().time()
                    lease.ready.set_result(None)
                except Exception as error:
                    lease.ready.set_exception(error)
                await lease.ended.wait()
        finally:
            del self._leases[lease]

    async def _hand_over(self, lease: Lease) -> None:
        lease.hold()
        try:
            for member in [each for each in self._present.values() if each not in lease.members]:
                if self._present.pop(member.key, None) and member.vacate:
                    self._vacated.add(member.key)
                    await lease.run(member.vacate)
            for member in lease.members:
                self._present[member.key] = member
                if member.key in self._vacated and member.restore:
                    await lease.run(member.restore)
                self._vacated.discard(member.key)
        finally:
            lease.release()
