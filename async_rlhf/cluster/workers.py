"""`WorkerGroup`: processes that are called together and watched together.

A call ends only when every rank has ended or is confirmed dead. When one rank dies, fails while the others go on,
misses the deadline, or outlasts a cancellation, all ranks are killed: the others may be stuck in a collective.
So they are when one freezes or Ray dies, even between calls. A group never moves to another Ray.
Ranks that hold a trained role may outlast a cancellation, since their state is often about to be saved.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

from async_rlhf.cluster.calls import Call
from async_rlhf.cluster.lifeline import RayLostError
from async_rlhf.cluster.spares import Spares
from async_rlhf.cluster.worker import CallResult, OutOfMemoryError, Process
from async_rlhf.errors import AsyncRLHFError, WorkerError, WorkerLostError
from async_rlhf.tasks import cancel, finish, gather, spawn

logger = logging.getLogger(__name__)

T = TypeVar("T")

FAILURE_GRACE = 2.0  # for the peers of a failed rank to end by themselves
CANCEL_GRACE = 30.0


class WorkerGroup:
    """The worker processes of one role or engine, one for each rank. If one is lost, all are."""

    def __init__(
        self,
        placement: Spares,
        devices: Sequence[Sequence[int]],
        threads: int,
        timeout: float,
        *,
        trained: bool = False,
        liveness_timeout: float = 15.0,
    ) -> None:
        """It has one rank for each list of `devices`."""
        self.size = len(devices)
        self.first = devices[0][0]  # where its ranks begin among the devices of the group
        self.on_loss: Callable[[], None] = lambda: None  # is called when `lost` has been set
        self._lost: str | None = "It has not been started."
        self._placement = placement
        self._devices = devices
        self._threads = threads
        self._timeout = timeout
        self._liveness_timeout = liveness_timeout
        self._trained = trained
        self._eldest: Process | None = None
        self._guards: set[asyncio.Task[None]] = set()
        self._processes: list[Process] = []
        self._starting = asyncio.Lock()
        self._closed = False
        self._killing: asyncio.Future[Any] | None = None
        self._watchers: set[asyncio.Task[list[CallResult[Any]]]] = set()

    @property
    def lost(self) -> str | None:
        """Why the processes are gone, if they are."""
        return self._ray_lost or self._lost

    @property
    def _ray_lost(self) -> str | None:
        return self._eldest.ray_lost if self._eldest else None

    def _check_ray(self) -> None:
        if self._ray_lost:
            raise RayLostError(self._ray_lost)

    def each(self, call: Call[T]) -> dict[int, Call[T]]:
        """The same call for every rank."""
        return dict.fromkeys(range(self.size), call)

    async def preload(self, factory: str) -> None:
        """Have processes import `factory` now, for the next group on these devices to start with."""
        for devices in self._devices:
            await self._placement.preload(devices, self._threads, factory)

    async def start(self, factory: str, *args: Any) -> None:
        """Start fresh processes, each with an instance of the worker class that `factory` names."""
        async with self._starting:
            await self.stop("It was restarted.")
            if self._closed:
                raise WorkerLostError(self.lost)
            self._check_ray()
            self._processes, self._killing = [], None
            for devices in self._devices:
                self._processes.append(await self._placement.spawn(devices, self._threads))
                self._eldest = self._eldest or self._processes[0]
            self._lost = None
            for process in self._processes:
                spawn(self._guards, self._guard(process))
        await self.call(self.each(Call("create", (factory, *args))), label="Starting a worker")

    async def close(self) -> None:
        """Stop for good."""
        async with self._starting:
            self._closed = True
            await self.stop("The run's workers have been stopped.")

    async def stop(self, why: str) -> None:
        await finish(self._kill(why))
        if watchers := list(self._watchers):  # a copy, since the last one may leave before the wait begins
            await finish(asyncio.wait(watchers))

    def _kill(self, why: str) -> asyncio.Future[Any]:
        if self._killing is None:
            self._lost = why
            self._killing = asyncio.ensure_future(self._end(self._processes))
            self.on_loss()
        return self._killing

    async def _end(self, processes: Sequence[Process]) -> None:
        await gather(cancel(self._guards), *(process.kill() for process in processes))

    async def _guard(self, process: Process) -> None:
        self._kill(await process.until_unresponsive(self._liveness_timeout))

    async def call(
        self,
        by_rank: Mapping[int, Call[T]],
        *,
        label: str,
        cover: Callable[[Awaitable[Any]], Awaitable[Any]] = asyncio.shield,
    ) -> list[CallResult[T]]:
        """Call some ranks. `cover` is the `Lease.cover` of the lease that the call belongs to."""
        self._check_ray()
        if self.lost:
            raise WorkerLostError(self.lost)
        calls = {rank: self._processes[rank].call(call.method, call.args, call.keep) for rank, call in by_rank.items()}
        watcher = spawn(self._watchers, self._watch(calls, label))
        try:
            return await cover(watcher)
        except asyncio.CancelledError:
            self.abandon(watcher, label)
            raise

    def abandon(self, work: asyncio.Future[Any], label: str) -> None:
        """Nobody waits for this work any more. Kill the ranks unless it ends soon."""
        if not self._trained:
            why = f"{label} went on after it was cancelled, so its processes were killed."
            timer = asyncio.get_running_loop().call_later(CANCEL_GRACE, self._kill, why)
            work.add_done_callback(lambda _: timer.cancel())

    async def _watch(self, calls: Mapping[int, asyncio.Future[CallResult[Any]]], label: str) -> list[CallResult[Any]]:
        clock = asyncio.get_running_loop().time
        ranks = {reply: rank for rank, reply in calls.items()}
        running = set(ranks)
        errors: list[AsyncRLHFError] = []
        deadline = clock() + self._timeout
        while running and not any(isinstance(error, WorkerLostError) for error in errors):
            if (left := deadline - clock()) <= 0:
                break
            done, running = await asyncio.wait(running, timeout=left, return_when=asyncio.FIRST_COMPLETED)
            for reply in done:
                if error := _error_of(reply, killed=bool(self.lost)):
                    where = f" on rank {ranks[reply]}" if self.size > 1 else ""
                    errors.append(reworded(error, self.lost or f"{label} failed{where}. {error}"))
            if errors:
                deadline = min(deadline, clock() + FAILURE_GRACE)
        if running and not errors:
            late = f"{label} gave no answer within --cluster.call_timeout, so its processes were killed."
            errors.append(WorkerLostError(late))
        if not errors:
            replies = [reply.result() for reply in calls.values()]
            for message in dict.fromkeys(message for reply in replies for message in reply.warnings):
                logger.warning("%s", message)
            return replies
        # A peer's "connection reset" may arrive before the news of the death that caused it.
        cause = next((error for error in errors if isinstance(error, WorkerLostError | OutOfMemoryError)), errors[0])
        if self._ray_lost:
            cause = RayLostError(self._ray_lost)
        if running or self._ray_lost or any(type(error) is WorkerLostError for error in errors):
            await self._kill(str(cause))
            await asyncio.gather(*ranks, return_exceptions=True)
        raise cause


def _error_of(reply: asyncio.Future[CallResult[Any]], killed: bool) -> BaseException | None:
    if reply.cancelled():
        return (WorkerLostError if killed else WorkerError)("It was interrupted.")
    return reply.exception() or reply.result().error


def reworded(error: BaseException, message: str) -> AsyncRLHFError:
    """The same kind of error with another message."""
    result = type(error)(message) if isinstance(error, AsyncRLHFError) else WorkerError(message)
    result.__cause__ = error.__cause__
    return result
