"""A request inside the engine: a job, with one row of the batch for each of its seeds."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from async_rlhf.errors import WorkerError
from async_rlhf.rollout.engine import Completion, Request, Sampling
from async_rlhf.samples import FinishReason


@dataclass(slots=True, eq=False)
class Job:
    request: Request
    future: Future[list[Completion]] = field(default_factory=Future)
    cancelled: bool = False  # set by the caller's thread


def reject(future: Future[Any], error: BaseException) -> None:
    """Pass an error to the caller's loop, which would hang on a StopIteration and could end on a non-Exception."""
    if isinstance(error, StopIteration) or not isinstance(error, Exception):
        cause, error = error, WorkerError(f"The engine's thread raised {error!r}.")
        error.__cause__ = cause
    future.set_exception(error)


@dataclass(slots=True, eq=False)
class Row:
    """One completion in the making. Its tokens are all that is needed to rebuild its cache."""

    seed: int
    sampling: Sampling
    stop_ids: frozenset[int]
    tokens: list[int]  # the prompt, then the response so far
    limit: int  # the most tokens that it may reach
    arrival: int
    log_probs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    @property
    def generated(self) -> int:
        return len(self.log_probs)

    def append(self, token: int, log_prob: float, version: int, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokens.append(token)
        self.log_probs.append(log_prob)
        self.versions.append(version)
        if token in self.stop_ids or self._completes_stop_string(tokenizer):
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.limit:
            self.finish_reason = "length"

    def completion(self, tokenizer: PreTrainedTokenizerBase) -> Completion:
        assert self.finish_reason is not None
        response = self.tokens[len(self.tokens) - self.generated :]
        return Completion(
            token_ids=np.array(response, dtype=np.int32),
            log_probs=np.array(self.log_probs, dtype=np.float32),
            versions=np.array(self.versions, dtype=np.int32),
            finish_reason=self.finish_reason,
            text=_decode(tokenizer, response, special=False),
            raw_text=_decode(tokenizer, response, special=True),
        )

    def _completes_stop_string(self, tokenizer: PreTrainedTokenizerBase) -> bool:
        stops = self.sampling.stop
        if not stops or self.generated <= self.sampling.min_new_tokens:
            return False
        # A token holds at least a byte. The margin keeps a cut character or a stripped space away from the match.
        window = max(len(stop.encode()) for stop in stops) + 4
        tail = self.tokens[-min(window, self.generated) :]
        text = _decode(tokenizer, tail, special=True)
        return any(
            stop in text and text.count(stop) > _decode(tokenizer, tail[:-1], special=True).count(stop)
            for stop in stops
            if stop
        )


def _decode(tokenizer: PreTrainedTokenizerBase, ids: list[int], *, special: bool) -> str:
    return str(tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False))
