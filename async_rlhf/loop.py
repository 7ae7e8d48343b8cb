"""The training loop, on one set of workers.

A step takes a batch from the source, has it scored, trains the trained roles on it, and sends the new weights to the
engines. Whatever does not share devices overlaps: the source generates as far ahead as the staleness allows, and the
next batch is scored while it arrives. Synchronous training is the case of staleness 0.
"""

import asyncio
import functools

from async_rlhf.algorithms.schedules import length_left
from async_rlhf.batch import Scored
from async_rlhf.errors import WorkerError
from async_rlhf.experience import make_experience
from async_rlhf.roles.model_role import ModelRole
from async_rlhf.roles.role_set import RoleSet
from async_rlhf.run.progress import Progress
from async_rlhf.run.resources import RunResources
from async_rlhf.sources.source import OpenSource
from async_rlhf.tasks import cancel, gather, observe


class Loop:
    def __init__(self, run: RunResources, open_source: OpenSource) -> None:
        """It begins where the run's latest checkpoint ends."""
        self._checkpoint = run.checkpointer.latest
        self._config = run.config
        self.roles = RoleSet(run.settings, run.layout, run.machine, run.devices)
        self._feed = run.inputs.feed
        self.source = open_source(run, self.roles, self._checkpoint.state if self._checkpoint else None)
        self.progress = Progress(run, self.roles, self.source)
        self._scoring: asyncio.Task[Scored | None] | None = None
        self._failed_sync: WorkerError | None = None

    async def run_step(self) -> dict[str, float] | None:
        """Train on one more batch. Returns its metrics, or None when the run is complete."""
        step = await self.progress.begin_step()
        self.source.request(step)  # the engines generate, and rewards are computed, a prompt at a time
        self._scoring = self._scoring or self._score(step)
        if not (scored := await self._scoring):
            await self.progress.end()
            return None
        self._scoring = self._score(step + 1)  # frozen models score the next batch during this update

        async with self.progress.updating():
            results = await gather(*(self._train(role, scored) for role in self.roles.trained))
            self.source.retire(scored.batch)
            return await self.progress.complete_step(scored, results, self._failed_sync)  # evaluation, records, saving

    def _score(self, step: int) -> asyncio.Task[Scored | None]:
        """Gather the scoring roles over the batch as it streams in, and have the algorithm make the targets."""
        previous_update = functools.partial(self.progress.until_trained, step - 1)
        task = asyncio.create_task(make_experience(self._config, self.roles, self.source, previous_update))
        task.add_done_callback(observe)
        return task

    async def _train(self, role: ModelRole, scored: Scored) -> dict[str, float]:
        """Each role awaits only its own device group. The engines need not wait for the critic."""
        metrics = await role.train(scored.experiences, scored.batch.step, self.progress.kl_coef)
        if role is self.roles.actor:
            try:
                await self.source.weights_changed()  # the engines get them
            except WorkerError as error:
                self._failed_sync = error  # the update is sound, so the step is still completed
        return metrics

    async def start(self) -> None:
        step = self.progress.step
        left = length_left(self._config, self._feed.size, self._feed.given, step)
        await self.roles.start(self._checkpoint.path if self._checkpoint else None, step, left.updates if left else 0)
        await self.progress.start()

    async def halt(self) -> None:
        """Stop all work in progress, and keep the workers."""
        await gather(cancel([self._scoring] if self._scoring else []), self.source.close())
        self._scoring = None

    async def close(self) -> None:
        await self.halt()
        await self.roles.stop()
