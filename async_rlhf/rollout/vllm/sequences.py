"""One completion from vLLM. Where it ends and how it reads is decided by the same code as in the other engine."""

import math
from typing import Any

from async_rlhf.config import Config
from async_rlhf.errors import DataError, WorkerError
from async_rlhf.models.formats import Source
from async_rlhf.models.tokenizer import load_tokenizer, stop_token_ids
from async_rlhf.rollout.engine import Completion, Request
from async_rlhf.rollout.local.rows import Row
from async_rlhf.rollout.vllm.launch import max_model_len


class Sequences:
    def __init__(self, config: Config) -> None:
        """Blocking."""
        path = config.actor.model_name_or_path
        self._tokenizer = load_tokenizer(path, config)
        self._end_ids = stop_token_ids(path, self._tokenizer)
        self._vocabulary = Source.read(config, "actor").settings.get_text_config().vocab_size
        self._context = max_model_len(config)

    def check(self, request: Request) -> None:
        prompt = request.prompt_ids
        if not 0 < len(prompt) <= self._context:
            raise DataError(
                f"A prompt has {len(prompt)} tokens, but must have 1 to {self._context}. "
                "The limit is the lesser of --data.max_len and the model's context."
            )
        if prompt.min() < 0 or prompt.max() >= self._vocabulary:
            raise DataError(f"A prompt has a token id outside the model's vocabulary of {self._vocabulary}.")

    async def complete(self, llm: Any, name: str, request: Request, seed: int) -> Completion:
        from vllm.inputs import tokens_input

        prompt, sampling = request.prompt_ids.tolist(), request.sampling
        ends = frozenset(token for token in (*self._end_ids, *sampling.stop_token_ids) if 0 <= token < self._vocabulary)
        limit = min(len(prompt) + sampling.max_new_tokens, self._context)
        row = Row(seed=seed, sampling=sampling, stop_ids=ends, tokens=list(prompt), limit=limit, arrival=0)
        if limit <= len(prompt):
            row.finish_reason = "length"
            return row.completion(self._tokenizer)
        async for output in llm.generate(tokens_input(prompt), sampling_params(row), name):
            reply = output.outputs[0]
            if row.finish_reason is None:
                self._extend(row, reply)
                if row.finish_reason and not output.finished:  # a stop string, which vLLM does not know of
                    await llm.abort(name)
        if row.finish_reason is None:
            raise WorkerError(f"vLLM ended a response early, with the reason {reply.finish_reason!r}.")
        # The core labels the tokens of each step itself, so a label is never that of weights that came later.
        versions = [int(span.version) for span in reply.weight_versions for _ in range(span.start, span.end)]
        row.versions = versions[: row.generated]
        return row.completion(self._tokenizer)

    def _extend(self, row: Row, reply: Any) -> None:
        for token, log_probs in zip(reply.token_ids, reply.logprobs or (), strict=True):
            log_prob = log_probs[token].logprob
            if not math.isfinite(log_prob):
                raise WorkerError(
                    "The policy's logits are not finite, so nothing can be sampled. If training has diverged, "
                    "lower --actor.adam.lr; if float16 overflowed, use --ds.param_dtype bf16."
                )
            row.append(token, log_prob, 0, self._tokenizer)
            if row.finish_reason:
                return


def sampling_params(row: Row) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    sampling, room = row.sampling, row.limit - len(row.tokens)
    return SamplingParams(
        seed=row.seed % 2**63,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=max(sampling.top_k, 0),
        max_tokens=room,
        min_tokens=min(sampling.min_new_tokens, room),
        stop_token_ids=sorted(row.stop_ids),
        ignore_eos=True,  # the end tokens are among the stop tokens
        logprobs=0,  # that of the sampled token alone
        flat_logprobs=True,
        detokenize=False,
        # Only stop strings need each token as it comes.
        output_kind=RequestOutputKind.DELTA if sampling.stop else RequestOutputKind.FINAL_ONLY,
    )
