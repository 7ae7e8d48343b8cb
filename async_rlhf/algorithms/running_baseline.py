"""A baseline for rewards that come one to a prompt: the mean and the spread of the recent ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from async_rlhf.algorithms.reward_scale import FAR, NARROW, range_of

BATCHES = 4  # it remembers about this many batches
FEWEST_REWARDS = 128  # and at least this many rewards
THUMBS = (-1, 0, 1)


@dataclass(frozen=True, slots=True)
class RunningBaseline:
    """The weighted mean and variance of recent rewards.

    It starts as if it had seen a 0 and a 1, so that a first batch of only thumbs-down still pushes down. It drops those
    two if the rewards prove to be on another scale, whose differences they would drown.
    """

    weight: float = 2.0
    mean: float = 0.5
    variance: float = 0.25
    only_thumb: float | None = None  # set while all rewards have been this one thumb, and so have shown no scale

    def after(self, rewards: Sequence[float], batch_size: int) -> Self:
        start = self._suited_to(rewards)
        weight, mean, variance = start.weight, start.mean, start.variance
        # A batch's rewards weigh the same, so that their order does not matter.
        weight *= math.exp(-len(rewards) / max(BATCHES * batch_size, FEWEST_REWARDS))
        for reward in rewards:
            if weight and not variance and not range_of(np.array([reward, mean])):
                reward = mean  # rounding is no spread
            share, distance = 1 / (weight + 1), reward - mean
            moved = mean + share * distance
            # Rounding would stop the mean just short of a reward that repeats, and leave it an advantage for ever.
            weight, mean = weight + 1, reward if moved == mean else moved
            variance = (1 - share) * (variance + share * distance**2)
        return type(self)(weight, mean, variance, start.only_thumb)

    def relative(self, reward: float) -> float:
        """The reward less the mean, in standard deviations. So thumbs, stars and scores all suit one KL coefficient."""
        if not range_of(np.array([reward, self.mean])):
            return 0.0
        distance = reward - self.mean
        # No reward that it has seen lies further out than this. One with a length penalty may.
        return distance / max(math.sqrt(self.variance), abs(distance) / math.sqrt(self.weight))

    def _suited_to(self, rewards: Sequence[float]) -> Self:
        """This baseline, without the made-up 0 and 1 if these rewards are the first to show another scale."""
        cls, thumb = type(self), self.only_thumb
        if not len(rewards) or (thumb is None and self != cls()):
            return self
        seen = np.array([*rewards, *([] if thumb is None else [thumb])], dtype=np.float64)
        width = range_of(seen)
        if not width and seen[0] in THUMBS:
            return cls(self.weight, self.mean, self.variance, float(seen[0]))
        gap = max(seen.min() - 1, -seen.max())  # from 0 to 1
        if width >= NARROW and np.abs(seen).max() <= FAR and gap <= FAR * width:
            return cls(self.weight, self.mean, self.variance)
        return cls(0.0, 0.0, 0.0) if thumb is None else cls(max(self.weight - cls().weight, 1.0), thumb, 0.0)
