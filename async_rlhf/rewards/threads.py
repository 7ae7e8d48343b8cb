"""Threads for a plain reward function.

The standard pool would not do: it joins its threads at exit, so one stuck call would keep the process alive, and it
wakes the event loop for every call. These threads are daemons, and wake the loop once per batch. A thread whose call
is overdue cannot be stopped, so it is written off and another takes its place.
"""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class _Batch:
    items: Sequence[Any]
    results: list[Any]
    done: asyncio.Future[None]
    taken: int = 0
    finished: int = 0

    def wake(self) -> None:
        if not self.done.cancelled():
            self.done.set_result(None)


class Threads:
    def __init__(self, function: Callable[[Any], Any], size: int, timeout: float, late: object) -> None:
        """`function` must not raise. `late` is the result of a call that runs for more than `timeout` seconds."""
        self._function = function
        self._size = size
        self._timeout = timeout
        self._late = late
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()  # guards all below, and the batches' counts
        self._work = threading.Condition(self._lock)
        self._queue: deque[_Batch] = deque()
        self._running: dict[int, tuple[float, _Batch, int]] = {}  # thread -> start, batch, index
        self._threads = 0  # without those written off
        self._closed = False
        self._timer = self._loop.call_later(timeout, self._expire)

    async def map(self, items: Sequence[Any]) -> list[Any]:
        if not items:
            return []
        batch = _Batch(items, [None] * len(items), self._loop.create_future())
        with self._lock:
            self._queue.append(batch)
            short = self._rouse()
        if short:
            self._add_thread()
        await batch.done
        return batch.results

    def close(self) -> None:
        self._timer.cancel()
        with self._lock:
            self._closed = True
            self._work.notify_all()

    def _rouse(self) -> bool:
        """Find a thread for the queue's next item. True means that the caller must add one, outside the lock."""
        if not self._queue:
            return False
        if self._threads > len(self._running):
            self._work.notify()
        elif self._threads < self._size:
            self._threads += 1
            return True
        return False

    def _add_thread(self) -> None:
        threading.Thread(target=self._serve, name="async-rlhf-reward", daemon=True).start()

    def _serve(self) -> None:
        me = threading.get_ident()
        while job := self._take(me):
            batch, index = job
            result = self._function(batch.items[index])
            with self._lock:
                if self._running.pop(me, None) is None:
                    return  # written off
                self._record(batch, index, result)

    def _take(self, thread: int) -> tuple[_Batch, int] | None:
        with self._lock:
            while not self._closed and (not self._queue or self._queue[0].done.cancelled()):
                if self._queue:
                    self._queue.popleft()
                else:
                    self._work.wait()
            if self._closed:
                return None
            batch = self._queue[0]
            index = batch.taken
            batch.taken += 1
            if batch.taken == len(batch.items):
                self._queue.popleft()
            self._running[thread] = (time.monotonic(), batch, index)
            short = self._rouse()  # each thread brings in the next, which keeps that cost off the loop
        if short:
            self._add_thread()
        return batch, index

    def _record(self, batch: _Batch, index: int, result: object) -> None:
        batch.results[index] = result
        batch.finished += 1
        if batch.finished == len(batch.items):
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(batch.wake)

    def _expire(self) -> None:
        now = time.monotonic()
        with self._lock:
            for thread, (start, batch, index) in list(self._running.items()):
                if now - start >= self._timeout:
                    del self._running[thread]
                    self._threads -= 1
                    self._record(batch, index, self._late)
            oldest = min((start for start, _, _ in self._running.values()), default=now)
            short = self._rouse()
        if short:
            self._add_thread()
        self._timer = self._loop.call_later(oldest + self._timeout - now, self._expire)
