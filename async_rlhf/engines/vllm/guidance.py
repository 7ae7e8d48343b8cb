"""Grammars under vLLM: its core asks our `Guide`s in place of its own back ends, and applies their bits as its own.

vLLM cannot report those bits, so this process follows each reply with an equal guide. Its own back ends know one end
token, cannot go on from a paused reply, and read the tokenizer otherwise than the transformers engine does.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

from async_rlhf.config import Config
from async_rlhf.engines.guide import Guide
from async_rlhf.engines.partial_completion import PartialCompletion
from async_rlhf.errors import DataError
from async_rlhf.models.io.formats import ModelFiles
from async_rlhf.text.allowed import pack_allowed
from async_rlhf.text.grammar import Grammars, Matcher
from async_rlhf.text.tokenizer import load_tokenizer, stop_token_ids

_KEY = "async_rlhf_guide"


def guide_arguments(row: PartialCompletion) -> dict[str, Any] | None:
    """The `extra_args` from which the core makes the row's guide."""
    sampling = row.request.sampling
    if not sampling.grammar:
        return None
    return {_KEY: [sampling.grammar, list(row.response.ids), sampling.min_new_tokens, sorted(row.stop_ids)]}


def follow(guide: Guide, tokens: Sequence[int]) -> list[bytes]:
    """Each token's entry of the array "allowed". Blocking."""
    entries = []
    for token in tokens:
        [bits] = Guide.allowed([guide])
        if isinstance(bits, DataError):
            raise bits
        entries.append(pack_allowed(bits))
        guide.advance(token)
    return entries


class _GuidedRequest:
    """What a request in the core has as its `structured_output_request`."""

    def __init__(self, grammars: Future[Grammars], text: str, *arguments: Any) -> None:
        self._grammars, self._text, self._arguments = grammars, text, arguments
        self._start: Future[Matcher] | None = None
        self._guide: Guide | None = None
        self.guided = 0  # how many tokens of the step have the grammar's bits

    @property
    def grammar(self) -> Guide | Exception | None:
        """The scheduler passes the request over while this is None, and fails it if this is an error."""
        try:
            self._start = self._start or self._grammars.result(timeout=0).compile(self._text)
            self._guide = self._guide or Guide(self._start.result(timeout=0), *self._arguments)
        except TimeoutError:
            return None
        except Exception as error:
            return error
        return self._guide


def _read_grammars(config: Config) -> Grammars:
    path = config.actor.model_name_or_path
    tokenizer, settings = load_tokenizer(path, config), ModelFiles.read(config, "actor").settings
    return Grammars(tokenizer, stop_token_ids(path, tokenizer), settings.get_text_config().vocab_size)


def use_guides(config: Config) -> None:
    """Change vLLM in this process."""
    from vllm import __version_tuple__ as release
    from vllm.v1.structured_output import StructuredOutputManager
    from vllm.v1.structured_output.request import StructuredOutputRequest

    @cache
    def grammars() -> Future[Grammars]:
        return ThreadPoolExecutor(1).submit(_read_grammars, config)

    def from_sampling_params(params: Any) -> _GuidedRequest | None:
        arguments = params and (params.extra_args or {}).get(_KEY)
        return _GuidedRequest(grammars(), *arguments) if arguments else None

    def grammar_bitmask(manager: Any, requests: dict[str, Any], names: list[str], drafts: Any) -> np.ndarray:
        guided = [requests[name].structured_output_request for name in names]
        # A request has a row before each token of its draft, and one after. From 0.33 all are padded to the longest.
        settings, own_drafts = manager.vllm_config, [drafts.get(name, ()) for name in names]
        sizes = [1 + (settings.num_speculative_tokens if release >= (0, 33) else len(draft)) for draft in own_drafts]
        bitmask = np.full((sum(sizes), -(-settings.model_config.get_vocab_size() // 32)), -1, np.int32)
        starts, firsts = accumulate(sizes, initial=0), Guide.allowed([own.grammar for own in guided])
        for own, draft, first, start in zip(guided, own_drafts, firsts, starts, strict=False):
            rows = [] if isinstance(first, DataError) else [first, *own.grammar.allowed_along(first, draft)]
            own.guided = len(rows)
            for index, bits in enumerate(rows, start):
                bitmask[index] = np.frombuffer(bits, np.int32, bitmask.shape[1])
        return bitmask

    def accept_tokens(manager: Any, request: Any, tokens: list[int]) -> bool:
        if not (guided := request.structured_output_request):
            return True
        for token in tokens:
            guided.grammar.advance(token)
        return len(tokens) <= guided.guided

    StructuredOutputRequest.from_sampling_params = staticmethod(from_sampling_params)
    StructuredOutputManager.grammar_init = lambda manager, request: None
    StructuredOutputManager.grammar_bitmask = grammar_bitmask
    StructuredOutputManager.accept_tokens = accept_tokens
