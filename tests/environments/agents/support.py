"""A scripted generator for the tests of agents, and a tokenizer that child processes load quickly."""

import asyncio
import re

import numpy as np

from async_rlhf.engines.engine import Completion, Sampling
from async_rlhf.types import Prompt

SAMPLING = Sampling(max_new_tokens=1000)


class BareTokenizer:
    """A transformers tokenizer's core, without the seconds that importing transformers takes."""

    def __init__(self, tokenizer):
        self.core = tokenizer.backend_tokenizer
        self.bos_token_id = tokenizer.bos_token_id

    def __len__(self):
        return self.core.get_vocab_size()

    def encode(self, text, add_special_tokens=True):
        return self.core.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids, skip_special_tokens=False):
        return self.core.decode(ids, skip_special_tokens)


def make_prompt(tokenizer, text, **fields):
    return Prompt(0, text, np.array(tokenizer.encode(text), dtype=np.int32), **fields)


class Script:
    """Gives the replies in turn, a token per character, and then repeats the last. An exception is raised.

    A token's log-probability is minus its position, and its version is the number of the request.
    """

    def __init__(self, tokenizer, *replies, delay=0.0):
        self.tokenizer, self.replies, self.delay = tokenizer, replies, delay
        self.requests = []
        self.in_flight = 0

    async def __call__(self, request):
        number = len(self.requests)
        self.requests.append(request)
        reply = self.replies[min(number, len(self.replies) - 1)]
        self.in_flight += 1
        try:
            await asyncio.sleep(self.delay)
        finally:
            self.in_flight -= 1
        if isinstance(reply, Exception):
            raise reply
        whole = self.tokenizer.convert_tokens_to_ids(re.findall(r"</s>|.", reply))
        ids = whole[: request.sampling.max_new_tokens]
        completion = Completion(
            token_ids=np.array(ids, dtype=np.int32),
            arrays={
                "log_probs": -np.arange(len(ids), dtype=np.float32) - len(request.prompt_ids),
                "versions": np.full(len(ids), number, dtype=np.int32),
            },
            finish_reason="stop" if ids == whole else "length",
            text=self.tokenizer.decode(ids, skip_special_tokens=True),
            raw_text=self.tokenizer.decode(ids),
        )
        return [completion] * len(request.seeds)
