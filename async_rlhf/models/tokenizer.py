"""A model's tokenizer, and the tokens that end its replies."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from async_rlhf.errors import OptionsError

if TYPE_CHECKING:
    from async_rlhf.config import Config


def load_tokenizer(path: str, config: Config) -> Any:
    """The tokenizer of a folder or a hub name. Blocking."""
    from transformers import AutoTokenizer

    remedy = "Name a folder or a hub model that has tokenizer files."
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            path, use_fast=not config.data.disable_fast_tokenizer, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise OptionsError(f"The tokenizer of {path!r} cannot be loaded: {first_line(error)} {remedy}") from error
    # Given a config alone, transformers builds a tokenizer that knows nothing but its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise OptionsError(f"{path!r} has no tokenizer. {remedy}")
    return tokenizer


def stop_token_ids(path: str, tokenizer: Any) -> frozenset[int]:
    """The tokenizer's end token, and those of the model's config and generation config. Blocking."""
    from transformers import GenerationConfig, PreTrainedConfig

    settings, _ = PreTrainedConfig.get_config_dict(path)
    ends = [
        tokenizer.eos_token_id,
        (settings.get("text_config") or {}).get("eos_token_id"),
        settings.get("eos_token_id"),
    ]
    with suppress(OSError):  # a generation config is optional
        ends.append(GenerationConfig.from_pretrained(path).eos_token_id)
    return frozenset(token for end in ends if end is not None for token in ([end] if isinstance(end, int) else end))


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
