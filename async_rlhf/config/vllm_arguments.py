"""Checks which of vLLM's engine arguments --vllm.engine_kwargs holds, without importing vLLM."""

import difflib
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase

from async_rlhf.errors import OptionsError
from async_rlhf.options.tree import Options

# Patterns of names, and why each is refused. The first match counts.
RESERVED = {
    "hf_token token *api_key* *password* *secret* otlp_*": (
        "It may hold a secret, and options are saved in run.yaml. Use the environment, as with HF_TOKEN."
    ),
    "model model_weights hf_config_path *revision tokenizer*": "--actor.model_name_or_path decides it.",
    "dtype": "--ds.param_dtype decides it, or --cluster.cpu_dtype on a CPU.",
    "max_model_len": "Use --data.max_len.",
    "max_num_seqs": "Use --rollout.max_sequences.",
    "limit_mm_per_prompt": "Use --data.max_images_per_prompt.",
    "mm_processor_kwargs": "Use --data.processor_kwargs.",
    "mm_processor_cache_* mm_encoder_only mm_device_do_normalize": "The run decides how images reach vLLM.",
    "tensor_parallel_size": "Use --vllm.tensor_parallel_size.",
    "gpu_memory_utilization": "Use --vllm.gpu_memory_utilization.",
    "enforce_eager": "Use --vllm.enforce_eager.",
    "*_parallel_size data_parallel_* distributed_executor_backend device_ids nnodes node_rank master_*": (
        "The run places its engines itself, by --vllm.num_engines and --vllm.tensor_parallel_size."
    ),
    "*quantization*": "The actor's weights are sent unquantised after every step, and could not be confirmed.",
    "load_format model_loader_extra_config weight_transfer_config worker_*cls": "The weight sync depends on it.",
    "model_share_config": "An engine gets its weights from the actor, and hands them to no one.",
    "*offload_* enable_lora *eplb*": "The weight sync must reach every weight that the engine samples with.",
    "spec_*": 'Give it in speculative_config, as in {"method": "ngram", "num_speculative_tokens": 4}.',
    "max_loras max_cpu_loras max_lora_rank": "Use --ds.lora.max_active and --ds.lora.max_rank.",
    "*sleep_* enable_cumem_allocator": "The run decides when an engine sleeps, and what it keeps.",
    "kv_transfer_config kv_offloading_*": "A cache outside the engine could outlive the weights that filled it.",
    "hf_overrides runner convert disable_sliding_window language_model_only skip_tokenizer_init default_mm_loras": (
        "The engine must compute the same model as the actor."
    ),
    "logprobs_mode *generation_config logits_processors masked_token_ids watermark_config": (
        "Training relies on responses being sampled just as the options under --rollout say."
    ),
}
METHODS = ("ngram", "suffix")  # of speculation
DRAFT_METHODS = "draft_model eagle* medusa mlp_speculator *mtp dflash"  # those that have weights
# What speculative_config may hold. Its other fields concern a draft model, or accept tokens by another rule.
SPECULATION = "method num_speculative_tokens prompt_lookup_min prompt_lookup_max suffix_decoding_*"


def refused_arguments(options: Options) -> Iterator[str]:
    """The problems that do not depend on vLLM's release. No message shows a value but a method's name."""
    given = options.vllm.engine_kwargs
    for name in given:
        plain = name.strip("-").replace("-", "_")
        if reason := _reason_to_refuse(plain.lower()):
            yield f"--vllm.engine_kwargs cannot hold {name!r}. {reason}"
        elif plain != name:
            yield f"--vllm.engine_kwargs takes Python's names. Write {plain!r} for {name!r}."
    if options.vllm.enable_prefix_caching and not given.get("enable_prefix_caching", True):
        yield "--vllm.engine_kwargs turns off the cache that --vllm.enable_prefix_caching asks for. Leave one out."
    if (speculation := given.get("speculative_config")) is not None:
        yield from (f"--vllm.engine_kwargs: speculative_config {problem}" for problem in _speculation(speculation))


def _speculation(asked: object) -> Iterator[str]:
    if not isinstance(asked, dict):
        yield 'must be an object, such as {"method": "ngram", "num_speculative_tokens": 4}.'
    elif (method := asked.get("method")) not in METHODS:
        problem = "needs the method ngram or suffix, which draft from earlier text"
        problem += "." if method is None else f", and not {method!r}."
        if alike := difflib.get_close_matches(str(method).lower(), METHODS, n=1):
            problem += f" Did you mean {alike[0]!r}?"
        elif "model" in asked or _matches(str(method), DRAFT_METHODS):
            problem += " The weight sync does not reach the weights of a draft model."
        yield problem
    elif others := [name for name in asked if not _matches(name, SPECULATION)]:
        yield (
            f"cannot hold {others[0]!r}, since the engine must sample from the actor's distribution with no other "
            f"weights. It takes {SPECULATION.replace(' ', ', ')}."
        )
    elif asked["method"] == "ngram" and "num_speculative_tokens" not in asked:
        yield "needs num_speculative_tokens, the most tokens in a draft. 4 is usual."


def check_names(options: Options, known: Collection[str]) -> None:
    """Raise for a name that is not among `known`, the arguments of the installed vLLM."""
    for name in options.vllm.engine_kwargs:
        if name not in known:
            alike = difflib.get_close_matches(name, known, n=1)
            advice = f"Did you mean {alike[0]!r}?" if alike else "It takes the fields of vllm.AsyncEngineArgs."
            raise OptionsError(f"--vllm.engine_kwargs: the installed vLLM has no engine argument {name!r}. {advice}")


def _reason_to_refuse(name: str) -> str | None:
    return next((why for patterns, why in RESERVED.items() if _matches(name, patterns)), None)


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())
