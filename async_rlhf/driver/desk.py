"""An engine's side of generation. Requests come in and answers go out in batches.

A remote call costs the driver about a millisecond, which is too much to spend on each of thousands of requests.
"""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from async_rlhf.cluster.worker import portable
from async_rlhf.driver.protocol import Answer, Drawn, Extent, Order
from async_rlhf.errors import WorkerLostError
from async_rlhf.rollout.engine import Completion, Engine
from async_rlhf.samples import Trajectory
from async_rlhf.tasks import Changes, cancel

LINGER = 0.005  # an answer waits for company for this share of the time that it took, unless it is the last


class Desk:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._running: dict[int, asyncio.Task[list[Completion]]] = {}
        self._answers: dict[int, Answer] = {}
        self._tokens: dict[int, list[Trajectory]] = {}
        self._lost: WorkerLostError | None = None  # the driver then kills the process, and sends the orders again
        self._changes = Changes()

    async def submit(self, orders: Mapping[int, Order], cancelled: Sequence[int]) -> None:
        """Each order gets one answer, also if it fails or is cancelled."""
        for number, order in orders.items():
            task = self._running[number] = asyncio.create_task(self._engine.generate(order.request))
            task.add_done_callback(partial(self._answer, number, order, time.time()))
        for number in self._running.keys() & cancelled:
            self._running[number].cancel()

    async def collect(self) -> tuple[dict[int, Answer], dict[int, list[Trajectory]]]:
        """Wait for answers. The second part, the tokens to train on, stays with the workers."""
        await self._changes.until(lambda: self._answers or self._lost)
        longest = max((answer.end - answer.start for answer in self._answers.values()), default=0.0)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LINGER * longest):
                await self._changes.until(lambda: not self._running)
        if self._lost:
            raise self._lost
        collected, self._answers, self._tokens = (self._answers, self._tokens), {}, {}
        return collected

    async def close(self) -> None:
        self._lost = WorkerLostError("The engine has been stopped.")
        await cancel(self._running.values())
        self._changes.notify()

    def _answer(self, number: int, order: Order, start: float, task: asyncio.Task[list[Completion]]) -> None:
        del self._running[number]
        if task.cancelled():
            self._answers[number] = Answer(start, time.time(), [])
        elif isinstance(error := task.exception(), WorkerLostError):
            self._lost = self._lost or error
        elif error:
            self._answers[number] = Answer(start, time.time(), [], portable(error))
        elif order.for_training:
            completions = task.result()
            tokens = self._tokens[number] = [_trajectory(order, completion) for completion in completions]
            drawn = [
                Drawn(completion.text, completion.raw_text, completion.finish_reason == "length", Extent.of(trajectory))
                for completion, trajectory in zip(completions, tokens, strict=True)
            ]
            self._answers[number] = Answer(start, time.time(), drawn)
        else:
            self._answers[number] = Answer(start, time.time(), task.result())
        self._changes.notify()


def _trajectory(order: Order, completion: Completion) -> Trajectory:
    actions = np.ones(len(completion.token_ids), dtype=bool)
    return Trajectory(
        order.request.prompt_ids, completion.token_ids, actions, completion.log_probs, completion.versions
    )
