"""What every generation engine does: token ids in, token ids and log-probs out."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from async_rlhf.options.learning import MOST_KEPT, RolloutOptions
from async_rlhf.token_arrays import SampledTokens, TokenArrays
from async_rlhf.types import FinishReason, Floats, Images, Ints
from async_rlhf.weight_sync.snapshot import Snapshot


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to sample. An engine stops on the tokenizer's and the model's end tokens as well, unless `ignore_eos`."""

    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    min_new_tokens: int = 0
    stop: tuple[str, ...] = ()  # the token that completes one of these strings is the last
    stop_token_ids: tuple[int, ...] = ()
    trained: bool = False  # the reply may be trained, so the engine reports which tokens it could have drawn
    top_log_probs: int = 0  # how many of the likeliest tokens it reports for training
    listed: int = 0  # how many it lists for the caller, in arrays that are never trained or stored
    ignore_eos: bool = False
    grammar: str = ""  # in llguidance's Lark syntax. Only tokens that it allows are drawn, and then an end token
    routed: bool = False  # a mixture of experts reports the experts that its tokens take, if the engine can

    @classmethod
    def of(cls, rollout: RolloutOptions, max_len: int) -> Self:
        return cls(rollout.max_new_tokens or max_len, rollout.temperature, rollout.top_p, rollout.top_k)

    @property
    def is_trained(self) -> bool:
        """A greedy reply never is, since it has no probabilities to learn from."""
        return self.trained and self.temperature > 0

    @property
    def reports_mask(self) -> bool:
        return self.is_trained and (self.top_k > 0 or self.top_p < 1)

    @property
    def likeliest(self) -> dict[str, int]:
        """How many tokens each pair of arrays NAME_ids and NAME_log_probs holds, by NAME."""
        return {"top": self.top_log_probs * self.is_trained, "listed": self.listed}

    @property
    def top_k_fault(self) -> str | None:
        if self.is_trained and self.top_k > MOST_KEPT:
            return f"top_k may be at most {MOST_KEPT} for a reply that is trained, not {self.top_k}. 0 turns it off."
        return None


class _Settings(Protocol):
    """Anything that says how tokens are drawn: a `Sampling`, the run's options, or a served reply."""

    @property
    def temperature(self) -> float: ...

    @property
    def top_p(self) -> float: ...

    @property
    def top_k(self) -> int: ...


def sampling_arrays(replies: Sequence[tuple[int, _Settings]], usual: _Settings) -> TokenArrays:
    """Per token of these replies, each given with its length: the settings that are not all the run's."""
    arrays, lengths = {}, [length for length, _ in replies]
    for setting, dtype in (("temperature", np.float32), ("top_p", np.float32), ("top_k", np.int32)):
        values = [getattr(own, setting) for _, own in replies]
        if any(value != getattr(usual, setting) for value in values):
            arrays[f"{setting}s"] = np.repeat(np.array(values, dtype), lengths)
    return arrays


def without_listed(arrays: TokenArrays) -> TokenArrays:
    """A reply's arrays without those that only its caller asked for."""
    return {name: array for name, array in arrays.items() if not name.startswith("listed_")}


def listed_tokens(tokens: SampledTokens) -> list[dict[int, float]]:
    """For each token, the log-probs that its caller asked for, by id and likeliest first."""
    if "listed_ids" not in tokens.entries:
        return [{} for _ in tokens.ids]
    return [
        {token: log_prob for token, log_prob in zip(ids.tolist(), log_probs.tolist(), strict=True) if token >= 0}
        for ids, log_probs in zip(tokens.entries["listed_ids"], tokens.entries["listed_log_probs"], strict=True)
    ]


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
    adapter: Snapshot | None = None  # it is added to the engine's weights, and its version labels the tokens
    # The caller has the experts of so many of the prompt's first tokens. None leaves that to its episode.
    known_experts: int | None = None

    @property
    def adapter_key(self) -> str | None:
        """Requests may share a cache only if this is equal."""
        return self.adapter.key if self.adapter else None


@dataclass(frozen=True, slots=True, eq=False)
class Completion:
    """An engine's reply to a request, for one seed.

    Its `Sampling` may ask for these arrays. All describe the distribution that a token was drawn from.
    - "top_ids" and "top_log_probs": the likeliest tokens, likeliest first. One of probability 0 is a gap.
    - "listed_ids" and "listed_log_probs": the same, for the caller.
    - "kept_ids": all that top-p or top-k left, in ascending order. A token whose mask is unknown has no entry.
    - "barred_ids": for a token without "kept_ids", those that `min_new_tokens` ruled out.
    - "allowed": those that the grammar allowed, in the form of text/allowed.py. The cuts above apply to these.

    It may also ask for "experts" and "context_experts", which routing.py describes.
    """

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
