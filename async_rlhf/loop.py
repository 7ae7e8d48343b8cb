"""The training loop, on one set of workers. Synchronous training is the case of staleness 0.

A step scores a batch of responses, trains the actor and the critic on it, and sends the new weights to the
generator. Whatever does not share devices overlaps: generation runs as far ahead as the staleness allows, and the
next batch is scored as it arrives.
"""

import asyncio
import logging
import time
from pathlib import Path

from async_rlhf.algorithms.kl_control import next_kl_coef
from async_rlhf.checkpoints.store import RunState
from async_rlhf.driver.batch import Scored
from async_rlhf.driver.evaluation import evaluate
from async_rlhf.driver.pipeline import Pipeline
from async_rlhf.driver.roles import Roles
from async_rlhf.driver.run import Run
from async_rlhf.driver.sampler import Sampler, TrainingSampler
from async_rlhf.driver.saving import Best, export
from async_rlhf.driver.summary import sample_metrics, sample_records
from async_rlhf.errors import CheckpointError, DataError, RewardError
from async_rlhf.experience import make_experience
from async_rlhf.tasks import Changes, cancel, gather, in_thread, observe
from async_rlhf.tracking.health import Health

logger = logging.getLogger(__name__)


class Loop:
    def __init__(self, run: Run) -> None:
        """It begins where the run's latest checkpoint ends."""
        self._run = run
        self._config = config = run.config
        self._checkpoint = run.checkpointer.latest
        state = (
            self._checkpoint.state if self._checkpoint else RunState(0, config.algo.kl.init_coef, None, None, {}, {})
        )
        self.step = state.step  # the last one that is done
        # A fixed coefficient is an option, and may change on resume. An adaptive one is state.
        self._kl_coef = (config.algo.kl.target and state.kl_coef) or config.algo.kl.init_coef
        self._best = Best(state.best_score, state.best_step)
        self.roles = Roles(run.context, run.layout, run.machine, run.devices)
        self._sampler = TrainingSampler(config, run.inputs, self.roles.generator, run.backend)
        if self._checkpoint:
            self._sampler.take_counts()  # the feed's bad rows so far have been reported
            self._sampler.counts.update(state.counters)
        self.pipeline = Pipeline(config, run.inputs.feed, self._sampler, self.step)
        self._health = Health(config)
        self._scoring: asyncio.Task[Scored | None] | None = None
        self._trained = self.step  # runs ahead of `step` while a step is evaluated and recorded
        self._changes = Changes()
        self._still = asyncio.Lock()  # held from a step's update to its record, when the state is not consistent
        self._whole = True  # false for that time too, and for good if the step fails
        self._unreported = 0.0  # seconds that the previous step took after its own record

    async def start(self) -> None:
        await self.roles.start(self._checkpoint.path if self._checkpoint else None, self.step)
        self._run.context.ledger.take_metrics()  # loading is in the trace, but is no part of a step

    async def run_step(self) -> dict[str, float] | None:
        """Train on one more batch. Returns its metrics, or None when the run is complete."""
        started = time.monotonic() - self._unreported
        step = self._run.context.ledger.step = self.step + 1
        await self._run.checkpointer.check()
        self.pipeline.allow(self.step)
        self._scoring = self._scoring or self._score_next(step)
        if not (scored := await self._scoring):
            await self._end()
            return None
        self._scoring = self._score_next(step + 1)

        async with self._still:
            self._whole = False
            critic, actor = await gather(self._train_critic(scored), self._train_actor(scored))
            self.pipeline.retire(scored.batch)
            self._trained = step
            self._changes.notify()
            try:
                evaluation = await self._evaluate(step)
            except (RewardError, DataError):
                await self._complete(scored, critic | actor, started)  # the update is sound, and can be saved
                raise
            metrics = await self._complete(scored, critic | actor | evaluation, started)
            every = self._config.ckpt.save_steps
            if self._best.improves(self._config, step, evaluation) or (every > 0 and step % every == 0):
                await self._start_checkpoint()
        self._unreported = time.monotonic() - started - metrics["timing/step_total"]
        return metrics

    def _score_next(self, step: int) -> asyncio.Task[Scored | None]:
        async def previous_update() -> float:
            await self._changes.until(lambda: self._trained == step - 1)
            return self._kl_coef

        task = asyncio.create_task(
            make_experience(self._config, self.roles, self.pipeline, self._sampler, previous_update)
        )
        task.add_done_callback(observe)
        return task

    async def _train_critic(self, scored: Scored) -> dict[str, float]:
        if not self.roles.critic:
            return {}
        return await self.roles.critic.train(scored.experiences, scored.batch.step)

    async def _train_actor(self, scored: Scored) -> dict[str, float]:
        step = scored.batch.step
        metrics = {"kl_coef": self._kl_coef}
        if step - 1 > self._config.critic.freezing_steps:
            metrics |= await self.roles.actor.train(scored.experiences, step, self._kl_coef)
        else:
            self.roles.actor.version = step
        if (kl := (scored.metrics | metrics).get("kl")) is not None:
            self._kl_coef = next_kl_coef(self._config.algo.kl, self._kl_coef, kl, len(scored.samples))
        await self.roles.generator.sync()
        if self._config.staleness:
            self.pipeline.allow(step)  # the generator need not wait for the critic, or for the records
        return metrics

    async def _evaluate(self, step: int) -> dict[str, float]:
        config, run = self._config, self._run
        if not (run.inputs.eval_prompts and config.eval.steps > 0 and step % config.eval.steps == 0):
            return {}
        sampler = Sampler(
            config,
            run.inputs,
            self.roles.generator,
            run.backend,
            count=config.eval.n_samples_per_prompt,
            temperature=config.eval.temperature,
            seed=config.train.seed,
            prompts=len(run.inputs.eval_prompts),
        )
        with run.context.ledger.phases["eval"]:
            return await evaluate(config, run.inputs.eval_prompts, sampler, self.roles.reward, step)

    async def _complete(self, scored: Scored, results: dict[str, float], started: float) -> dict[str, float]:
        """Record the step, and count it as done."""
        run, step = self._run, scored.batch.step
        counts = self._sampler.take_counts()
        metrics = await in_thread(sample_metrics, self._config, scored, counts, scored.metrics | results)
        samples = await in_thread(sample_records, self._config, scored, streamed=run.inputs.feed.size is None)
        usage, spans = run.context.ledger.take_metrics(), run.context.ledger.take_spans()
        metrics |= usage | {"restarts": run.context.restarts, "timing/step_total": time.monotonic() - started}
        await in_thread(run.recorder.record, step, metrics, samples, spans)
        for warning in self._health.check(step, metrics):
            logger.warning("%s", warning)
        self.step, self._whole = step, True
        return metrics

    async def _end(self) -> None:
        await self._run.checkpointer.wait()
        self._sampler.explain_end(trained=self.step > 0)
        if counts := self._sampler.take_counts():
            logger.warning("After the last step: %s.", ", ".join(f"{name} {count}" for name, count in counts.items()))

    async def checkpoint(self, *, last: bool = False) -> Path:
        """With `last` the run is about to end, so generation is dropped instead of waited for."""
        if last:
            await self.pipeline.close()  # first, since the step in progress may be waiting for it with its sync
        async with self._still:
            if last:
                await self.halt()
            writing = await self._start_checkpoint()
        await self._run.checkpointer.wait()
        return await writing

    async def save(self, folder: Path) -> None:
        async with self._still:
            await export(self._config, self.roles, folder)

    async def _start_checkpoint(self) -> asyncio.Task[Path]:
        if not self._whole:
            raise CheckpointError(f"Step {self.step + 1} failed halfway, so there is no consistent state to save.")
        position = self._run.inputs.feed.state(self.pipeline.pending)
        counts = dict(self._sampler.counts)
        state = RunState(self.step, self._kl_coef, self._best.score, self._best.step, position, counts)
        return await self._run.checkpointer.start(self.roles, state)

    async def halt(self) -> None:
        """Stop all work in progress, and keep the workers."""
        await gather(cancel([self._scoring] if self._scoring else []), self.pipeline.close())
        self._scoring = None

    async def close(self) -> None:
        await self.halt()
        await self.roles.stop()
