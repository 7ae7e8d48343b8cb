"""Graders, which give rewards. A sample gets a reward or a failure, and a failure is never a score."""

from async_rlhf.environments.rewards.combining import check_weights, combine
from async_rlhf.environments.rewards.function import GroupRewardFunction, RewardFunction
from async_rlhf.environments.rewards.grader import Grader
from async_rlhf.environments.rewards.opening import open_graders
from async_rlhf.environments.rewards.outcomes import as_outcome

__all__ = [
    "Grader",
    "GroupRewardFunction",
    "RewardFunction",
    "as_outcome",
    "check_weights",
    "combine",
    "open_graders",
]
