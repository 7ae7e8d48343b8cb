"""A rating from the journal as a sample to train on. Each reply that it covers is a sequence of its own."""

from typing import Any

from async_rlhf.batch import RatedAs, Response
from async_rlhf.engines.engine import sampling_arrays
from async_rlhf.live.journal import RatedEpisode, ServedReply
from async_rlhf.options.learning import RolloutOptions
from async_rlhf.sources.summary import text_fields
from async_rlhf.types import Sample, TokenSequence, Trajectory
from async_rlhf.worker.messages import TrajectoryStats


def as_response(
    episode: RatedEpisode, version: int, options: RolloutOptions, tokenizer: Any
) -> tuple[Response, Trajectory]:
    """Staleness is counted from `version`. Blocking."""
    replies = episode.replies[::-1]
    trajectory = Trajectory([_sequence(reply, options) for reply in replies])
    text = text_fields(tokenizer, trajectory.last, special=False)
    sample = Sample(text["prompt"], text["response"], truncated=replies[-1].truncated)
    rated = RatedAs(episode.place, replies[-1].choice, [reply.id for reply in replies])
    return Response(sample, TrajectoryStats.of(trajectory)._replace(version=version), rated=rated), trajectory


def _sequence(reply: ServedReply, options: RolloutOptions) -> TokenSequence:
    arrays = {**reply.arrays, **sampling_arrays([(len(reply.response_ids), reply)], options)}
    return TokenSequence.of_reply(reply.prompt_ids, reply.response_ids, arrays, reply.images)
