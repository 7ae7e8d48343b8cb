"""Evaluation for SFT, reward models and DPO: the training loss and its metrics, on rows that make no update."""

import math
from collections import Counter

from async_rlhf.batch import select
from async_rlhf.roles.role_set import RoleSet
from async_rlhf.run.evaluation import Evaluator
from async_rlhf.run.resources import RunResources
from async_rlhf.sources.dataset import ReferenceSums, groups_of, with_margins
from async_rlhf.tasks import gather, in_thread
from async_rlhf.worker.messages import StepSamples

LEAST_ROWS = 256  # at a time, since a step's rows alone may be too few to fill the devices


class LossEvaluator(Evaluator):
    def __init__(self, run: RunResources, roles: RoleSet) -> None:
        self._examples = examples = run.inputs
        super().__init__(run.config, roles, run.recorder, has_data=bool(examples.eval_rows))
        self._epoch_steps = math.ceil(len(examples.training) / run.config.kind.rows_per_step)
        summed = any(role.spec.summed for role in roles.scoring)
        self._sums = ReferenceSums(examples.evaluation, "") if summed else None
        self._latest: tuple[int, dict[str, float]] | None = None  # with the version of the weights

    def scheduled(self, step: int) -> bool:
        return super().scheduled(step) if self._config.eval.interval > 0 else step % self._epoch_steps == 0

    async def model_settings(self, *, quickly: bool = False) -> dict[str, float]:
        """A reward model's mean and standard deviation, for --reward.normalize_enable."""
        if self._roles.actor.spec.output != "reward":
            return {}
        metrics = await self._evaluate(self._roles.actor.version, LEAST_ROWS if quickly else None)
        return {"mean": metrics["eval_reward_mean"], "std": max(metrics["eval_reward_std"], 1e-8)}

    async def _evaluate(self, step: int, most_rows: int | None = None) -> dict[str, float]:
        if self._latest and self._latest[0] == step:
            return self._latest[1]
        totals, weight = Counter[str](), 0
        rows, size = range(self._examples.eval_rows)[:most_rows], max(self._config.kind.rows_per_step, LEAST_ROWS)
        for start in rows[::size]:
            own, metrics = await self._measure(rows[start : start + size], step)
            totals.update({name: own * value for name, value in metrics.items()})
            weight += own
        means = {name: total / weight for name, total in totals.items()}
        if (squares := means.pop("reward_mean_square", None)) is not None:
            mean, count = (means["chosen_reward"] + means["rejected_reward"]) / 2, 2 * len(rows)
            means |= {"reward_mean": mean, "reward_std": math.sqrt(max(squares - mean**2, 0) * count / (count - 1))}
        if seen := self._examples.eval_rows_in_training:
            means["rows_in_training"] = seen
        metrics = {f"eval_{name}": value for name, value in means.items()}
        if len(rows) == self._examples.eval_rows:
            self._latest = step, metrics
        return metrics

    async def _measure(self, rows: range, step: int) -> tuple[int, dict[str, float]]:
        """The metrics of these rows, after how many pairs or tokens they are means over."""
        roles = self._roles
        groups = await in_thread(lambda: groups_of([self._examples.evaluation[row] for row in rows], self._sums))
        scores = await gather(*(role.score(groups, step) for role in roles.scoring))
        samples, margins = with_margins(groups)
        batch = StepSamples(
            select(samples),
            [margin.reward for margin in margins],
            [sample.response.sample.truncated for sample in samples],
            {role.name: parts for role, parts in zip(roles.scoring, scores, strict=True)},
            0.0,
        )
        _, experiences = await roles.actor.prepare(batch)
        weight = len(groups) if self._config.paired else sum(sample.response.stats.actions for sample in samples)
        return weight, await roles.actor.evaluate(experiences, step)
