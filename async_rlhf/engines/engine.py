"""What every generation engine does: token ids in, token ids and log-probs out."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from async_rlhf.token_arrays import SampledTokens, TokenArrays
from async_rlhf.types import FinishReason, Floats, Images, Ints


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to sample. An engine always stops on the tokenizer's and the model's end tokens as well."""

    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    min_new_tokens: int = 0
    stop: tuple[str, ...] = ()  # the token that completes one of these strings is the last
    stop_token_ids: tuple[int, ...] = ()


class _Settings(Protocol):
    """Anything that says how tokens are drawn: a `Sampling`, the run's options, or a served reply."""

    @property
    def temperature(self) -> float: ...

    @property
    def top_p(self) -> float: ...


def sampling_arrays(replies: Sequence[tuple[int, _Settings]], usual: _Settings) -> TokenArrays:
    """Per token of these replies, each given with its length: the settings that are not all the run's."""
    arrays, lengths = {}, [length for length, _ in replies]
    for name, setting in (("temperatures", "temperature"), ("top_ps", "top_p")):
        values = [getattr(own, setting) for _, own in replies]
        if any(value != getattr(usual, setting) for value in values):
            arrays[name] = np.repeat(np.array(values, np.float32), lengths)
    return arrays


# A listener is given a reply's tokens as they come, except the last, which comes with the completion. Any thread may
# call it. It never leaves its process: whoever passes the request on sets a new listener on the other side.
Listener = Callable[[SampledTokens], None]


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    """What an engine is asked for: one completion of the prompt per seed. No other request changes the result."""

    prompt_ids: Ints
    seeds: tuple[int, ...]
    sampling: Sampling
    interactive: bool = False  # a caller waits for it. It has one seed, goes first, and may be paused
    begun: SampledTokens | None = None  # what it had sampled when it was paused, or lost its engine
    listener: Listener | None = None  # for a request with one seed
    episode: int | None = None  # it is a turn of this episode, so a later request is likely to continue its tokens
    pause: threading.Event | None = None  # once it is set, the next token is the last for now; the worker adds it
    images: Images = ()  # in the prompt
    origin: str = ""  # the id of its HTTP request, whose replies together get a bounded share of the engine


@dataclass(frozen=True, slots=True, eq=False)
class Completion:
    """An engine's reply to a request, for one seed."""

    token_ids: Ints  # with the token that stopped it; nothing is added to a cut-off one
    arrays: TokenArrays  # per token: the two below, and whatever else the engine reports
    finish_reason: FinishReason
    text: str  # without special tokens
    raw_text: str  # with them
    paused: bool = False  # it was paused, and a request that has it as `begun` goes on from here

    @property
    def log_probs(self) -> Floats:
        """After temperature, top-p and top-k. At temperature 0, they are those of temperature 1."""
        return self.arrays["log_probs"]

    @property
    def versions(self) -> Ints:
        """The version of the weights that sampled each token. While a token is streamed, its version may be lower."""
        return self.arrays["versions"]

    def tokens(self) -> SampledTokens:
        return SampledTokens.of(self.token_ids, self.arrays)


class Engine(Protocol):
    """What generates completions, in a worker process. Its methods run on that process's loop and never block it."""

    async def generate(self, request: Request) -> list[Completion]:
        """Concurrent calls are batched. A cancelled call ends only once the engine has let go of its sequences."""

    async def vacate(self) -> None:
        """Give up device memory while idle. The next call takes back what it needs by itself."""

    async def close(self) -> None:
        """End the engine's threads and child processes."""
