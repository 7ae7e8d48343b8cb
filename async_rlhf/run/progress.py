"""How far a run has come, and all that hangs off its steps: evaluations, records, checkpoints and exports."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from pathlib import Path

from async_rlhf.algorithms.kl_control import next_kl_coef
from async_rlhf.batch import Scored
from async_rlhf.checkpoints import automatic
from async_rlhf.checkpoints.manifest import RunState
from async_rlhf.errors import AsyncRLHFError, CheckpointError, DivergedError, WorkerError, WorkerLostError
from async_rlhf.live.evaluation import GateEvaluator
from async_rlhf.live.publisher import Publisher
from async_rlhf.live.source import LiveSource
from async_rlhf.policy import Policy
from async_rlhf.roles.role_set import RoleSet
from async_rlhf.run.resources import RunResources
from async_rlhf.run.saving import Best, all_updates_skipped, export, export_served
from async_rlhf.sources.source import BatchSource
from async_rlhf.sources.summary import throughput
from async_rlhf.tasks import Changes, in_thread
from async_rlhf.tracking.health import Health
from async_rlhf.tracking.text import evaluation_line

logger = logging.getLogger(__name__)


class Progress:
    def __init__(self, run: RunResources, roles: RoleSet, source: BatchSource) -> None:
        self._run, self._roles, self._source = run, roles, source
        self._config = config = run.config
        self._timeline = run.settings.timeline
        latest, kl = run.checkpointer.latest, config.algo.kl
        state = latest.state if latest else RunState(0, kl.init_coef, None, None, {}, {})
        self.step = state.step  # the last one that is done
        # A fixed coefficient is an option, and may change on resume. An adaptive one is state.
        self.kl_coef = (kl.target and state.kl_coef) or kl.init_coef
        self._reward_range: float = state.data.get("reward_range", 0.0)  # the widest so far
        self.closing_metrics: dict[str, float] = {}  # of an evaluation that followed the last step's record
        self._best = Best(state.best_score, state.best_step, state.best_metric)
        policy = Policy(run.backend, roles.generator, roles.actor)
        self._evaluator = run.kind.evaluator(
            config, run.inputs, policy, roles.models.values(), run.recorder, run.settings.timeline
        )
        self._publisher: Publisher | None = None
        if isinstance(source, LiveSource) and isinstance(self._evaluator, GateEvaluator):
            self._publisher = Publisher(run, roles, source, self._evaluator, self._gate_checkpoint, self._inconsistent)
        self._health = Health(config)
        self._trained = self.step  # runs ahead of `step` while a step is evaluated and recorded
        self._changes = Changes()
        self._update_lock = asyncio.Lock()  # held from a step's update to its record, when the state is not consistent
        self._consistent = True  # false for that time too, and for good if the step fails
        self._sound = True  # false while the last step had no finite gradient
        self._started = 0.0  # when the step in progress began
        self._unreported = 0.0  # seconds that the previous step took after its own record
        self._restored = False  # the workers hold the state of `step`
        self._kept = self.step  # the last step that a failure has tried to save
        run.settings.budget.reached(self.step)

    async def start(self) -> None:
        self._restored = True
        if self._publisher:
            await self._publisher.start(self.step)
        if self._run.machine.nodes > 1:
            await self._run.checkpointer.look_ahead(self._roles)
        self._timeline.take_metrics()  # loading is in the trace, but is no part of a step
        await in_thread(self._health.recall, Path(self._config.ckpt.output_dir), self.step)

    async def begin_step(self) -> int:
        """Returns the step's number."""
        await self._evaluate_between_steps(last=False)
        if self._publisher:
            self._publisher.begin_step(self.step)
        if self._publisher and not self._publisher.knows_best:
            async with self._update_lock:
                await self._publisher.evaluate_best(self.step)
        self._started = time.monotonic() - self._unreported
        self._timeline.step = self.step + 1
        await self._run.checkpointer.check()
        return self.step + 1

    async def until_trained(self, step: int) -> tuple[float, float]:
        """Wait for that step's updates. Returns the KL coefficient that they left, and the widest range of rewards."""
        await self._changes.until(lambda: self._trained == step)
        return self.kl_coef, self._reward_range

    @contextlib.asynccontextmanager
    async def updating(self) -> AsyncIterator[None]:
        """Nothing is saved from here until `complete_step` has recorded the step."""
        async with self._update_lock:
            self._consistent = False
            yield

    async def complete_step(
        self, scored: Scored, by_role: Sequence[dict[str, float]], failure: Exception | None = None
    ) -> dict[str, float]:
        """After the updates, whose metrics are `by_role`. Returns all of the step's metrics.

        A `failure` of the weight sync is raised once the step is recorded, so that its update can be saved.
        """
        step = scored.batch.step
        results = scored.metrics | {"kl_coef": self.kl_coef} | {k: v for each in by_role for k, v in each.items()}
        if "kl" in results:
            self.kl_coef = next_kl_coef(self._config.algo.kl, self.kl_coef, results["kl"], len(scored.samples))
        self._reward_range = results.get("reward_range", self._reward_range)
        self._sound = not any(all_updates_skipped(role.name, results) for role in self._roles.trained)
        if self._sound:
            await self._run.checkpointer.confirm(self.step)  # this step has trained on those weights
        self._trained = step
        self._changes.notify()
        try:
            if failure:
                raise failure
            evaluation = await self._evaluate_if_due(step, last=step == self._run.planned_steps)
        except (WorkerLostError, DivergedError):
            raise
        except Exception:
            await self._record(scored, results)  # the update is sound, and can be saved
            raise
        decision = await self._publisher.decide(step, self._sound, scored.experiences) if self._publisher else {}
        metrics = await self._record(scored, results | evaluation | decision)
        saved = self._publisher and await self._publisher.act(step)
        if self._sound and not saved:
            judged = "gate/change" in decision or decision.get("gate/collapsed")  # the gate keeps its own best
            await self._checkpoint_if_due({} if judged else evaluation)
        self._unreported = time.monotonic() - self._started - metrics["timing/step_total"]
        return metrics

    async def end(self) -> None:
        """The source has nothing more."""
        await self.settle_checkpoints()
        self._source.check_end(trained=self.step > 0)
        if counts := self._source.take_counts():
            logger.warning("After the last step: %s.", ", ".join(f"{name} {count}" for name, count in counts.items()))
        self.closing_metrics |= await self._evaluate_between_steps(last=True)

    async def settle_checkpoints(self) -> None:
        """No step will follow to show whether the last checkpoint is sound, so go by what is known."""
        if self._sound and self._consistent:
            await self._run.checkpointer.confirm(self.step)
        await self._run.checkpointer.wait()

    async def checkpoint(self, before: Callable[[], Awaitable[None]] | None = None) -> Path:
        """`before` is awaited once no update is in progress."""
        async with self._update_lock:
            if before:
                await before()
            writing = await self._start_checkpoint()
        await self._run.checkpointer.wait()
        return await writing

    async def keep(self, before: Callable[[], Awaitable[None]] | None = None) -> None:
        """After a failure: save a checkpoint if the weights are sound, and there is room. It only warns."""
        checkpointer = self._run.checkpointer
        if self._kept == self._trained or not automatic.saves_on_failure(self._config):
            return
        try:
            async with self._update_lock:
                if before:
                    await before()
                with contextlib.suppress(CheckpointError):  # this one may yet succeed
                    await checkpointer.wait()
                if self._kept == self.step or not (self._sound and self._consistent and self._restored):
                    return
                self._kept = self.step
                if not checkpointer.has(self.step):
                    if cause := await checkpointer.obstacle(self._roles, exports=False):
                        raise CheckpointError(cause)
                    await self._finished_checkpoint(failed=True, exports=self._config.ckpt.disable_ds)
            logger.warning("Saved %s. --ckpt.load_enable goes on from it.", checkpointer.path_of(self.step))
        except AsyncRLHFError as error:
            logger.warning("No last checkpoint could be saved: %s", error)

    async def export(self, folder: Path) -> None:
        async with self._update_lock:
            if self._publisher and not (self._consistent and self._publisher.exports_served(self.step)):
                await self._run.checkpointer.wait()
                await in_thread(export_served, self._config, folder)
            else:
                await self._export(folder)

    @contextlib.contextmanager
    def _inconsistent(self) -> Iterator[None]:
        self._consistent = False
        yield
        self._consistent = True

    def _check_restored(self) -> None:
        if not self._restored:
            raise WorkerError(f"The rollback to step {self.step} failed, so the workers hold nothing to save.")

    async def _export(self, folder: Path) -> None:
        self._check_restored()
        await export(
            self._config, self._roles, folder, await self._evaluator.model_settings(), self._run.inputs.template
        )

    async def _evaluate_if_due(self, step: int, *, last: bool) -> dict[str, float]:
        """Only a failure of its records is tried again here. One of its engines takes new workers."""
        retry = self._run.status.retry
        return await retry(lambda: self._evaluator.evaluate_if_due(step, last=last), only=CheckpointError)

    async def _evaluate_between_steps(self, *, last: bool) -> dict[str, float]:
        """Before step 1, after a step that proves to be the last, or where a resumed run still owes an evaluation."""
        if metrics := await self._evaluate_if_due(self.step, last=last):
            self._timeline.take_metrics()  # it is no part of the next step
            logger.info("%s", evaluation_line(self.step, metrics))
        return metrics

    async def _record(self, scored: Scored, results: dict[str, float]) -> dict[str, float]:
        """Write the step's records, and count it as done."""
        run, step = self._run, scored.batch.step
        metrics, samples = await in_thread(self._source.summarise, scored, self._source.take_counts(), results)
        usage, spans = self._timeline.take_metrics(), self._timeline.take_spans()
        metrics |= usage | {"restarts": run.settings.budget.total}
        metrics["timing/step_total"] = time.monotonic() - self._started
        metrics |= throughput(metrics, devices=sum(group.size for group in run.layout.groups))
        await run.status.retry(lambda: in_thread(run.recorder.record, step, metrics, samples, spans))
        for warning in self._health.check(step, metrics):
            logger.warning("%s", warning)
        self.step, self._consistent = step, True
        run.settings.budget.reached(step)
        return metrics

    async def _checkpoint_if_due(self, evaluation: dict[str, float]) -> None:
        best = self._evaluator.scheduled(self.step) and self._best.improves(self._config, self.step, evaluation)
        every = self._config.ckpt.save_steps
        if best or (every > 0 and self.step % every == 0):
            # A live run's next step, which would find a failure in the background, may be days away.
            await (self._run.status.retry(self._finished_checkpoint) if self._publisher else self._start_checkpoint())
        elif self.step != self._run.planned_steps:  # the final model follows
            await self._run.checkpointer.roll(self._roles, self._state)

    async def _gate_checkpoint(self) -> Path:
        """The gate may save one at every step, and exported models are never removed."""
        every = self._config.ckpt.save_steps
        return await self._finished_checkpoint(exports=every > 0 and self.step > 0 and self.step % every == 0)

    async def _finished_checkpoint(self, *, failed: bool = False, exports: bool = True) -> Path:
        writing = await self._start_checkpoint(failed=failed, exports=exports)
        await self._run.checkpointer.wait()
        return await writing

    async def _start_checkpoint(self, *, failed: bool = False, exports: bool = True) -> asyncio.Task[Path]:
        self._check_restored()
        if not self._consistent:
            raise CheckpointError(f"Step {self.step + 1} failed halfway, so there is no consistent state to save.")
        state, checkpointer = await self._state(failed=failed), self._run.checkpointer
        await checkpointer.wait()
        if exports and self._config.ckpt.save_hf:
            await self._export(checkpointer.export_path(self.step))
        return await checkpointer.start(self._roles, state)

    async def _state(self, *, failed: bool = False) -> RunState:
        """A run that has `failed` computes nothing more, since that could cost it its checkpoint."""
        exported = self._config.ckpt.save_hf or self.step == self._run.planned_steps  # so the two must agree
        scale = {} if failed else await self._evaluator.model_settings(quickly=not exported)
        best = self._best
        data, counters = self._source.state()
        if self._reward_range:
            data = data | {"reward_range": self._reward_range}
        if scale:
            data = data | {"reward_scale": scale}
        return RunState(self.step, self.kl_coef, best.score, best.step, data, counters, best.metric)
