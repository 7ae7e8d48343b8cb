"""Waiting on a Ray that may die. Its calls then never return, or raise errors that do not name the cause."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from async_rlhf.cluster.remote_value import SamplesLostError
from async_rlhf.errors import AsyncRLHFError, WorkerError
from async_rlhf.tasks import cancel, finish

T = TypeVar("T")

NEWS_DELAY = 0.5  # a call may fail this long before the watch has seen the death


class RayLostError(SamplesLostError):
    """Ray itself has died, and every worker with it."""


def failure_of_ray(error: Exception) -> WorkerError:
    return WorkerError(f"Ray failed with {type(error).__name__}: {error}")


class Lifeline:
    """Knows whether one Ray has died, and ends all waits on that Ray when it does. Any thread's loop may use it."""

    def __init__(self) -> None:
        self.cause: str | None = None  # of Ray's death
        self._lock = threading.Lock()
        self._waiters: set[asyncio.Future[None]] = set()
        self._threads: set[threading.Thread] = set()

    def cut(self, cause: str) -> None:
        """Report that Ray has died."""
        with self._lock:
            self.cause = self.cause or cause
            waiters, self._waiters = self._waiters, set()
        for waiter in waiters:
            with contextlib.suppress(RuntimeError):  # its loop has closed
                waiter.get_loop().call_soon_threadsafe(waiter.cancel)

    def check(self) -> None:
        if self.cause:
            raise RayLostError(self.cause)

    async def wait(self, work: Awaitable[T]) -> T:
        """The result of an ObjectRef or a future, unless Ray dies first."""
        future = asyncio.ensure_future(work)
        try:
            with self._death() as death:
                either: list[asyncio.Future[Any]] = [future, death]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if future.done() and future.exception():
                await self.until_cut(NEWS_DELAY)
            if not future.done() or future.exception():
                self.check()
            return future.result()
        finally:
            await cancel([future])

    async def call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Like `in_thread`, for a call into Ray. If Ray dies the thread is left behind, so it must be a daemon."""
        self.check()
        result: concurrent.futures.Future[T] = concurrent.futures.Future()
        result.set_running_or_notify_cancel()

        def run() -> None:
            try:
                result.set_result(function(*args, **kwargs))
            except BaseException as error:
                result.set_exception(error)
            finally:
                self._threads.discard(thread)

        thread = threading.Thread(target=run, name="async-rlhf-ray", daemon=True)
        with self._lock:
            self.check()
            self._threads.add(thread)
            thread.start()
        try:
            return await finish(self.wait(asyncio.wrap_future(result)))
        except AsyncRLHFError:
            raise
        except Exception as error:
            raise failure_of_ray(error) from error

    async def until_cut(self, timeout: float | None = None) -> None:
        with self._death() as death:
            await asyncio.wait([death], timeout=timeout)

    def join_calls(self, timeout: float) -> None:
        """Wait for the calls that were left behind. Blocking."""
        deadline = time.monotonic() + timeout
        with self._lock:
            threads = self._threads.copy()
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    @contextlib.contextmanager
    def _death(self) -> Iterator[asyncio.Future[None]]:
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        with self._lock:
            self._waiters.add(waiter)
            if self.cause:
                waiter.cancel()
        try:
            yield waiter
        finally:
            with self._lock:
                self._waiters.discard(waiter)
