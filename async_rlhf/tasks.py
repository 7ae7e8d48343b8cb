"""Structured concurrency that holds under both asyncio's and anyio's cancellation: every task has an owner."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from typing import Any, Generic, TypeVar

import anyio

logger = logging.getLogger(__name__)

T = TypeVar("T")

USER_GRACE = 5.0  # seconds that a user's coroutine gets to react to its cancellation

# For the threads that import Ray or transformers: their lazy and circular imports are not thread-safe.
IMPORTING = threading.Lock()


async def finish(work: Awaitable[T]) -> T:
    """Run `work` to its end even if the caller is cancelled. The cancellation is raised afterwards."""
    future = asyncio.ensure_future(work)
    cancelled = None
    # anyio's shield stops its repeated cancellation, but not a native `task.cancel()`.
    with anyio.CancelScope(shield=True):
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                cancelled = error
    if cancelled:
        observe(future)
        raise cancelled
    return future.result()


async def cancel(futures: Iterable[asyncio.Future[Any]]) -> None:
    """Cancel the futures and wait until they have ended. Their outcomes are discarded."""
    futures = list(futures)
    running = [future for future in futures if future.cancel()]
    try:
        if running:
            await finish(asyncio.wait(running))
    finally:
        for future in futures:
            observe(future)


async def gather(*branches: Awaitable[Any]) -> list[Any]:
    """`asyncio.gather`, except that a failure cancels and awaits the siblings before its cause is raised."""
    futures = [asyncio.ensure_future(branch) for branch in branches]
    together = asyncio.gather(*futures)
    try:
        # Shielded, so that each branch is cancelled once and its clean-up is not interrupted.
        return await asyncio.shield(together)
    except BaseException:
        together.add_done_callback(observe)
        await cancel(futures)
        raise


async def in_thread(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call a blocking function off the loop. Cancellation waits for it, since a thread cannot be stopped."""
    return await finish(asyncio.to_thread(function, *args, **kwargs))


def spawn(owner: set[asyncio.Task[Any]], work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that stays in `owner` while it runs, so that it can be cancelled with the others."""
    task = asyncio.create_task(work)
    owner.add(task)
    task.add_done_callback(owner.discard)
    task.add_done_callback(observe)
    return task


def observe(future: asyncio.Future[Any]) -> None:
    """Mark a finished future's error as seen, where somebody else reports the cause."""
    with contextlib.suppress(asyncio.CancelledError, asyncio.InvalidStateError):
        future.exception()


class UserTask(Generic[T]):
    """A task that runs a user's coroutine, and can be ended even if that swallows every cancellation.

    Merely leaving such a task behind would not do, since `asyncio.run` waits for it at the host's exit.
    """

    def __init__(self, work: Coroutine[Any, Any, T], title: str) -> None:
        self._work = work
        self._title = title
        self._dropped = False
        self.task = asyncio.create_task(self._run(), name=title)
        self.task.add_done_callback(observe)
        self.task.add_done_callback(lambda _: work.close())  # it may have been cancelled before it began

    async def end(self) -> None:
        """Cancel it. If it is still running after the grace, its coroutine is closed and never resumed."""
        if self.task.cancel():
            await finish(self._drop_unless_done())

    async def _drop_unless_done(self) -> None:
        await asyncio.wait([self.task], timeout=USER_GRACE)
        if not self.task.done():
            logger.warning(
                "%s is still running %g s after it was cancelled, and is dropped. It must let CancelledError pass.",
                self._title,
                USER_GRACE,
            )
            self._dropped = True
            self.task.cancel()
            await asyncio.wait([self.task], timeout=USER_GRACE / 50)  # it may be awaiting a stubborn task of its own

    async def _run(self) -> T:
        return await self

    def __await__(self) -> Generator[Any, Any, T]:
        error: BaseException | None = None
        while not self._dropped:
            try:
                awaited = self._work.send(None) if error is None else self._work.throw(error)
            except StopIteration as end:
                return end.value
            try:
                error = None
                yield awaited
            except BaseException as thrown:
                error = thrown
        with contextlib.suppress(RuntimeError):  # it has swallowed that too
            self._work.close()
        raise asyncio.CancelledError


class Changes:
    """Lets tasks wait for a condition on state that other tasks change, without polling."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], Callable[[], object]] = {}

    def notify(self) -> None:
        """Only those whose condition holds are woken, since waking a task costs far more than asking."""
        for waiter, condition in self._waiters.items():
            if not waiter.done() and condition():
                waiter.set_result(None)

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            waiter = asyncio.get_running_loop().create_future()
            self._waiters[waiter] = condition
            try:
                await waiter
            finally:
                del self._waiters[waiter]


async def acquire(stack: contextlib.AsyncExitStack, open_: Callable[[], T], close: Callable[[T], object]) -> T:
    """Open a blocking resource off the loop. `stack` closes it, even if the caller is cancelled meanwhile."""

    async def register() -> T:
        resource = await asyncio.to_thread(open_)
        stack.push_async_callback(in_thread, close, resource)
        return resource

    return await finish(register())


async def on_loop(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on a loop that may be another thread's. A cancellation reaches it there."""
    if loop is asyncio.get_running_loop():
        return await work
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))
