"""A pool of threads for a plain reward function, with a deadline for each call.

The pools of anyio and of the standard library would not do. Python waits for their threads at exit, so one stuck call
would keep the process alive. They also wake the event loop for every call, where this one wakes it once per batch.
"""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class _Batch:
    """The items of one call of `Threads.map`, and their results so far."""

    items: Sequence[Any]
    done: asyncio.Future[None]
    results: dict[int, Any] = field(default_factory=dict)

    def record(self, index: int, result: object) -> None:
        self.results[index] = result
        if len(self.results) == len(self.items):
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self.done.get_loop().call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        if not self.done.done():
            self.done.set_result(None)


class Threads:
    """Calls a function on items in up to `size` daemon threads, which start when they are needed."""

    def __init__(self, function: Callable[[Any], Any], size: int, timeout: float, late: object) -> None:
        """`function` must not raise. `late` is the result of a call that runs for more than `timeout` seconds."""
        self._function, self._timeout, self._late = function, timeout, late
        self._loop = asyncio.get_running_loop()
        self._vacancies = threading.Semaphore(size)
        self._queue: queue.SimpleQueue[tuple[_Batch, int] | None] = queue.SimpleQueue()
        self._running: dict[object, tuple[float, _Batch, int]] = {}  # whoever pops a call records its result
        self._closed = False
        self._timer = self._loop.call_later(timeout, self._expire)

    async def map(self, items: Sequence[Any]) -> list[Any]:
        if not items:
            return []
        batch = _Batch(items, self._loop.create_future())
        for index in range(len(items)):
            self._queue.put((batch, index))
        self._grow()
        await batch.done
        return [batch.results[index] for index in range(len(items))]

    def close(self) -> None:
        self._timer.cancel()
        self._closed = True
        self._queue.put(None)

    def _grow(self) -> None:
        if not self._queue.empty() and self._vacancies.acquire(blocking=False):
            threading.Thread(target=self._serve, name="async-rlhf-reward", daemon=True).start()

    def _serve(self) -> None:
        while (call := self._queue.get()) and not self._closed:
            batch, index = call
            if batch.done.cancelled():
                continue
            self._grow()  # each thread starts the next, which keeps that cost off the loop
            key = object()
            self._running[key] = (time.monotonic(), batch, index)
            result = self._function(batch.items[index])
            if self._running.pop(key, None) is None:
                return  # it was overdue, and another thread has its slot
            batch.record(index, result)
        self._queue.put(None)  # wakes the next thread, to end too

    def _expire(self) -> None:
        """Give each overdue call the result `late`. Its thread cannot be stopped, so another replaces it."""
        now = oldest = time.monotonic()
        for key, (start, batch, index) in self._running.copy().items():
            if now - start < self._timeout:
                oldest = min(oldest, start)
            elif self._running.pop(key, None):
                batch.record(index, self._late)
                self._vacancies.release()
                self._grow()
        self._timer = self._loop.call_later(oldest + self._timeout - now, self._expire)
