"""Speculation under vLLM: it drafts tokens from earlier text, and checks several in one step.

A draft token is kept with its probability under the policy, and otherwise another is drawn from the rest. So each token
has the policy's distribution, and vLLM lists it as for any other. guidance.py gives each position its grammar's bits,
and drafts.py mends what vLLM gets wrong.
"""

import importlib.metadata
import importlib.util
from typing import Any

from async_rlhf.config import Config
from async_rlhf.errors import OptionsError


def speculation_arguments(config: Config) -> dict[str, Any]:
    """The engine's arguments for the speculation that was asked for, if any."""
    if not (asked := config.vllm.engine_kwargs.get("speculative_config")):
        return {}
    # `suffix` would keep all replies to draft from, and the pace of one caller's reply would show what another's held.
    return {"speculative_config": {"suffix_decoding_max_cached_requests": 0} | asked}


def check_package(config: Config) -> None:
    """Raise if the installed vLLM needs a package for the speculation, and it is missing. Blocking."""
    if borrows_suffixes(config.vllm.engine_kwargs) and not importlib.util.find_spec("arctic_inference"):
        raise OptionsError(
            "The installed vLLM needs a package for suffix speculation. Run pip install arctic-inference==0.1.1, "
            "install vLLM 0.34 or later, or use the method ngram."
        )


def check_model(settings: Any) -> None:
    """Raise if the engine that these `AsyncEngineArgs` describe cannot speculate."""
    if settings.speculative_config and settings.create_model_config().attn_type != "decoder":
        raise OptionsError(
            "--vllm.engine_kwargs: speculation is not supported for a model with recurrent layers. Their state would "
            "have to forget each rejected draft, which has not been confirmed for vLLM. Leave out speculative_config."
        )


def borrows_suffixes(arguments: dict[str, Any]) -> bool:
    """Whether they ask for `suffix` from a vLLM before 0.34, which has it from a package, on its older model runner."""
    if (arguments.get("speculative_config") or {}).get("method") != "suffix":
        return False
    release = importlib.metadata.version(importlib.metadata.packages_distributions()["vllm"][0])  # without importing it
    return tuple(map(int, release.split(".")[:2])) < (0, 34)
