"""A model's tokenizer, and the tokens that end its replies."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from async_rlhf.errors import OptionsError
from async_rlhf.model_files import base_of, find_file
from async_rlhf.text.template_tokens import template_tokens

if TYPE_CHECKING:
    from async_rlhf.config import Config


_loaded: ContextVar[dict[str, Any]] = ContextVar("tokenizers")


@contextmanager
def sharing_tokenizers(loaded: dict[str, Any]) -> Iterator[None]:
    """Inside, each tokenizer is read once and kept in `loaded`. So nobody may change one that `load_tokenizer` gave."""
    token = _loaded.set(loaded)
    try:
        yield
    finally:
        _loaded.reset(token)


def load_tokenizer(path: str, config: Config) -> Any:
    """The tokenizer of a folder or a hub name. An adapter that has none uses its base model's. Blocking."""
    loaded = _loaded.get({})
    if path not in loaded:
        tokenizer = stored_tokenizer(path, config)
        if path == config.actor.model_name_or_path:
            tokenizer.chat_template = _chosen_template(path, config) or tokenizer.chat_template
            _make_ends_special(tokenizer)
        loaded[path] = tokenizer
    return loaded[path]


def _make_ends_special(tokenizer: Any) -> None:
    """Mark the end tokens as special. Only those are left out of a reply's text, which its graders and readers get."""
    added = tokenizer.added_tokens_decoder
    for index in template_tokens(tokenizer).ends:
        if not added[index].special:
            added[index].special = True
            tokenizer.add_tokens([added[index]], special_tokens=True)


def _chosen_template(path: str, config: Config) -> Any:
    """The template that replaces the tokenizer's own, if any: the option's, or with images the processor's."""
    if config.data.tokenizer_chat_template or not config.data.max_images_per_prompt:
        return config.data.tokenizer_chat_template
    from transformers import ProcessorMixin

    if (base := base_of(path)) and processor_home(path) != path:
        # An adapter that was trained with another template than its base's keeps it.
        own, inherited = (stored_tokenizer(each, config).chat_template for each in (path, base))
        return own if own != inherited else _chosen_template(base, config)
    return ProcessorMixin.get_processor_dict(processor_home(path))[0].get("chat_template")


def stored_tokenizer(path: str, config: Config) -> Any:
    """The tokenizer as its files have it, whatever template the run uses. Blocking."""
    base = None if find_file(path, "tokenizer_config.json") else base_of(path)
    return stored_tokenizer(base, config) if base else _read_tokenizer(path, config)


def processor_home(path: str) -> str:
    """Where a model's processor is. An adapter that has none uses its base model's. Blocking."""
    has_own = any(find_file(path, name) for name in ("processor_config.json", "preprocessor_config.json"))
    return processor_home(base) if not has_own and (base := base_of(path)) else path


def _read_tokenizer(path: str, config: Config) -> Any:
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
    """The end tokens of the tokenizer, its chat template, and the model's config and generation config. Blocking."""
    from transformers import GenerationConfig, PreTrainedConfig

    paths = [path]
    while base := base_of(paths[-1]):  # an adapter may lie upon another, and each may add an end token
        paths.append(base)
    settings, _ = PreTrainedConfig.get_config_dict(paths[-1])
    ends = [
        tokenizer.eos_token_id,
        template_tokens(tokenizer).ends,
        (settings.get("text_config") or {}).get("eos_token_id"),
        settings.get("eos_token_id"),
    ]
    for each in paths:
        with suppress(OSError):  # a generation config is optional
            ends.append(GenerationConfig.from_pretrained(each).eos_token_id)
    return frozenset(token for end in ends if end is not None for token in ([end] if isinstance(end, int) else end))


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
