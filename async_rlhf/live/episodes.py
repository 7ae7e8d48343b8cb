"""A rating from the journal as a sample to train on. Each reply that it covers is a sequence of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from async_rlhf.batch import RatedAs, Response
from async_rlhf.live.journal import RatedEpisode, ServedReply
from async_rlhf.options.learning import RolloutOptions
from async_rlhf.sources.summary import text_fields
from async_rlhf.types import Floats, Sample, TokenSequence, Trajectory
from async_rlhf.worker.messages import TrajectoryStats


def as_response(
    episode: RatedEpisode, version: int, options: RolloutOptions, tokenizer: Any
) -> tuple[Response, Trajectory]:
    """Staleness is counted from `version`. Blocking."""
    replies = episode.replies[::-1]
    *earlier, last = (
        TokenSequence(r.prompt_ids, r.response_ids, np.ones(len(r.response_ids), bool), r.images) for r in replies
    )
    trajectory = Trajectory(
        *last[:3],
        np.concatenate([reply.log_probs for reply in replies]),
        np.concatenate([reply.versions for reply in replies]),
        tuple(earlier),
        _per_action(replies, [reply.temperature for reply in replies], options.temperature),
        _per_action(replies, [reply.top_p for reply in replies], options.top_p),
        images=last.images,
    )
    text = text_fields(tokenizer, trajectory, special=False)
    sample = Sample(text["prompt"], text["response"], truncated=replies[-1].truncated)
    rated = RatedAs(episode.place, replies[-1].choice, [reply.id for reply in replies])
    return Response(sample, TrajectoryStats.of(trajectory)._replace(version=version), rated=rated), trajectory


def _per_action(replies: Sequence[ServedReply], values: Sequence[float], usual: float) -> Floats | None:
    if set(values) == {usual}:
        return None
    return np.repeat(np.array(values, np.float32), [len(reply.response_ids) for reply in replies])
