"""The gate's rule, and what a checkpoint keeps of its decisions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from async_rlhf.tracking.intervals import estimate_change

REMEMBERED_RETURNS = 100


class Verdict(NamedTuple):
    change: float  # of the mean reward, against the best served version
    most: float  # the upper end of its 95% interval

    @property
    def passed(self) -> bool:
        return self.most >= 0


def judge(candidate: Mapping[int, float], best: Mapping[int, float]) -> Verdict:
    """Each has a score by prompt. Where the candidate's rewards all failed, it gets the lowest score of either.

    Or a version could pass by breaking the reward on the prompts that it is bad at.
    """
    if not (best and candidate):
        return Verdict(0.0, 0.0 if candidate else -1.0)
    lowest = min(*best.values(), *candidate.values())
    change = estimate_change([candidate.get(row, lowest) - score for row, score in best.items()], unit=False)
    return Verdict(change.mean, change.interval[1] if change.interval else change.mean)


@dataclass
class GateState:
    """Versions are numbered by step, and the steps count on when training returns to an earlier version."""

    passed: int | None = None  # the last version that did; None without a gate
    best: int | None = None
    failures: int = 0  # in a row
    returns: list[list[int]] = field(default_factory=list)  # to which version, and after which step

    def age(self, version: int, step: int) -> int:
        """How many steps of training lie between a version and the weights after `step`."""
        undone = sum(max(min(end, step) - max(start, version), 0) for start, end in self.returns)
        return max(step - version - undone, 0)

    def note_return(self, step: int) -> None:
        assert self.passed is not None
        others = [each for each in self.returns if each[0] != self.passed]
        self.returns, self.failures = [*others, [self.passed, step]][-REMEMBERED_RETURNS:], 0
