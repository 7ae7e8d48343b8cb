"""The driver's side of one engine: it carries orders to the engine's `Desk`, and answers back, in batches."""

import asyncio
import itertools
from typing import Any

from async_rlhf.cluster.device_group import Turn
from async_rlhf.cluster.workers import WorkerGroup, reworded
from async_rlhf.driver.protocol import Order, Tokens
from async_rlhf.driver.role import Role
from async_rlhf.errors import WorkerError, WorkerLostError
from async_rlhf.samples import Span
from async_rlhf.tasks import cancel, spawn

NAME = "rollout.generate"


class Courier:
    def __init__(self, workers: WorkerGroup, rank: int = 0) -> None:
        self.workers = workers  # the engine's own process, or the actor's processes
        self.rank = rank
        self.loaded = False
        self.load = 0  # sequences in flight
        self._numbers = itertools.count()
        self._open: dict[int, tuple[int, asyncio.Future[tuple[list[Any], Tokens]]]] = {}  # each order's step and answer
        self._unsent: dict[int, Order] = {}
        self._cancelled: list[int] = []
        self._sending = self._collecting = False
        self._tasks: set[asyncio.Task[None]] = set()

    async def deliver(self, role: Role, turn: Turn, order: Order, step: int) -> tuple[list[Any], Tokens]:
        """The order's results. The turn lasts until the engine has answered, also after a cancellation."""
        number = next(self._numbers)
        answer: asyncio.Future[tuple[list[Any], Tokens]] = asyncio.get_running_loop().create_future()
        self._open[number], self._unsent[number] = (step, answer), order
        self.load += len(order.request.seeds)
        self._wake(role)
        try:
            return await turn.cover(answer)
        except asyncio.CancelledError:
            self._cancelled.append(number)
            self.workers.abandon(answer, NAME)
            self._wake(role)
            raise
        finally:
            self.load -= len(order.request.seeds)

    async def stop(self) -> None:
        await cancel(self._tasks)
        self._fail(WorkerLostError("The run's workers have been stopped."))

    def _wake(self, role: Role) -> None:
        if not self._sending:
            self._sending = True
            spawn(self._tasks, self._send())
        if not self._collecting:
            self._collecting = True
            spawn(self._tasks, self._collect(role))

    async def _send(self) -> None:
        """One call at a time, so that a cancellation never overtakes its order."""
        try:
            while self._unsent or self._cancelled:
                parcel, self._unsent, self._cancelled = (self._unsent, self._cancelled), {}, []
                await self.workers.call("desk.submit", {self.rank: parcel}, label=NAME)
        except Exception as error:
            self._fail(error)
        finally:
            self._sending = False

    async def _collect(self, role: Role) -> None:
        try:
            while self._open:
                [reply] = await self.workers.call("desk.collect", {self.rank: ()}, label=NAME, keep=True)
                assert reply.stored
                for number in reply.value.keys() & self._open.keys():
                    (step, waiting), answer = self._open.pop(number), reply.value[number]
                    span = Span(NAME, role.place, answer.start, answer.end, step, self.workers.first + self.rank)
                    role.context.ledger.spans.append(span)
                    if isinstance(answer.error, WorkerError):
                        waiting.set_exception(reworded(answer.error, f"{NAME} failed. {answer.error}"))
                    elif answer.error:
                        waiting.set_exception(answer.error)
                    else:
                        waiting.set_result((answer.results, Tokens(reply.stored, number)))
        except Exception as error:
            self._fail(error)
        finally:
            self._collecting = False

    def _fail(self, error: Exception) -> None:
        for _, waiting in self._open.values():
            waiting.set_exception(error)
        self._open, self._unsent, self._cancelled = {}, {}, []
