"""The on-policy batch source: the policy answers the environments' prompts, and some groups are filtered out."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from async_rlhf.batch import Batch, PromptGroup, SampleRef, Scored, responses_of
from async_rlhf.checkpoints.manifest import RunState
from async_rlhf.environments.failures import FailureCounter
from async_rlhf.errors import RewardError
from async_rlhf.policy import Policy
from async_rlhf.roles.role_set import RoleSet
from async_rlhf.run.resources import RunResources
from async_rlhf.sources.admission import Pipeline
from async_rlhf.sources.filtering import DynamicFilter
from async_rlhf.sources.summary import sample_metrics, sample_records
from async_rlhf.types import Failure, Prompt, Reward


class RolloutSource:
    """A `BatchSource`. Its pipeline decides when a prompt starts, and calls `generate` and `compute_rewards`."""

    def __init__(self, run: RunResources, roles: RoleSet, resumed: RunState | None) -> None:
        assert roles.generator
        self._config = config = run.config
        self._inputs = run.inputs
        self._feed = feed = run.inputs.feed
        self._generator = roles.generator
        self._prompts = min(config.rollout.batch_size, feed.size or config.rollout.batch_size)  # in a step
        weights = {name: environment.spec.weight for name, environment in run.inputs.environments.items()}
        shares = {name: self._prompts * weight / sum(weights.values()) for name, weight in weights.items()}
        self._policy = Policy(run.backend, roles.generator, roles.actor)
        self._environments = run.inputs.environments
        self._failures = FailureCounter(self._environments, shares, evaluating=False)
        self._failures.counts.update(resumed.counters if resumed else {})
        self._reported = self._left_out() if resumed else Counter()
        self._failed_in_a_row = 0
        self._unrewarded: list[Prompt] = []  # dropped since the last step, because all of their rewards failed
        self._rewards_are_down = False
        self._filter = DynamicFilter(config, shares)
        self._synced = resumed.step if resumed else 0  # the engines have held these weights, and never get older ones
        self._pipeline = Pipeline(config, feed, self, self._synced)

    # What the loop calls

    def open(self) -> Batch:
        batch = self._pipeline.open()
        if not self._config.kind.lookahead:
            self._generator.weights.expect_sync(lambda: batch.members and batch.generated)
        return batch

    def request(self, step: int) -> None:
        self._pipeline.allow(self._synced)

    async def until(self, condition: Callable[[], object]) -> None:
        try:
            await self._pipeline.until(condition)
        except RewardError:
            self._rewards_are_down = True
            raise

    async def cut_short(self, batch: Batch, patience: float) -> None:
        await self._pipeline.cut_short(batch, patience)

    def rewarded(self, batch: Batch) -> tuple[list[SampleRef], list[Reward]]:
        samples, rewards = [], []
        for sample in responses_of(batch.members.values()):
            outcome = self._environments[sample.group.prompt.environment].reward_of(sample.response.outcomes)
            if isinstance(outcome, Reward):
                samples.append(sample)
                rewards.append(outcome)
            elif isinstance(sample.response.outcomes.get("model"), Failure):  # the others have been counted
                self._failures.note(sample.group, [outcome])
        if not samples:
            raise self._all_failed()
        for group in set(batch.members.values()) - {sample.group for sample in samples}:
            self._failures.count(group, "dropped/failed")
        return samples, rewards

    async def weights_changed(self) -> None:
        # A sync that drains the engines waits for batches that are further ahead than the next, which may be ready.
        if self._config.kind.lookahead > 1 and not self._config.train.partial_rollout_enable:
            self._pipeline.spawn(self._sync())
        else:
            await self._sync()

    async def _sync(self) -> None:
        self._synced = max(await self._generator.sync(), self._synced)
        if self._config.kind.lookahead:
            self._pipeline.allow(self._synced)  # generation need not wait for the critic, or for the records

    def retire(self, batch: Batch) -> None:
        self._pipeline.retire(batch)
        self._unrewarded.clear()

    def _left_out(self) -> Counter[str]:
        return Counter({"dropped/bad_row": self._feed.bad_rows, "dropped/too_long": self._feed.too_long})

    def take_counts(self) -> dict[str, int]:
        failures = self._failures
        left_out = self._left_out()
        counts, failures.counts, self._reported = failures.counts + (left_out - self._reported), Counter(), left_out
        return counts

    def summarise(
        self, scored: Scored, counts: Mapping[str, int], results: Mapping[str, float]
    ) -> tuple[dict[str, float], list[dict[str, Any]]]:
        metrics = sample_metrics(self._config, self._inputs, scored, counts, results)
        return metrics, sample_records(self._config, self._inputs, scored)

    def check_end(self, trained: bool) -> None:
        if self._failed_in_a_row >= (self._prompts if trained else 1):
            raise self._all_failed()
        self._filter.check_end(trained)

    def state(self) -> tuple[dict[str, Any], dict[str, int]]:
        """If the rewards have ended the run, the prompts that they dropped on the way get another try."""
        again = self._unrewarded if self._rewards_are_down else []
        counts = {
            name: count for name, count in self._failures.counts.items() if not (again and "dropped/failed" in name)
        }
        return self._feed.state([*again, *self._pipeline.pending]), counts

    def rewind(self, state: RunState) -> None:
        self._feed.restore(state.data, self._pipeline.pending)

    async def close(self) -> None:
        await self._pipeline.close()

    # What the pipeline calls

    async def generate(self, group: PromptGroup, step: int) -> None:
        environment = self._environments[group.prompt.environment]
        if failures := await environment.rollout(group, self._policy, step, evaluating=False):
            self._failures.note(group, failures)

    async def compute_rewards(self, group: PromptGroup) -> bool:
        """Whether to train on the group."""
        environment = self._environments[group.prompt.environment]
        await environment.grade(group)
        # The reward model scores with the other models, maybe later, so it has no say here.
        unheard = {"model": Reward(0.0, 0.0)} if group.uses_reward_model else {}
        outcomes = [environment.reward_of(response.outcomes | unheard) for response in group.responses]
        self._failures.note(group, outcomes)
        scores = [outcome.score for outcome in outcomes if isinstance(outcome, Reward)]
        if not scores:
            self._failures.count(group, "dropped/failed")
            self._failed_in_a_row += 1
            self._unrewarded.append(group.prompt)
            return False
        self._failed_in_a_row = 0
        return not self._config.algo.dynamic_filtering_enable or self._passes(group, sum(scores) / len(scores))

    def _passes(self, group: PromptGroup, score: float) -> bool:
        if self._filter.passes(group.prompt.environment, score):
            return True
        self._failures.count(group, "dropped/filtered")
        self._filter.check_patience()
        return False

    def _all_failed(self) -> RewardError:
        self._rewards_are_down = True
        return RewardError(f"Every reward of a step failed. The first failure:\n{self._failures.first_failure}")
