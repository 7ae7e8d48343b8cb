"""Has vLLM report the experts that each token takes, where it can."""

import logging
from copy import deepcopy
from typing import Any

from async_rlhf.engines.partial_completion import PartialCompletion
from async_rlhf.errors import WorkerError
from async_rlhf.routing import expert_dtype
from async_rlhf.text.tokenizer import first_line
from async_rlhf.token_arrays import Array

logger = logging.getLogger(__name__)


def ask_for_experts(settings: Any, usage: Any) -> None:
    """Turn the report on in these `AsyncEngineArgs` if the model has experts, or warn that it cannot be. Blocking."""
    if not settings.create_model_config().is_moe:
        return
    if obstacle := _obstacle(settings, usage):
        logger.warning("The run has no routing replay, since vLLM cannot report its experts here: %s", obstacle)
    else:
        settings.aux_output_config.enable_return_routed_experts = True


def _obstacle(settings: Any, usage: Any) -> str | None:
    """vLLM's conditions change with each release, so it is asked to check them."""
    if not settings.enable_prefix_caching:
        return "it needs --vllm.enable_prefix_caching for that."
    trial = deepcopy(settings)
    trial.aux_output_config.enable_return_routed_experts = True
    try:
        trial.create_engine_config(usage)
    except ValueError as error:
        reasons = [each["msg"] for each in error.errors()] if hasattr(error, "errors") else [first_line(error)]
        return f'it says "{reasons[0].removeprefix("Value error, ")}"'
    return None


def skipped_tokens(row: PartialCompletion) -> int:
    """How many tokens of its prompt vLLM need not report the experts of."""
    return (row.request.known_experts or 0) if row.request.sampling.routed else len(row.tokens) - 1


def note_experts(llm: Any, row: PartialCompletion, reported: Array | None) -> None:
    """Keep what came with a finished row's last output. vLLM may have gone on past a stop string."""
    if not (row.request.sampling.routed and llm.vllm_config.aux_output_config.enable_return_routed_experts):
        return
    wanted = len(row.tokens) - 1 - skipped_tokens(row)
    if reported is None or len(reported) < wanted:
        raise WorkerError(
            f"vLLM has reported the experts of {0 if reported is None else len(reported)} tokens, and not of {wanted}. "
            "Pass --actor.no_routing_replay."
        )
    row.experts.add(reported[:wanted].astype(expert_dtype(llm.model_config.get_num_experts())))
