"""Joins the texts of concurrent callers into batches for a blocking function."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from async_rlhf.engines.pace import Pace
from async_rlhf.tasks import in_thread, spawn

R = TypeVar("R")

LEAST_CHARACTERS = 512  # of a batch that more texts wait behind


@dataclass(eq=False)
class _Submission(Generic[R]):
    """One caller's texts, and the results that they have got so far."""

    texts: Sequence[str]
    answer: asyncio.Future[list[R]]
    taken: int = 0
    results: list[R] = field(default_factory=list)


class Batcher(Generic[R]):
    """Runs callers' texts in batches. It never waits for one to fill, and keeps each short for newcomers' sake."""

    def __init__(self, function: Callable[[list[str]], Sequence[R]], size: int) -> None:
        self._function, self._size = function, size
        self._callers: deque[_Submission[R]] = deque()
        self._pace = Pace(LEAST_CHARACTERS)
        self._tasks: set[asyncio.Task[None]] = set()
        self._running = False

    @property
    def waiting(self) -> int:
        """The number of texts that wait."""
        return sum(len(caller.texts) - caller.taken for caller in self._callers if not caller.answer.done())

    async def submit(self, texts: Sequence[str]) -> list[R]:
        if not texts:
            return []
        self._callers.append(caller := _Submission[R](texts, asyncio.get_running_loop().create_future()))
        if not self._running:
            self._running = True
            spawn(self._tasks, self._run())
        return await caller.answer

    async def _run(self) -> None:
        try:
            while batch := self._take():
                start = time.monotonic()
                await self._compute(batch)
                full = sum(len(text) for _, text in batch) >= self._pace.amount
                self._pace.note(time.monotonic() - start, full=full)
                # A caller that has just been served goes behind those that have arrived meanwhile.
                served = {caller for caller, _ in batch}
                self._callers = deque(sorted(self._callers, key=served.__contains__))
        finally:
            self._running = False

    def _take(self) -> list[tuple[_Submission[R], str]]:
        """The next batch, taken round-robin from the callers, so that a large request does not hold up a small one."""
        batch: list[tuple[_Submission[R], str]] = []
        characters = 0
        while self._callers and len(batch) < self._size and characters < self._pace.amount:
            if (caller := self._callers.popleft()).answer.done():
                continue
            if batch and len(caller.texts[caller.taken]) > self._pace.amount:  # it is a batch of its own
                self._callers.appendleft(caller)
                break
            batch.append((caller, text := caller.texts[caller.taken]))
            characters += len(text)
            caller.taken += 1
            if caller.taken < len(caller.texts):
                self._callers.append(caller)
        return batch

    async def _compute(self, batch: list[tuple[_Submission[R], str]]) -> None:
        try:
            results = await in_thread(self._function, [text for _, text in batch])
        except Exception as error:
            if len(batch) > 1:  # only the caller at fault may fail
                await self._compute(batch[: len(batch) // 2])
                await self._compute(batch[len(batch) // 2 :])
            elif not (answer := batch[0][0].answer).done():
                answer.set_exception(error)
            return
        for (caller, _), result in zip(batch, results, strict=True):
            caller.results.append(result)
            if len(caller.results) == len(caller.texts) and not caller.answer.done():
                caller.answer.set_result(caller.results)
