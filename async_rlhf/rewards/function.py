"""A Python callable as a reward source. An async one runs on the caller's loop, and a plain one in threads."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from async_rlhf.rewards.outcomes import as_outcome, from_error
from async_rlhf.rewards.source import Lanes, overdue
from async_rlhf.rewards.threads import Threads
from async_rlhf.samples import Outcome, Sample
from async_rlhf.tasks import cancel

RewardFunction = Callable[[Sample], Any]


class FunctionSource:
    name = "function"

    def __init__(self, function: RewardFunction, *, timeout: float, max_concurrency: int) -> None:
        self._function = function
        self._timeout = timeout
        self._lanes = Lanes(max_concurrency)
        self._slots = asyncio.Semaphore(max_concurrency)
        self._late = overdue("The reward function", timeout)
        self._threads = None if _is_async(function) else Threads(self._call, max_concurrency, timeout, self._late)

    async def judge(self, samples: Sequence[Sample]) -> list[Outcome]:
        if self._threads is None:
            return await self._lanes.map(self._judge_async, samples)
        results = await self._threads.map(samples)
        if all(isinstance(result, Outcome) for result in results):
            return results

        # A lambda or a decorator may hide an async function. What it returned still belongs on this loop.
        async def settle(index: int) -> Outcome:
            result = results[index]
            return result if isinstance(result, Outcome) else await self._await(lambda _: result, samples[index])

        return await self._lanes.map(settle, range(len(samples)))

    def close(self) -> None:
        if self._threads is not None:
            self._threads.close()

    def _call(self, sample: Sample) -> Outcome | Awaitable[Any]:
        try:
            value = self._function(sample)
            return value if hasattr(value, "__await__") else as_outcome(value)
        except BaseException as error:  # a thread has nobody else to tell
            return from_error(error, sample.label)

    def _judge_async(self, sample: Sample) -> Awaitable[Outcome]:
        return self._await(self._function, sample)

    async def _await(self, function: RewardFunction, sample: Sample) -> Outcome:
        async with self._slots:
            # In a task of its own, so that a function that catches its cancellation cannot hide the deadline, or ours.
            call = asyncio.create_task(_outcome_of(function, sample))
            try:
                await asyncio.wait([call], timeout=self._timeout)
                return call.result() if call.done() else self._late
            finally:
                await cancel([call])


async def _outcome_of(function: RewardFunction, sample: Sample) -> Outcome:
    try:
        return as_outcome(await function(sample))
    except (Exception, SystemExit, asyncio.CancelledError) as error:  # if we cancelled it, nobody reads this
        return from_error(error, sample.label)


def _is_async(function: object) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
