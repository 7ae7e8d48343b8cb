"""Every use of transformers' private names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

# The attribute in which a config keeps its own attention implementation, apart from those of its nested configs.
OWN_ATTENTION = "_attn_implementation_internal"


@contextmanager
def using_attention(model: PreTrainedModel, name: str) -> Iterator[None]:
    """Inside, the model's parts for text use the attention function that is registered under `name`."""
    settings = model.config
    parts = {"": settings} | {key: part for key in settings.sub_configs if (part := getattr(settings, key, None))}
    previous = {key: part._attn_implementation for key, part in parts.items()}
    settings._attn_implementation = {key: name for key in parts if key != "vision_config"}
    try:
        yield
    finally:
        settings._attn_implementation = previous


def uses_attention_interface(model: PreTrainedModel) -> bool:
    """Whether the model's layers look their attention function up by name."""
    return model._can_set_attn_implementation()


def is_marked_recurrent(model: PreTrainedModel) -> bool:
    """Only older releases have this mark. Newer ones list recurrent layers in the config's `layer_types`."""
    return getattr(model, "_is_stateful", False)


def float32_globs(model: PreTrainedModel, dtype: torch.dtype) -> list[str]:
    """Patterns for the names of the tensors that stay in float32 when the model is loaded in `dtype`."""
    return list(model._get_dtype_plan(dtype))


def weight_conversions(model: PreTrainedModel) -> list[Any] | None:
    """The renamings and fusions that loading applied to the checkpoint, and that saving undoes."""
    return getattr(model, "_weight_conversions", None)


def set_weight_conversions(model: PreTrainedModel, conversions: Any) -> None:
    model._weight_conversions = conversions
