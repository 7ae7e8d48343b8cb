"""The gate's rule, and what a checkpoint keeps of its decisions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from async_rlhf.tracking.intervals import estimate_change
from async_rlhf.tracking.unsolved import LowestRewards, Rewards

REMEMBERED_RETURNS = 100


class Verdict(NamedTuple):
    """How a version compares with the best one so far."""

    change: float  # of the mean reward, against the best served version
    most: float  # the upper end of its 95% interval

    @property
    def passed(self) -> bool:
        return self.most >= 0


def judge(candidate: Mapping[int, Rewards], best: Mapping[int, Rewards]) -> Verdict:
    """Compare two versions' rewards, prompt by prompt. A failed reward must not help the candidate.

    So they are compared twice, and the worse result counts. With failures as unsolved, a version cannot pass by
    breaking the reward where it is weak. Without failures, it cannot pass because the reward was down for the best.
    """
    if not (best and candidate):
        return Verdict(0.0, 0.0 if candidate else -1.0)
    pairs = [(candidate.get(row, [None]), old) for row, old in best.items()]
    lowest = LowestRewards()
    for new, old in pairs:
        lowest.note("", [*new, *old])
    counted = [(lowest.counted("", new), lowest.counted("", old)) for new, old in pairs]
    known = [(_known(new), _known(old)) for new, old in pairs]
    views = ([fmean(new) - fmean(old) for new, old in view if new and old] for view in (counted, known))
    changes = [estimate_change(differences, unit=False) for differences in views if differences]
    return Verdict(
        min(change.mean for change in changes),
        min(change.interval[1] if change.interval else change.mean for change in changes),
    )


def _known(rewards: Rewards) -> list[float]:
    return [reward for reward in rewards if reward is not None]


@dataclass
class GateState:
    """The gate's decisions so far. Versions are numbered by step, and steps count on after a return to one."""

    passed: int | None = None  # the last version that passed and has a checkpoint
    best: int | None = None  # None without evaluation data
    failures: int = 0  # in a row
    returns: list[list[int]] = field(default_factory=list)  # to which version, and after which step
    first_replies: Sequence[Any] | None = None  # the fields of `FirstReplies`

    def age(self, version: int, step: int) -> int:
        """How many steps of training lie between a version and the weights after `step`."""
        undone = sum(max(min(end, step) - max(start, version), 0) for start, end in self.returns)
        return max(step - version - undone, 0)

    def note_return(self, step: int) -> None:
        assert self.passed is not None
        others = [each for each in self.returns if each[0] != self.passed]
        self.returns, self.failures = [*others, [self.passed, step]][-REMEMBERED_RETURNS:], 0
