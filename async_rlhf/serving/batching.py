"""Joins the items of concurrent callers into batches for a blocking function."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from async_rlhf.tasks import Changes, in_thread

T = TypeVar("T")
R = TypeVar("R")


class Batcher(Generic[T, R]):
    """It never waits for a batch to fill: the next one is whatever has arrived while the last was computed."""

    def __init__(self, function: Callable[[list[T]], Sequence[R]], size: int) -> None:
        self._function, self._size = function, size
        self._callers: deque[deque[tuple[T, asyncio.Future[R]]]] = deque()
        self._changes = Changes()
        self.waiting = 0  # items

    async def submit(self, items: Sequence[T]) -> list[R]:
        futures = [asyncio.get_running_loop().create_future() for _ in items]
        if items:
            self._callers.append(deque(zip(items, futures, strict=True)))
            self.waiting += len(items)
            self._changes.notify()
        try:
            return await asyncio.gather(*futures)
        finally:
            for future in futures:
                future.cancel()

    async def run(self) -> None:
        while True:
            await self._changes.until(lambda: self._callers)
            await self._compute(self._take())

    def _take(self) -> list[tuple[T, asyncio.Future[R]]]:
        """From each caller in turn, so that a large request does not hold up a small one."""
        batch: list[tuple[T, asyncio.Future[R]]] = []
        while self._callers and len(batch) < self._size:
            caller = self._callers.popleft()
            self.waiting -= 1
            if not (entry := caller.popleft())[1].done():
                batch.append(entry)
            if caller:
                self._callers.append(caller)
        return batch

    async def _compute(self, batch: list[tuple[T, asyncio.Future[R]]]) -> None:
        try:
            results = await in_thread(self._function, [item for item, _ in batch]) if batch else []
        except Exception as error:
            if len(batch) > 1:  # only the item at fault may fail
                await self._compute(batch[: len(batch) // 2])
                await self._compute(batch[len(batch) // 2 :])
            elif not batch[0][1].done():
                batch[0][1].set_exception(error)
            return
        for (_, future), result in zip(batch, results, strict=True):
            if not future.done():
                future.set_result(result)
