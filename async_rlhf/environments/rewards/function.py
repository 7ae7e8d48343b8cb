"""A Python callable as a grader. An async one runs on the caller's loop, and a plain one in threads."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from async_rlhf.environments.rewards.grader import Lanes, overdue
from async_rlhf.environments.rewards.outcomes import as_group_outcomes, as_outcome, from_error, in_order
from async_rlhf.environments.rewards.threads import Threads
from async_rlhf.tasks import UserTask, spawn
from async_rlhf.types import Failure, Outcome, Sample

RewardFunction = Callable[[Sample], Any]
GroupRewardFunction = Callable[[list[Sample]], Any]

Item = Sample | list[Sample]  # what one call is given


class FunctionGrader:
    """The grader for `reward=`. It calls that for each sample, several at once, and each call has a deadline."""

    name = "function"
    _title = "The reward function"

    def __init__(self, function: Callable[[Any], Any], *, timeout: float, max_concurrency: int) -> None:
        self._function = function
        self._timeout = timeout
        self._lanes = Lanes(max_concurrency)
        self._slots = asyncio.Semaphore(max_concurrency)
        self._late = overdue(self._title, timeout)
        self._ending: set[asyncio.Task[None]] = set()  # of calls that are overdue
        self._threads = None if _is_async(function) else Threads(self._call, max_concurrency, timeout, self._late)

    async def compute_rewards(self, samples: Sequence[Sample]) -> list[Outcome]:
        return await self._map(samples)

    def _read(self, value: object, item: Any) -> Any:
        """The outcome for what a call returned."""
        return as_outcome(value)

    async def _map(self, items: Sequence[Item]) -> list[Any]:
        """For each item, what `_read` makes of its call's result, or a `Failure`."""
        if self._threads is None:
            return await self._lanes.map(functools.partial(self._await, self._function), items)
        results = await self._threads.map(items)
        if not any(hasattr(result, "__await__") for result in results):
            return results

        # A lambda or a decorator may hide an async function. What it returned still belongs on this loop.
        async def awaited(index: int) -> Any:
            result = results[index]
            return await self._await(lambda _: result, items[index]) if hasattr(result, "__await__") else result

        return await self._lanes.map(awaited, range(len(items)))

    async def close(self) -> None:
        if self._threads is not None:
            self._threads.close()
        await asyncio.gather(*self._ending)

    def _call(self, item: Item) -> Any:
        try:
            value = self._function(item)
            return value if hasattr(value, "__await__") else self._read(value, item)
        except BaseException as error:  # a thread has nobody else to tell
            return _failure(error, item)

    async def _await(self, function: Callable[[Item], Any], item: Item) -> Any:
        async def result() -> Any:
            try:
                return self._read(await function(item), item)
            except (Exception, SystemExit, asyncio.CancelledError) as error:  # if we cancelled it, nobody reads this
                return _failure(error, item)

        async with self._slots:
            # In a task of its own, so that a function that catches its cancellation cannot hide the deadline, or ours.
            call = UserTask(result(), self._title)
            try:
                await asyncio.wait([call.task], timeout=self._timeout)
            except BaseException:
                await call.end()
                raise
            if call.task.done():
                return call.task.result()
            spawn(self._ending, call.end())  # its clean-up does not extend the deadline
            return self._late


class GroupGrader(FunctionGrader):
    """The grader for `group_reward=`, which is called with all the samples of a prompt and so can compare them."""

    name = "group"
    _title = "The group_reward function"

    async def compute_rewards(self, samples: Sequence[Sample]) -> list[Outcome]:
        given = list(samples)
        [result] = await self._map([given])
        return [result] * len(samples) if isinstance(result, Failure) else in_order(result, given, samples)

    def _read(self, value: object, item: Any) -> list[Outcome]:
        return as_group_outcomes(value, item)


def _failure(error: BaseException, item: Item) -> Failure:
    return from_error(error, item.label if isinstance(item, Sample) else "")


def _is_async(function: object) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
