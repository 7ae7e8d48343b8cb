"""Penalties on a sample's reward for being long, or for being cut off."""

import numpy as np

from async_rlhf.options.tree import Options
from async_rlhf.types import TokenSequence, Trajectory


def penalise(config: Options, reward: float, trajectory: Trajectory, truncated: bool) -> float:
    options = config.reward
    if buffer := options.overlong_buffer_len:
        # DAPO's soft limit: the penalty grows linearly over the last `buffer` tokens before the hard one.
        limit = config.rollout.max_new_tokens or config.data.max_len
        # Each reply is in one sequence's span, so a history that is repeated in a prompt does not count again.
        excess = sum(map(_span_of_actions, trajectory.sequences)) - (limit - buffer)
        reward -= options.overlong_penalty_factor * max(0.0, min(1.0, excess / buffer))
    coef = options.stop_properly_penalty_coef
    if truncated and coef is not None:
        return coef if coef < 0 else coef * reward
    return reward


def _span_of_actions(sequence: TokenSequence) -> int:
    """The tokens from the first action to the last. Tool output between them counts, and later feedback does not."""
    positions = np.flatnonzero(sequence.action_mask)
    return int(positions[-1] - positions[0]) + 1 if len(positions) else 0
