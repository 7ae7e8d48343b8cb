"""Structured concurrency that holds under both asyncio's and anyio's cancellation: every task has an owner."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

import anyio

T = TypeVar("T")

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
