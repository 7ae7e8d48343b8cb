"""The sample and the trajectory that an episode's sequences add up to."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from async_rlhf.engines.engine import Sampling
from async_rlhf.environments.agents.turns import Action, Played, PlayedSequence, Turns
from async_rlhf.environments.rewards.outcomes import UnusableError
from async_rlhf.text.chat_template import plain_messages
from async_rlhf.text.decoding import decode, decode_after, readable_ids
from async_rlhf.types import Floats, Outcome, Sample, TokenSequence, Trajectory


def assemble(turns: Turns, sequences: Sequence[PlayedSequence], outcome: Outcome | None, tokenizer: Any) -> Played:
    """The episode as one sample. Rewards see its last sequence. Blocking."""
    if not (sequences := [sequence for sequence in sequences if sequence.actions]):
        raise UnusableError(
            "The episode ended before anything was generated. If the first observation left no room, "
            "raise --data.max_len."
        )
    prompt, chat = turns.prompt, sequences[-1].chat
    trajectory, greedy_turns = _trajectory(turns, sequences)
    context, response = readable_ids(trajectory)
    raw_response = decode_after(tokenizer, context, response, special=True)
    if np.array_equal(trajectory.prompt_ids, prompt.token_ids):
        text = prompt.text
    else:
        whole = decode(tokenizer, context + response, special=True)
        splits = whole.endswith(raw_response)  # a character that lies across the border belongs to the response
        text = whole.removesuffix(raw_response) if splits else decode(tokenizer, context, special=True)
    sample = Sample(
        prompt=text,
        response=decode_after(tokenizer, context, response, special=False),
        raw_response=raw_response,
        label=prompt.label,
        columns=prompt.columns,
        truncated=sequences[-1].truncated,
        messages=plain_messages(chat or prompt.chat),
        prompt_ids=trajectory.prompt_ids,
        response_ids=trajectory.response_ids,
        environment=prompt.environment or None,
    )
    return Played(sample, trajectory, outcome, chat, greedy_turns)


def _trajectory(turns: Turns, sequences: Sequence[PlayedSequence]) -> tuple[Trajectory, int]:
    """Also counts the greedy replies, which have no probabilities to learn from and so are no actions."""
    own = turns.sampling

    def settings(action: Action) -> Sampling:
        return own if turns.evaluating else action.sampling or own

    def is_greedy(action: Action) -> bool:
        return not (turns.evaluating or settings(action).temperature)

    parts = []
    trained: list[Action] = []
    for sequence in sequences:
        # The response runs from the first reply to the last, since later tokens cannot affect the loss.
        start, end = sequence.actions[0].start, sequence.actions[-1].end
        mask, replies = np.zeros(end - start, dtype=bool), np.zeros(end - start, dtype=bool)
        for action in sequence.actions:
            span = slice(action.start - start, action.end - start)
            mask[span], replies[span] = not is_greedy(action), True
        trained += itertools.filterfalse(is_greedy, sequence.actions)
        images = tuple(each for each in sequence.images if each.end <= end)
        parts.append(TokenSequence(sequence.tokens[:start], sequence.tokens[start:end], mask, images))

    def per_action(name: str) -> Floats | None:
        values = [getattr(settings(action), name) for action in trained]
        if all(value == getattr(own, name) for value in values):
            return None
        return np.repeat(np.array(values, np.float32), [len(action.log_probs) for action in trained])

    trajectory = Trajectory(
        *parts[-1][:3],
        log_probs=np.concatenate([np.zeros(0, np.float32), *(action.log_probs for action in trained)]),
        versions=np.concatenate([np.zeros(0, np.int32), *(action.versions for action in trained)]),
        earlier=tuple(parts[:-1]),
        temperatures=per_action("temperature"),
        top_ps=per_action("top_p"),
        reply_mask=None if np.array_equal(replies, mask) else replies,  # of the last sequence
        images=parts[-1].images,
    )
    return trajectory, sum(len(sequence.actions) for sequence in sequences) - len(trained)
