"""Admits prompts, has them generated and rewarded, and forms them into batches.

Invariants:
- A batch holds the oldest admitted prompts that were not dropped, all of one epoch. So what is trained does not
  depend on the order in which work finishes.
- A prompt is admitted only if the step that it falls into is allowed. A drop only moves later prompts forward, and a
  step waits for all of its own. So nothing ever exceeds the staleness bound, and no finished work is thrown away.
- That bound also limits memory: the driver holds the step in training, the steps that may run ahead of it, and one
  batch of prompts that wait to be admitted.
- Every prompt that was taken from the feed is trained once, counted as dropped, or listed in `pending`.
"""

import asyncio
import contextlib
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from async_rlhf.batch import Batch, PromptGroup
from async_rlhf.config import Config
from async_rlhf.data import PromptFeed
from async_rlhf.tasks import Changes, cancel, spawn
from async_rlhf.types import Prompt


class Producer(Protocol):
    async def generate(self, group: PromptGroup, step: int) -> None: ...

    async def compute_rewards(self, group: PromptGroup) -> bool:
        """Whether to keep it."""


class Pipeline:
    def __init__(self, config: Config, feed: PromptFeed, producer: Producer, step: int) -> None:
        """`step` is the last one that has been trained."""
        self._config = config
        self._feed = feed
        self._producer = producer
        self._changes = Changes()
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None

        self._waiting: deque[Prompt] = deque()  # taken from the feed, not yet admitted
        self._exhausted = False
        self._front: Batch | None = None  # the batch that is being filled
        self._backlog: dict[int, PromptGroup] = {}  # admitted for later batches, by id
        self._untrained: dict[int, Prompt] = {}  # all that were admitted and neither trained nor dropped
        self._unbatched: Counter[int] = Counter()  # front and backlog, per epoch
        self._group_ids = itertools.count()
        self._closed = step  # the last step whose batch has closed
        self._allowed = step  # the last step that prompts are admitted for
        self._cut_short = 0  # the last step that has stopped waiting for prompts
        self.spawn(self._admit())

    @property
    def pending(self) -> list[Prompt]:
        return [*self._untrained.values(), *self._waiting]

    def allow(self, version: int) -> None:
        """The engines hold this version, so admit prompts for every step that may still train on it."""
        self._allowed = min(version + 1 + self._config.kind.lookahead, self._config.train.max_steps or version + 2**31)
        self._changes.notify()

    def open(self) -> Batch:
        """Begin the next step's batch. It closes empty when there is nothing more to train on."""
        assert self._front is None
        batch = self._front = Batch(self._closed + 1)
        self._settle()
        return batch

    def retire(self, batch: Batch) -> None:
        """The batch has been trained on."""
        for group_id in batch.members:
            del self._untrained[group_id]

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition on the open batch, or for the first failure of any prompt's work."""
        await self._changes.until(lambda: self._failure or condition())
        if self._failure:
            raise self._failure

    async def cut_short(self, batch: Batch, patience: float) -> None:
        """Give a stream some seconds. Then the batch is a step with the prompts that have come, or with none."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.until(lambda: batch.closed), patience)
        await self.until(lambda: batch.closed or not (batch.complete or self._waiting))
        if not batch.closed:
            self._cut_short = batch.step
            self._settle()

    async def close(self) -> None:
        await cancel(self._tasks)
        self._front, self._backlog = None, {}  # they hold memory in Ray's object store

    async def _admit(self) -> None:
        await self._changes.until(lambda: self._front)  # a stream is not read before training begins
        while prompts := await self._take():
            self._waiting.extend(prompts)
            self._settle()
            while self._waiting:
                await self._changes.until(self._may_admit)
                step = self._step_for(self._waiting[0])
                group = PromptGroup(next(self._group_ids), self._waiting.popleft())
                self._backlog[group.id] = group
                self._untrained[group.id] = group.prompt
                self._unbatched[group.prompt.epoch] += 1
                self.spawn(self._produce(group, step))
                self._settle()
                await asyncio.sleep(0)  # a thousand requests in one pass would stall the host's loop
        self._exhausted = True
        self._settle()

    async def _take(self) -> list[Prompt]:
        """No more than `max_steps` can use, since a stream's rows cannot be given back."""
        size, last = self._config.rollout.batch_size, self._config.train.max_steps

        def room() -> int:
            return min(size, (last - self._closed) * size - self._places_taken().total()) if last else size

        await self._changes.until(lambda: room() > 0)
        return await self._feed.take(room())

    def _may_admit(self) -> bool:
        return self._step_for(self._waiting[0]) <= self._allowed

    def _flushing(self, batch: Batch) -> bool:
        """Whether it is to be trained short. Later arrivals go to the next, or steady traffic would keep it open."""
        short = len(batch.members) < self._config.rollout.batch_size
        return short and (batch.step == self._cut_short or (batch.overdue and bool(batch.members)))

    def _places_taken(self) -> Counter[int]:
        """By epoch, in the batches that have not closed. One that is trained short counts as full."""
        if not (self._front and self._flushing(self._front)):
            return self._unbatched
        members = self._front.members
        empty = self._config.rollout.batch_size - len(members)
        return self._unbatched + Counter({next(iter(members.values())).prompt.epoch: empty})

    def _step_for(self, prompt: Prompt) -> int:
        size, taken = self._config.rollout.batch_size, self._places_taken()
        counts = {**taken, prompt.epoch: taken[prompt.epoch] + 1}
        return self._closed + sum(math.ceil(count / size) for count in counts.values())

    async def _produce(self, group: PromptGroup, step: int) -> None:
        await self._producer.generate(group, step)
        # The models need not wait for the rewards, unless those are likely to filter the prompt out.
        if not self._config.algo.dynamic_filtering_enable:
            self._offer(group)
            self._settle()
        keep = await self._producer.compute_rewards(group)
        front = self._front_of(group)
        if keep:
            self._offer(group)
            group.accepted = True
            if front:
                front.undecided -= 1
        else:
            if front:
                front.remove(group)
            self._backlog.pop(group.id, None)
            del self._untrained[group.id]
            self._unbatched -= Counter([group.prompt.epoch])
        self._settle()

    def _offer(self, group: PromptGroup) -> None:
        if group.responses and not group.scorable:
            group.scorable = True
            if front := self._front_of(group):
                front.offer(group)

    def _front_of(self, group: PromptGroup) -> Batch | None:
        return self._front if self._front and group.id in self._front.members else None

    def _settle(self) -> None:
        """After any change: fill the open batch from the backlog, close it if it is done, and wake the waiters."""
        if batch := self._front:
            self._fill(batch)
            if batch.closed:
                self._front = None
                self._closed += bool(batch.members) or batch.step == self._cut_short
                self._unbatched -= Counter(group.prompt.epoch for group in batch.members.values())
        self._changes.notify()

    def _fill(self, batch: Batch) -> None:
        def fits(prompt: Prompt) -> bool:
            first = next(iter(batch.members.values()), None)
            return first is None or first.prompt.epoch == prompt.epoch

        size = self._config.rollout.batch_size
        room = 0 if self._flushing(batch) else size
        while len(batch.members) < room and (group := next(iter(self._backlog.values()), None)) and fits(group.prompt):
            if not batch.members and (timeout := self._config.data.flush_timeout) is not None:
                batch.overdue = False
                self.spawn(self._flush(batch, timeout))
            batch.add(self._backlog.pop(group.id))

        past_the_end = batch.step > (self._config.train.max_steps or batch.step)
        if past_the_end or len(batch.members) == size or self._backlog or self._flushing(batch):
            batch.complete = True
        elif self._waiting:
            batch.complete = not fits(self._waiting[0])
        else:
            batch.complete = self._exhausted

    async def _flush(self, batch: Batch, timeout: float) -> None:
        try:
            await asyncio.wait_for(self._changes.until(lambda: batch.closed), timeout)
        except TimeoutError:
            await self._changes.until(lambda: batch.closed or not self._waiting)  # what has arrived still belongs to it
            batch.overdue = True
            self._settle()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Work that ends with the pipeline, and whose failure is the pipeline's."""
        spawn(self._tasks, work).add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._failure = self._failure or error
            self._changes.notify()
