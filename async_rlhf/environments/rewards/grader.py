"""`Grader`, the interface of whatever gives rewards, and what its implementations share."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeVar

from async_rlhf.tasks import gather
from async_rlhf.types import Failure, Outcome, Sample

T = TypeVar("T")
R = TypeVar("R")


class Grader(Protocol):
    """Gives rewards to samples without needing a device: a function, a reward file, a server or the maths checker."""

    name: str  # in --reward.weights and in the metrics

    async def compute_rewards(self, samples: Sequence[Sample]) -> list[Outcome]:
        """One outcome per sample, in order. Calls may overlap, and share the grader's limit on concurrency."""


class Lanes:
    """A concurrent map with at most `width` tasks for each call. A task for each of thousands would stall the loop."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._calls = asyncio.Semaphore(width)  # each call fills a slot at least, so more could only wait

    async def map(self, judge: Callable[[T], Awaitable[R]], items: Sequence[T]) -> list[R]:
        if len(items) == 1:
            return [await judge(items[0])]
        outcomes: dict[int, R] = {}
        waiting = enumerate(items)

        async def lane() -> None:
            for index, item in waiting:
                outcomes[index] = await judge(item)
                if len(items) > self._width:
                    await asyncio.sleep(0)  # `judge` may never have yielded

        async with self._calls:
            await gather(*(lane() for _ in range(min(self._width, len(items)))))
        return [outcomes[index] for index in range(len(items))]


def overdue(what: str, timeout: float) -> Failure:
    return Failure(f"{what} gave no answer within {timeout:g} s. If it needs longer, raise --reward.timeout.")
