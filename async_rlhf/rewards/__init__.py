"""Reward sources behind one interface. A sample gets a verdict or a failure, and a failure is never a score."""

from async_rlhf.rewards.combining import FailureWatch, check_weights, combine
from async_rlhf.rewards.function import RewardFunction
from async_rlhf.rewards.opening import open_sources
from async_rlhf.rewards.outcomes import as_outcome
from async_rlhf.rewards.source import RewardSource

__all__ = ["FailureWatch", "RewardFunction", "RewardSource", "as_outcome", "check_weights", "combine", "open_sources"]
