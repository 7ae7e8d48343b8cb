"""A grader whose code runs in child processes, one call at a time in each, so a stuck call can be killed."""

import asyncio
import logging
import pickle
from collections.abc import Sequence

from async_rlhf.environments.rewards.grader import Lanes, overdue
from async_rlhf.processes.parent import EXIT_GRACE, Child, ChildLostError
from async_rlhf.tasks import gather
from async_rlhf.types import Failure, Outcome, Sample

log = logging.getLogger(__name__)


class ProcessGrader:
    """The grader for a reward file or the maths checker. It replaces a child that has died or has been killed."""

    def __init__(self, name: str, path: str | None, *, workers: int, timeout: float) -> None:
        """`path` is a reward file, or None for the maths checker."""
        self.name = name
        self._path = path
        self._title = f"The reward file {path}" if path else "The maths checker"
        self._workers = workers
        self._timeout = timeout
        self._children: dict[int, Child] = {}
        self._slots = asyncio.Semaphore(workers)
        self._lanes = Lanes(workers)
        self._free = list(range(workers))
        self._takes_groups = False  # the child reports this and the notice once it has loaded the file
        self._notice = ""

    async def start(self) -> None:
        await gather(*(self._child(slot) for slot in range(self._workers)))
        if self._notice:
            log.warning("%s: %s", self._title, self._notice)

    async def compute_rewards(self, samples: Sequence[Sample]) -> list[Outcome]:
        if self._takes_groups and samples:  # such a function may compare a prompt's samples with each other
            return await self._judge_together(samples)
        return await self._lanes.map(self._judge_one, samples)

    async def close(self) -> None:
        await gather(*(child.stop(EXIT_GRACE) for child in self._children.values()))

    async def _child(self, slot: int) -> Child:
        child = self._children.get(slot)
        if child is None or child.gone:
            if child is not None:
                await child.stop()
            child = self._children[slot] = await Child.start(
                self._title, "async_rlhf.user_files.reward:serve", self._path
            )
            try:
                self._takes_groups, self._notice = await child.receive()
            except BaseException as error:
                await child.stop()  # or its next message would be taken for an answer
                if not isinstance(error, ChildLostError):
                    raise
        return child

    async def _judge_one(self, sample: Sample) -> Outcome:
        return (await self._judge_together([sample]))[0]

    async def _judge_together(self, samples: Sequence[Sample]) -> list[Outcome]:
        async with self._slots:
            slot = self._free.pop()
            try:
                answer = await self._ask(await self._child(slot), samples)
                return [answer] * len(samples) if isinstance(answer, Failure) else answer
            finally:
                self._free.append(slot)

    async def _ask(self, child: Child, samples: Sequence[Sample]) -> list[Outcome] | Failure:
        try:
            child.send((len(samples), pickle.dumps(list(samples), pickle.HIGHEST_PROTOCOL)))
        except Exception as error:  # an object's own __reduce__ may raise anything
            return Failure(f"{self._title} runs in another process, so labels and columns must be picklable: {error}")
        try:
            async with asyncio.timeout(self._timeout):
                return await child.receive()
        except TimeoutError:
            await child.stop()
            return overdue(self._title, self._timeout)
        except ChildLostError:
            return Failure(f"{self._title} gave no answer: its process {await child.stop(EXIT_GRACE)}.")
        except asyncio.CancelledError:
            await child.stop()  # or the next caller would wait for this call, and get its answer
            raise
