"""The evaluations of a live run, by which its gate compares versions."""

from collections.abc import Sequence

from async_rlhf.run.evaluation.rewards import Answered, RewardEvaluator
from async_rlhf.tracking.unsolved import Rewards


class GateEvaluator(RewardEvaluator):
    """An evaluator that also gives each prompt's rewards under the trained weights, which are the ones to be served."""

    _latest: tuple[int, dict[int, Rewards]] | None = None  # with its step

    async def score(self, step: int) -> dict[int, Rewards]:
        """Samples now, and gives each prompt's rewards. Nothing is recorded."""
        return _by_prompt((await self._run(self._policy, step, record=False))[1])

    def scores_of(self, step: int) -> dict[int, Rewards] | None:
        """What `score` would give, if the latest evaluation is that step's."""
        return self._latest[1] if self._latest and self._latest[0] == step else None

    async def _on_evaluated(self, step: int, answered: Sequence[Answered], averaged: bool) -> None:
        self._latest = step, await self.score(step) if averaged else _by_prompt(answered)


def _by_prompt(answered: Sequence[Answered]) -> dict[int, Rewards]:
    """Each prompt's rewards, without the environments in which nothing got a reward."""
    rewarded = {prompt.environment for prompt in answered if any(reward is not None for reward in prompt.rewards)}
    return {row: prompt.rewards for row, prompt in enumerate(answered) if prompt.environment in rewarded}
