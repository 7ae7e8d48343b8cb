"""Says how long a row may be, and what the user is told when rows are longer."""

import math
from collections.abc import Callable, Sized
from dataclasses import dataclass

from async_rlhf.config import Config
from async_rlhf.data.rows import BadRow, Dropped
from async_rlhf.errors import DataError

_REPLY_SHARE, _MOST_REPLY_ROOM = 8, 256
_PIECE = 16_384  # characters
_TOKENS_PER_CUT = 16  # more than cutting a text in two adds to its tokens


@dataclass(frozen=True)
class ModelLimits:
    """The limits on what the run's models can read. None is no limit."""

    context: int | None = None
    vocabulary: int | None = None  # rows of the smallest embedding
    memory: int | None = None  # the longest sample that the plan finds room for, if that has set the run's length


class TooLong(BadRow):
    """Raised for a prompt that does not fit, and is not to be cut."""

    def __init__(self, length: int, room: int) -> None:
        super().__init__(
            f"the prompt has {length:,} tokens, and only {room:,} leave room for a reply",
            "Shorten it or raise --data.max_len. --data.truncate cuts its beginning.",
        )
        self.length = length


def too_long(room: int) -> Dropped:
    return Dropped("too_long", f"the row has more than {room:,} tokens, so it is left out. See --data.max_len.")


def longest_prompt(config: Config, max_len: int, *, agent: bool) -> int:
    """The most tokens that leave room for a reply. An agent's turns share that room, and a single reply has its own."""
    if config.rollout.max_new_tokens and not agent:
        return max_len - config.rollout.max_new_tokens
    share = min(max_len // _REPLY_SHARE, _MOST_REPLY_ROOM, config.rollout.max_new_tokens or max_len)
    return max_len - (1 if config.data.truncate else max(share, 1))


def estimated_length(tokens: int, characters: int, read: int) -> int:
    """The number of tokens in a text, of which only `read` characters were tokenised and gave `tokens`."""
    return tokens if characters <= read else math.ceil(tokens * characters / read)


def overflowing_end(text: str, limit: int, encode: Callable[[str], Sized]) -> int | None:
    """The length of an end of the text that is sure to have more than `limit` tokens, or None if the text may fit.

    Tokenising takes hundreds of bytes per character, so this goes piece by piece and stops early. Blocking.
    """
    tokens = 0
    for end in range(len(text), 0, -_PIECE):
        start = max(end - _PIECE, 0)
        if (tokens := tokens + len(encode(text[start:end])) - _TOKENS_PER_CUT) > limit:
            return len(text) - start
    return None


@dataclass
class Misfits:
    """A count of the rows that are left out for their length, with the longest of them."""

    needs_reply: bool  # each row must also leave room for a reply
    count: int = 0
    longest: int = 0
    where: str = ""  # of the longest

    def add(self, length: int, where: str) -> None:
        self.count += 1
        if length > self.longest:
            self.longest, self.where = length, where

    def check(self, fitting: int, config: Config, limits: ModelLimits) -> None:
        """Refuse data of which most does not fit, since the rest would be a different task."""
        if self.count <= fitting:
            return
        needed, reply = self.longest, ""
        if self.needs_reply:
            share = min(math.ceil(needed / (_REPLY_SHARE - 1)), _MOST_REPLY_ROOM)
            needed, reply = needed + (config.rollout.max_new_tokens or share), ", with room for a reply"
        remedy = f"--data.max_len {needed} would fit them all{reply}"
        if limits.context and needed > limits.context:
            remedy += f", but the model's context is {limits.context:,} tokens. Use shorter rows or another model"
            remedy += ", or lower --rollout.max_new_tokens" * bool(reply and config.rollout.max_new_tokens)
        elif limits.memory:
            remedy += (
                f", but by the plan only {limits.memory:,} tokens fit in memory. Give it all the same, or add "
                "--actor.gradient_checkpointing_enable or --ds.lora.rank"
            )
        raise DataError(
            f"{self.count:,} of {self.count + fitting:,} rows are too long. The longest is {self.where}, with "
            f"{self.longest:,} tokens. {remedy}. --data.truncate cuts them instead."
        )
