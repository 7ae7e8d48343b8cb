"""The batch source of a live run: the oldest ratings in the journal, and any prompts of the run's own.

Invariants:
- Ratings are trained or dropped in the order of their places, and the place moves only when a batch has been trained.
  A checkpoint holds it, so its weights have learnt from each rating up to there once, and from none beyond.
- A batch is read only when the loop waits for it. So a changed rating counts for as long as can be.
- Prompts wait for ratings, and ratings wait for no stream of prompts.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from async_rlhf.algorithms.running_baseline import RunningBaseline
from async_rlhf.batch import Batch, PromptGroup, SampleRef, Scored, responses_of
from async_rlhf.checkpoints.manifest import RunState
from async_rlhf.live.episodes import as_response
from async_rlhf.live.gate import GateState
from async_rlhf.live.journal import RatedEpisode
from async_rlhf.live.reader import RatingReader
from async_rlhf.options.learning import GROUP_ESTIMATORS
from async_rlhf.roles.role_set import RoleSet
from async_rlhf.run.resources import RunResources
from async_rlhf.sources.rollouts import RolloutSource
from async_rlhf.sources.summary import sample_metrics, sample_records
from async_rlhf.tasks import Changes, cancel, gather, in_thread, spawn
from async_rlhf.types import SERVED_GROUP, Prompt, Reward
from async_rlhf.worker.messages import TrajectoryRef

SERVED = "served"  # the environment of rated replies, in a run that has others
STREAM_SECONDS = 1.0  # that ratings wait for a stream of prompts, once they are a batch


@dataclass
class JournalReading:
    """What has been read for one step. It counts once the step has been trained."""

    place: int
    baselines: dict[str, RunningBaseline]  # by environment
    dropped: Counter[str] = field(default_factory=Counter)
    rewards: list[float] = field(default_factory=list)
    rollouts: Batch | None = None


class LiveSource:
    """A `BatchSource`."""

    def __init__(self, run: RunResources, roles: RoleSet, resumed: RunState | None) -> None:
        assert run.live
        self._run, self._config = run, run.config
        saved = resumed.data.get("live", {}) if resumed else {}
        self.gate = GateState(**saved.get("gate", {}))
        baselines = {name: RunningBaseline(**each) for name, each in saved.get("baselines", {}).items()}
        self._trained = JournalReading(saved.get("place", 0), baselines)
        self._readings: dict[int, JournalReading] = {}  # by step
        self._opened = self._requested = resumed.step if resumed else 0
        self._reader = RatingReader(run, self.gate, self._opened)
        self._changes = Changes()
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: Exception | None = None
        self._rollouts: RolloutSource | None = None
        if prompts := run.config.live.prompts_per_step:
            rollout = run.config.rollout.model_copy(update={"batch_size": prompts})
            own = replace(run, config=run.config.model_copy(update={"rollout": rollout}))
            self._rollouts = RolloutSource(own, roles, resumed)

    def open(self) -> Batch:
        self._opened += 1
        batch = Batch(self._opened)
        batch.complete = batch.step > (self._config.train.max_steps or batch.step)
        if not batch.complete:
            spawn(self._tasks, self._fill(batch))
        return batch

    def request(self, step: int) -> None:
        self._requested = step
        self._changes.notify()

    async def until(self, condition: Callable[[], object]) -> None:
        await self._changes.until(lambda: self._failure or condition())
        if self._failure:
            raise self._failure

    def rewarded(self, batch: Batch) -> tuple[list[SampleRef], list[Reward]]:
        reading = self._readings[batch.step]
        samples = list(responses_of([batch.members[SERVED_GROUP]]))
        rewards = [Reward(reward, reward) for reward in reading.rewards]
        if self._rollouts and reading.rollouts and reading.rollouts.members:
            more_samples, more_rewards = self._rollouts.rewarded(reading.rollouts)
            samples, rewards = samples + more_samples, rewards + more_rewards
        self._set_baselines(reading, samples, rewards)
        return samples, rewards

    async def weights_changed(self) -> None:
        if self._rollouts:
            await self._rollouts.weights_changed()

    def retire(self, batch: Batch) -> None:
        self._trained = self._readings.pop(batch.step)
        if self._rollouts and self._trained.rollouts:
            self._rollouts.retire(self._trained.rollouts)

    def take_counts(self) -> dict[str, int]:
        dropped, self._trained.dropped = self._trained.dropped, Counter()
        counts = {f"dropped/{reason}": count for reason, count in dropped.items()}
        return counts | (self._rollouts.take_counts() if self._rollouts else {})

    def summarise(
        self, scored: Scored, counts: Mapping[str, int], results: Mapping[str, float]
    ) -> tuple[dict[str, float], list[dict[str, Any]]]:
        inputs = self._run.inputs
        return sample_metrics(self._config, inputs, scored, counts, results), sample_records(
            self._config, inputs, scored
        )

    def check_end(self, trained: bool) -> None:
        """Only --train.max_steps ends it."""

    def state(self) -> tuple[dict[str, Any], dict[str, int]]:
        data, counts = self._rollouts.state() if self._rollouts else ({}, {})
        baselines = {name: asdict(baseline) for name, baseline in self._trained.baselines.items()}
        return data | {
            "live": {"place": self._trained.place, "baselines": baselines, "gate": asdict(self.gate)}
        }, counts

    def rewind(self, state: RunState) -> None:
        if self._rollouts and "kind" in state.data:
            self._rollouts.rewind(state)

    async def close(self) -> None:
        await gather(cancel(self._tasks), *([self._rollouts.close()] if self._rollouts else []))

    async def _fill(self, batch: Batch) -> None:
        await self._changes.until(lambda: self._requested >= batch.step)
        reading = self._readings[batch.step] = JournalReading(self._trained.place, dict(self._trained.baselines))
        try:
            rated = asyncio.Event()
            served, reading.rollouts = await gather(
                self._served_group(reading, batch.step, rated), self._sampled(batch.step, rated)
            )
        except Exception as error:
            self._failure = error
        else:
            for group in (served, *(reading.rollouts.members.values() if reading.rollouts else ())):
                batch.add(group)
            batch.complete = True
        self._changes.notify()

    async def _sampled(self, step: int, rated: asyncio.Event) -> Batch | None:
        if not (rollouts := self._rollouts):
            return None
        batch = rollouts.open()
        rollouts.request(step)

        async def give_up_on_stream() -> None:
            if self._run.inputs.feed.size is None:
                await rated.wait()
                await rollouts.cut_short(batch, STREAM_SECONDS)

        await gather(rollouts.until(lambda: batch.closed), give_up_on_stream())
        if not batch.members:
            rollouts.check_end(trained=True)
        return batch

    async def _served_group(self, reading: JournalReading, step: int, rated: asyncio.Event) -> PromptGroup:
        def convert(episode: RatedEpisode) -> Any:
            age = max(self.gate.age(reply.version, step - 1) for reply in episode.replies)
            return as_response(episode, step - 1 - age, self._config.rollout, self._run.inputs.prompter.tokenizer)

        episodes, reading.place, reading.dropped = await self._reader.batch_after(reading.place, step)
        rated.set()
        reading.rewards = [episode.reward for episode in episodes]
        responses, trajectories = await in_thread(lambda: zip(*[convert(each) for each in episodes], strict=True))
        tokens = TrajectoryRef(await self._run.backend.store({0: list(trajectories)}), 0)
        prompt = Prompt(0, "", trajectories[0].last.prompt_ids[:0], environment=SERVED if self._rollouts else "")
        return PromptGroup(
            SERVED_GROUP, prompt, list(responses), tokens, scorable=True, accepted=True, uses_reward_model=False
        )

    def _set_baselines(self, reading: JournalReading, samples: list[SampleRef], rewards: list[Reward]) -> None:
        """Each environment has its own. Under a group estimator only the served replies need one."""
        estimator = self._config.algo.advantage.estimator
        by_name = defaultdict(list)
        for (_, group, _), reward in zip(samples, rewards, strict=True):
            served = group.id == SERVED_GROUP
            if estimator == "running" or (served and estimator in GROUP_ESTIMATORS):
                by_name[SERVED if served else f"env/{group.prompt.environment}"].append((group, reward.reward))
        for name, own in by_name.items():
            earlier = reading.baselines.get(name, RunningBaseline())
            reading.baselines[name] = earlier.after([reward for _, reward in own], self._config.rollout.batch_size)
            for group, _ in own:
                group.baseline = reading.baselines[name]
