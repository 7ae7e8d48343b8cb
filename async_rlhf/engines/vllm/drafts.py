"""Changes to how vLLM checks drafts, which patches.py makes in an engine that speculates.

Most concern its older model runner. That runs on a CPU and for `suffix`, and is gone from 0.34.
"""

import importlib.util
from typing import Any

from torch import Tensor

_OLDER_SAMPLER = "vllm.v1.sample.rejection_sampler"


def mend_drafts() -> None:
    from vllm.v1.structured_output import StructuredOutputManager

    # vLLM would ask its own grammars here. A token that ours bar needs no trimming, since it is rejected.
    StructuredOutputManager.validate_tokens = _within_least_length  # its name before 0.34
    StructuredOutputManager.trim_spec_tokens = lambda manager, request, draft: draft
    if importlib.util.find_spec(_OLDER_SAMPLER):
        _mend_for_cpus(importlib.import_module(_OLDER_SAMPLER))


def _within_least_length(manager: Any, request: Any, draft: list[int]) -> list[int]:
    """The part of a draft with which the step does not reach across the request's `min_tokens`.

    The older runner bars the stop tokens after a whole draft if they were barred before it. The token there would be
    trained as if it could have been a stop token.
    """
    barred = request.sampling_params.min_tokens - request.num_output_tokens
    return draft[: barred - 1] if barred > 0 else draft


def _mend_for_cpus(sampler: Any) -> None:
    """These do what the GPU's kernels do already."""
    cut, accept = sampler.apply_top_k_top_p, sampler._rejection_random_sample

    def for_each_token(values: Tensor, ends: Tensor, tokens: int, replace_from: int = 0, replace_to: int = 0) -> Tensor:
        """The kernel writes to a copy of its result, so the temperature and the cuts would be whatever memory held."""
        lengths = ends.diff(prepend=ends.new_zeros(1))
        return values.masked_fill(values == replace_from, replace_to).repeat_interleave(lengths, output_size=tokens)

    def cut_any(logits: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> Tensor:
        """Top-k fails in a step without drafts."""
        return cut(logits, top_k, top_p) if len(logits) else logits

    def accept_no_padding(output: Tensor, ends: Tensor, drafts: Tensor, *arguments: Any) -> None:
        """The kernel takes the padding, -1, for a token, and would keep what was drawn after it."""
        *between, chances = arguments[:5]
        accept(output, ends, drafts.clamp(min=0), *between, chances.masked_fill(drafts < 0, 2), *arguments[5:])

    vars(accept_no_padding)["register_warmup"] = accept.register_warmup
    sampler.expand_batch_to_tokens, sampler.apply_top_k_top_p = for_each_token, cut_any
    # vLLM gives a CPU its kernels by searching the module, so the original must stay in it.
    sampler._rejection_random_sample, sampler._wrapped_kernel = accept_no_padding, accept
