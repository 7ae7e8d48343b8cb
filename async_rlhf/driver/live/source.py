"""The batch source of a live run: the oldest ratings in the journal, and any prompts of the run's own.

Invariants:
- Ratings are trained or dropped in the order of their places, and the place moves only when a batch has been trained.
  A checkpoint holds it, so its weights have learnt from each rating up to there once, and from none beyond.
- A batch is read only when the loop waits for it. So a changed rating counts for as long as can be.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from async_rlhf.algorithms.running_baseline import RunningBaseline
from async_rlhf.checkpoints.manifest import RunState
from async_rlhf.config.checks import GROUP_ESTIMATORS
from async_rlhf.driver.batch import Batch, PromptGroup, SampleRef, Scored, responses_of
from async_rlhf.driver.live.episodes import as_response
from async_rlhf.driver.live.gate import GateState
from async_rlhf.driver.role_set import RoleSet
from async_rlhf.driver.rollouts import RolloutSource
from async_rlhf.driver.run import RunResources
from async_rlhf.driver.summary import sample_metrics, sample_records
from async_rlhf.serving.journal import RatedEpisode, Rating, ServedReply
from async_rlhf.tasks import Changes, cancel, gather, in_thread, spawn
from async_rlhf.types import SERVED_GROUP, Prompt, Reward
from async_rlhf.worker.messages import TrajectoryRef

logger = logging.getLogger(__name__)

SERVED = "served"  # the environment of rated replies, in a run that has others

_WHY_DROPPED = {
    "stale": "its reply's version is more than --train.max_staleness steps old",
    "greedy": "its reply was sampled at temperature 0, and so has no probabilities to learn from",
    "expired": "its reply has left the journal, by --live.max_age_days or --live.max_gib or by being forgotten",
    "images": "its prompt has an image, and images have been turned off or --data.processor_kwargs has changed",
}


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
        self._run, self._config, self._service = run, run.config, run.live
        saved = resumed.data.get("live", {}) if resumed else {}
        self.gate = GateState(**saved.get("gate", {}))
        baselines = {name: RunningBaseline(**each) for name, each in saved.get("baselines", {}).items()}
        self._trained = JournalReading(saved.get("place", 0), baselines)
        self._readings: dict[int, JournalReading] = {}  # by step
        self._opened = self._requested = resumed.step if resumed else 0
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
            served, reading.rollouts = await gather(self._served_group(reading, batch.step), self._sampled(batch.step))
        except Exception as error:
            self._failure = error
        else:
            for group in (served, *(reading.rollouts.members.values() if reading.rollouts else ())):
                batch.add(group)
            batch.complete = True
        self._changes.notify()

    async def _sampled(self, step: int) -> Batch | None:
        if not self._rollouts:
            return None
        batch = self._rollouts.open()
        self._rollouts.request(step)
        await self._rollouts.until(lambda: batch.closed)
        if not batch.members:
            self._rollouts.check_end(trained=True)
        return batch

    async def _served_group(self, reading: JournalReading, step: int) -> PromptGroup:
        def convert(episode: RatedEpisode) -> Any:
            replies = [reply for reply in episode.replies if not self._fault(reply, step)]
            age = max(self.gate.age(reply.version, step - 1) for reply in replies)
            tokenizer = self._run.inputs.prompter.tokenizer
            return as_response(episode._replace(replies=replies), step - 1 - age, self._config.rollout, tokenizer)

        episodes = await self._episodes(reading, step)
        reading.rewards = [episode.reward for episode in episodes]
        responses, trajectories = await in_thread(lambda: zip(*[convert(each) for each in episodes], strict=True))
        tokens = TrajectoryRef(await self._run.backend.store({0: list(trajectories)}), 0)
        prompt = Prompt(0, "", trajectories[0].prompt_ids[:0], environment=SERVED if self._rollouts else "")
        return PromptGroup(
            SERVED_GROUP, prompt, list(responses), tokens, scorable=True, accepted=True, uses_reward_model=False
        )

    async def _episodes(self, reading: JournalReading, step: int) -> list[RatedEpisode]:
        """Wait for a batch of ratings that can be trained on, or for the timeout of the oldest."""
        feedback, size = self._service.feedback, self._config.rollout.batch_size
        timeout, turns = self._config.data.flush_timeout, self._config.agent.max_turns
        waiting: list[Rating] = []
        while True:
            heard = feedback.ratings
            found = await feedback.run(lambda journal: journal.ratings_after(reading.place, size - len(waiting)))
            for rating in found:
                self._drop(reading, "expired", rating.place - reading.place - 1)
                reading.place = rating.place
                if fault := self._fault(rating, step):
                    self._drop(reading, fault, 1)
                else:
                    waiting.append(rating)
            if found and len(waiting) < size:
                continue
            left = waiting[0].rated + timeout - time.time() if waiting and timeout else None
            if len(waiting) < size and (left is None or left > 0):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(feedback.changes.until(lambda: feedback.ratings != heard), left)  # noqa: B023
                continue
            episodes = await feedback.run(lambda journal: journal.episodes([each.place for each in waiting], turns))
            has_images = any(reply.images for episode in episodes for reply in episode.replies)
            usable = await in_thread(self._with_usable_images, episodes) if has_images else episodes
            if len(usable) == len(waiting):
                return usable
            self._drop(reading, "expired", len(waiting) - len(episodes))
            self._drop(reading, "images", len(episodes) - len(usable))
            present = {episode.place for episode in usable}
            waiting[:] = [rating for rating in waiting if rating.place in present]

    def _with_usable_images(self, episodes: list[RatedEpisode]) -> list[RatedEpisode]:
        """Without the replies that were served under other options for images. Blocking."""
        images = self._run.inputs.prompter.images

        def fits(reply: ServedReply) -> bool:
            return images.fit(reply.prompt_ids, reply.images) if images else not reply.images

        return [each._replace(replies=list(filter(fits, each.replies))) for each in episodes if fits(each.replies[0])]

    def _fault(self, reply: Rating | ServedReply, step: int) -> str | None:
        if not reply.temperature:
            return "greedy"
        return "stale" if self.gate.age(reply.version, step - 1) > self._config.staleness else None

    def _drop(self, reading: JournalReading, reason: str, count: int) -> None:
        """It warns, ever more rarely, since no step will show the count if all ratings are dropped."""
        if count:
            before = self._service.dropped[reason]
            reading.dropped[reason] += count
            self._service.dropped[reason] = total = before + count
            if not before or len(str(total)) > len(str(before)):
                logger.warning("A rating is not trained on (%d so far), because %s.", total, _WHY_DROPPED[reason])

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
