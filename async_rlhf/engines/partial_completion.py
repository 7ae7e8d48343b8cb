"""A completion in the making. Both engines use this, so they accept the same prompts and stop in the same way."""

import asyncio
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from async_rlhf.engines.engine import Completion, Request
from async_rlhf.engines.expert_trace import ExpertTrace
from async_rlhf.engines.guide import Guide
from async_rlhf.errors import DataError, DivergedError
from async_rlhf.models.vision.processor import ImageProcessor
from async_rlhf.text.decoding import decode_after, may_contain
from async_rlhf.text.grammar import Grammars, Matcher
from async_rlhf.token_arrays import SampledTokens, TokenArrays
from async_rlhf.types import FinishReason, Floats, Ints

_NO_TOKENS: TokenArrays = {"log_probs": np.zeros(0, np.float32), "versions": np.zeros(0, np.int32)}


@dataclass(slots=True, eq=False)
class PartialCompletion:
    """One completion in the making. Its tokens and images are all that is needed to rebuild its cache."""

    request: Request
    seed: int
    stop_ids: frozenset[int]
    tokens: list[int]  # the prompt, then the response so far
    limit: int  # the most tokens that it may reach
    arrival: int
    response: SampledTokens = field(default_factory=SampledTokens)
    finish_reason: FinishReason | None = None
    paused: bool = False
    position_shift: int = 0  # a new token's position less its index, since an image may take fewer than its tokens
    adapter: Any = None  # the request's, as the transformers engine holds it on its device
    guide: Guide | None = None  # under a grammar
    experts: ExpertTrace = field(default_factory=ExpertTrace)

    @property
    def generated(self) -> int:
        return len(self.response.ids)

    @property
    def is_turn(self) -> bool:
        """Whether it is a turn of an episode, whose next turn is likely to continue its tokens."""
        return self.request.episode is not None

    def append(self, token: int, entries: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase) -> None:
        """Add a sampled token, with its entry in each per-token array."""
        sampling = self.request.sampling
        if self.generated < sampling.min_new_tokens and sampling.is_trained and not _has_mask(entries):
            entries = {**entries, "barred_ids": sorted(self.stop_ids) or None}
        self.tokens.append(token)
        self.response.append(token, entries)
        if token in self.stop_ids or self._completes_stop_string(tokenizer):
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.limit:
            self.finish_reason = "length"
        elif self.request.pause and self.request.pause.is_set():
            self.finish_reason, self.paused = "length", True
        if self.request.listener and (self.paused or not self.finish_reason):
            self.request.listener(self.response[-1:])

    def completion(self, tokenizer: PreTrainedTokenizerBase) -> Completion:
        assert self.finish_reason is not None
        border = len(self.tokens) - self.generated
        prompt, response = self.tokens[:border], self.tokens[border:]
        arrays = self.response.arrays() if response else _NO_TOKENS
        if response and self.request.sampling.routed:
            arrays = {**arrays, **self.experts.arrays(len(response), border - 1 - (self.request.known_experts or 0))}
        return Completion(
            token_ids=np.array(response, dtype=np.int32),
            arrays=arrays,
            finish_reason=self.finish_reason,
            text=decode_after(tokenizer, prompt, response, special=False),
            raw_text=decode_after(tokenizer, prompt, response, special=True),
            paused=self.paused,
        )

    def _completes_stop_string(self, tokenizer: PreTrainedTokenizerBase) -> bool:
        stops = self.request.sampling.stop
        if not stops or self.generated <= self.request.sampling.min_new_tokens:
            return False
        # A token holds at least a byte. The margin keeps a cut character or a stripped space away from the match.
        window = max(len(stop.encode()) for stop in stops) + 4
        border = len(self.tokens) - min(window, self.generated)
        tail = self.tokens[border:]
        if not may_contain(tokenizer, tail, stops):
            return False
        context = self.tokens[:border]
        text, before = (decode_after(tokenizer, context, ids, special=True) for ids in (tail, tail[:-1]))
        return any(text.count(stop) > before.count(stop) for stop in stops if stop)


def _has_mask(entries: Mapping[str, Any]) -> bool:
    return "kept_ids" in entries or "allowed" in entries


class CompletionFactory:
    """Checks a request against what the model can do, and makes its `PartialCompletion`s, which engines call rows."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        stop_ids: frozenset[int],
        vocabulary: int,
        context: int | None,
        processor: ImageProcessor | None,
        max_images: int,
    ) -> None:
        self._processor, self._max_images = processor, max_images
        self._stop_ids = stop_ids
        self._vocabulary = vocabulary
        self._context = context
        self._arrivals = itertools.count()
        self._grammars = Grammars(tokenizer, stop_ids, vocabulary)

    async def compile(self, request: Request) -> Matcher | None:
        """The start of the request's grammar, if it has one. Any thread's loop may wait for this."""
        grammar = request.sampling.grammar
        return await asyncio.wrap_future(self._grammars.compile(grammar)) if grammar else None

    def rows(self, request: Request, start: Matcher | None = None) -> list[PartialCompletion]:
        """One for each seed, given what `compile` gave. They are finished already if the prompt leaves no room."""
        prompt, sampling = request.prompt_ids.tolist(), request.sampling
        self._check(prompt)
        if request.images:
            self._check_images(request)
        limit = len(prompt) + sampling.max_new_tokens
        limit = min(limit, self._context or limit)
        ends = () if sampling.ignore_eos and not start else self._stop_ids
        stop_ids = frozenset(i for i in (*ends, *sampling.stop_token_ids) if 0 <= i < self._vocabulary)
        ended: FinishReason | None = None if limit > len(prompt) else "length"
        begun = request.begun or SampledTokens()
        rows = [
            PartialCompletion(request, seed, stop_ids, prompt + begun.ids, limit, next(self._arrivals), begun[:], ended)
            for seed in request.seeds
        ]
        for row in rows:
            row.guide = Guide(start, begun.ids, sampling.min_new_tokens, stop_ids) if start else None
        return rows

    def _check(self, prompt: list[int]) -> None:
        if not prompt:
            raise DataError("A prompt has no tokens, so there is nothing to continue.")
        if min(prompt) < 0 or max(prompt) >= self._vocabulary:
            raise DataError(
                f"A prompt has token ids outside the policy's vocabulary of {self._vocabulary}. "
                "Use the tokenizer that belongs to --actor.model_name_or_path."
            )
        if self._context and len(prompt) > self._context:
            raise DataError(
                f"A prompt of {len(prompt)} tokens exceeds the context of {self._context}. "
                "Shorten it, or change --data.max_len."
            )

    def _check_images(self, request: Request) -> None:
        if self._processor is None:
            raise DataError(
                "A prompt has images, and the engine takes text alone. "
                "Name a vision model, and set --data.max_images_per_prompt."
            )
        if len(request.images) > self._max_images:
            raise DataError(
                f"A prompt has {len(request.images)} images, and --data.max_images_per_prompt is {self._max_images}."
            )
        border = 0
        for number, (image, start, end) in enumerate(request.images, 1):
            core = self._processor.expansion(image.size).core
            if start < border or end - start != len(core) or not np.array_equal(request.prompt_ids[start:end], core):
                raise DataError(
                    f"Image {number} of a prompt does not lie at its tokens {start} to {end}. "
                    "Tokenise the prompt with the policy's processor and the run's --data.processor_kwargs."
                )
            border = end


def likeliest_entries(ids: Ints, log_probs: Floats) -> tuple[Ints, Floats]:
    """Copies of the likeliest tokens' ids and log-probs, with gaps for those that could not be drawn."""
    possible = log_probs > -np.inf
    return np.where(possible, ids, np.int32(-1)), np.where(possible, log_probs, np.float32("nan"))


def check_finite(log_probs: Iterable[float]) -> None:
    """Raise if the logits were not finite. The softmax spreads one NaN or infinity over its row, so it shows here."""
    if not all(map(math.isfinite, log_probs)):
        raise DivergedError(
            "The policy's logits are not finite, so nothing can be sampled. If training has diverged, "
            "lower --actor.adam.lr; if float16 overflowed, use --ds.param_dtype bf16."
        )
