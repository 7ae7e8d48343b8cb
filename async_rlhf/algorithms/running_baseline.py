"""A baseline for rewards that come one to a prompt: the mean and the spread of the recent ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

BATCHES = 4  # it remembers about this many batches
FEWEST_REWARDS = 128  # and at least this many rewards


@dataclass(frozen=True, slots=True)
class RunningBaseline:
    """It starts as if it had seen a 0 and a 1, so that a first batch of only thumbs-down still pushes down."""

    weight: float = 2.0
    mean: float = 0.5
    variance: float = 0.25

    def after(self, rewards: Sequence[float], batch_size: int) -> Self:
        weight, mean, variance = self.weight, self.mean, self.variance
        # A batch's rewards weigh the same, so that their order does not matter.
        weight *= math.exp(-len(rewards) / max(BATCHES * batch_size, FEWEST_REWARDS))
        for reward in rewards:
            share, distance = 1 / (weight + 1), reward - mean
            weight, mean = weight + 1, mean + share * distance
            variance = (1 - share) * (variance + share * distance**2)
        return type(self)(weight, mean, variance)

    def relative(self, reward: float) -> float:
        """In standard deviations, so that thumbs, stars and percentages all suit one KL coefficient."""
        return (reward - self.mean) / (math.sqrt(self.variance) + 1e-6)
