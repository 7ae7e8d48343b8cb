"""Reward sources behind one interface. A sample gets a reward or a failure, and a failure is never a score."""

from async_rlhf.environments.rewards.combining import check_weights, combine
from async_rlhf.environments.rewards.function import GroupRewardFunction, RewardFunction
from async_rlhf.environments.rewards.opening import open_sources
from async_rlhf.environments.rewards.outcomes import as_outcome
from async_rlhf.environments.rewards.source import RewardSource

__all__ = [
    "GroupRewardFunction",
    "RewardFunction",
    "RewardSource",
    "as_outcome",
    "check_weights",
    "combine",
    "open_sources",
]
