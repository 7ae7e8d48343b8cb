"""One completion from vLLM. Where it ends and how it reads is decided by the same code as in the other engine."""

import hashlib
from typing import Any

from async_rlhf.config import Config
from async_rlhf.engines.engine import Completion, Request
from async_rlhf.engines.partial_completion import CompletionFactory, PartialCompletion, check_finite
from async_rlhf.engines.vllm.experts import note_experts, skipped_tokens
from async_rlhf.engines.vllm.guidance import follow, guide_arguments
from async_rlhf.engines.vllm.launch import max_model_len
from async_rlhf.engines.vllm.likeliest import likeliest_first, log_probs_to_ask, reported_entries
from async_rlhf.engines.vllm.prompts import ProcessedImages, RequestPrompts
from async_rlhf.errors import DataError, WorkerError
from async_rlhf.models.io.formats import ModelFiles
from async_rlhf.models.vision.processor import ImageProcessor
from async_rlhf.tasks import in_thread
from async_rlhf.text.tokenizer import load_tokenizer, stop_token_ids


class Sequences:
    """Turns requests into rows, and has vLLM complete each row."""

    def __init__(self, config: Config) -> None:
        """Blocking."""
        path = config.actor.model_name_or_path
        self._tokenizer = load_tokenizer(path, config)
        files = ModelFiles.read(config, "actor")
        processor = ImageProcessor(config, files) if files.sees(config) else None
        self._images = processor and ProcessedImages(processor, self._tokenizer)
        self._vocabulary = files.settings.get_text_config().vocab_size
        self._factory = CompletionFactory(
            self._tokenizer,
            stop_token_ids(path, self._tokenizer),
            self._vocabulary,
            max_model_len(config),
            processor,
            config.data.max_images_per_prompt,
        )
        self._shares_prefixes = config.vllm.enable_prefix_caching

    async def prepare(self, llm: Any, request: Request) -> tuple[list[PartialCompletion], RequestPrompts]:
        start = await self._factory.compile(request)
        if not (request.images and self._images):
            return self._factory.rows(request, start), RequestPrompts(self.cache_salt(request))
        rows = await in_thread(self._factory.rows, request, start)  # an image of a new size runs the processor
        images = [(placed, await self._images.get(llm.renderer, placed.image)) for placed in request.images]
        return rows, RequestPrompts(self.cache_salt(request), images)

    def cache_salt(self, request: Request) -> str | None:
        """The salt of a request's cache.

        vLLM shares blocks only between equal salts: in a group, and among agents' turns.
        """
        if self._shares_prefixes or request.episode is not None:
            return None
        return hashlib.blake2b(request.prompt_ids.tobytes()).hexdigest()[:32]

    async def complete(
        self, llm: Any, name: str, row: PartialCompletion, prompts: RequestPrompts, lora: Any
    ) -> Completion:
        if row.finish_reason:
            return row.completion(self._tokenizer)
        earlier, priority = row.generated, -int(row.request.interactive)
        for prompt in prompts.attempts(row.tokens):
            params = sampling_params(row, self._vocabulary)
            async for output in llm.generate(prompt, params, name, lora_request=lora, priority=priority):
                reply = output.outputs[0]
                if row.finish_reason is None:
                    self._extend(row, reply, await _allowed(row, reply))
                    if row.finish_reason and not output.finished:  # vLLM knows of no stop string, and of no pause
                        await llm.abort(name)
            if reply.finish_reason != "error" or row.generated > earlier:
                break
        if row.finish_reason is None:
            raise WorkerError(f"vLLM ended a response early, with the reason {reply.finish_reason!r}.")
        if not lora:
            # The core labels the tokens of each step itself, so a label is never that of weights that came later.
            versions = [int(span.version) for span in reply.weight_versions for _ in range(span.start, span.end)]
            row.response.entries["versions"][earlier:] = versions[: row.generated - earlier]
        note_experts(llm, row, reply.routed_experts)
        return row.completion(self._tokenizer)

    def _extend(self, row: PartialCompletion, reply: Any, allowed: list[bytes]) -> None:
        if not reply.token_ids:
            return
        sampling, adapter, flat = row.request.sampling, row.request.adapter, reply.logprobs
        asked = log_probs_to_ask(sampling, self._vocabulary)
        positions = zip(reply.token_ids, flat.start_indices, flat.end_indices, strict=True)
        for index, (token, start, end) in enumerate(positions):
            check_finite([log_prob := flat.logprobs[start]])  # the sampled token comes first, and then the likeliest
            entries = {"log_probs": log_prob, "versions": adapter.version if adapter else 0}
            if allowed:
                entries["allowed"] = allowed[index]
            if asked:
                ids, log_probs = likeliest_first(flat.token_ids[start:end], flat.logprobs[start:end], asked)
                entries |= reported_entries(sampling, ids, log_probs, self._vocabulary)
            row.append(token, entries, self._tokenizer)
            if row.finish_reason:
                return


async def _allowed(row: PartialCompletion, reply: Any) -> list[bytes]:
    """What the row's grammar allowed at each of these new tokens, if it has one."""
    if not (row.guide and reply.token_ids):
        return []
    allowed = await in_thread(follow, row.guide, reply.token_ids)
    if reply.finish_reason == "error":  # the core's guide gave up, so the last token was drawn without it
        raise DataError("The reply cannot follow its schema any further. Simplify the schema.")
    return allowed


def sampling_params(row: PartialCompletion, vocabulary: int) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    sampling, room = row.request.sampling, row.limit - len(row.tokens)
    by_token = sampling.stop or row.request.pause or row.request.listener
    params = SamplingParams(
        seed=(row.seed + row.generated) % 2**63,  # after a pause, the same seed would repeat its random numbers
        temperature=1.0 if sampling.temperature else 0.0,
        top_p=sampling.top_p,
        top_k=min(max(sampling.top_k, 0), vocabulary),  # a caller's may not fit vLLM's integers
        max_tokens=room,
        min_tokens=0 if row.guide else min(max(sampling.min_new_tokens - row.generated, 0), room),
        extra_args=guide_arguments(row),
        stop_token_ids=sorted(row.stop_ids),
        ignore_eos=True,  # the end tokens are among the stop tokens
        logprobs=log_probs_to_ask(sampling, vocabulary),  # beside the sampled token's
        flat_logprobs=True,
        routed_experts_prompt_start=skipped_tokens(row),
        detokenize=False,
        output_kind=RequestOutputKind.DELTA if by_token else RequestOutputKind.FINAL_ONLY,
        skip_clone=True,  # a clone is a call of the constructor
    )
    params.temperature = sampling.temperature  # the constructor would limit it; see patches.py for the other processes
    return params
