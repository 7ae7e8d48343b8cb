"""On-policy distillation: the policy writes the replies, and a teacher grades every token of them.

A token's advantage is its log-probability under the teacher less that under the policy. Its mean over the policy's
own tokens is minus KL(policy || teacher), so training lowers that KL. If the run has a reward too, the two add up.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from async_rlhf.algorithms.algorithm import RoleSpec, ScoredSamples
from async_rlhf.algorithms.policy_gradient import PolicyGradient
from async_rlhf.options.tree import OPTIONS
from async_rlhf.types import Experience, Floats


class Distillation(PolicyGradient):
    """A policy gradient whose advantages also hold a teacher's grade of each token."""

    @property
    def roles(self) -> dict[str, RoleSpec]:
        roles = super().roles
        roles["actor"] = replace(roles["actor"], scores=True, evaluates=True)
        return roles | {"teacher": RoleSpec("log_probs", evaluates=True)}

    def prepare(self, samples: ScoredSamples) -> tuple[list[Experience], dict[str, float]]:
        experiences, metrics = super().prepare(samples)
        distilled = [
            replace(experience, advantages=experience.advantages + self.config.teacher.coef * gap)
            for experience, gap in zip(experiences, _gaps(samples.scores), strict=True)
        ]
        return distilled, metrics | {name: fmean(values) for name, values in self.evaluate(samples.scores).items()}

    def evaluate(self, scores: Mapping[str, Sequence[Floats]]) -> dict[str, list[float]]:
        kls = [-float(gap.mean()) for gap in _gaps(scores) if len(gap)]
        return {"teacher_kl": kls} if kls else {}

    def without_reward(self) -> dict[str, Any]:
        # The teacher holds the policy in place of a reference. The KL is true only at the training's temperature.
        defaults = {"algo.kl.init_coef": 0, "eval.temperature": self.config.rollout.temperature}
        changes = {name: value for name, value in defaults.items() if not OPTIONS[name].is_given(self.config)}
        return changes | {"algo.advantage.estimator": "none"}


def _gaps(scores: Mapping[str, Sequence[Floats]]) -> list[Floats]:
    return [teacher - policy for teacher, policy in zip(scores["teacher"], scores["actor"], strict=True)]
