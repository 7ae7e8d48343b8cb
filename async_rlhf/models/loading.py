"""Load a pretrained model. With several ranks, each reads only its own share of the blocks."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    PreTrainedModel,
)
from transformers.utils import logging as transformers_logging

from async_rlhf.config import Config
from async_rlhf.models.formats import Source
from async_rlhf.models.ranks import Ranks
from async_rlhf.models.tokenizer import first_line


def named_blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The repeated layers: the unit of loading, sharding and gradient checkpointing."""
    for name, child in module.named_children():
        if not isinstance(module, nn.ModuleList):
            yield from named_blocks(child, f"{prefix}{name}.")
        elif next(child.parameters(), None) is not None:
            yield prefix + name, child


def load_policy(source: Source, config: Config, ranks: Ranks, dtype: torch.dtype) -> PreTrainedModel:
    return _load(MODEL_FOR_CAUSAL_LM_MAPPING[type(source.settings)], source, config, ranks, dtype)


def load_backbone(
    source: Source, config: Config, ranks: Ranks, dtype: torch.dtype, head: str | None
) -> PreTrainedModel:
    """The model without its output head, and with the linear `head` that the checkpoint holds beside it."""
    return _load(MODEL_MAPPING[type(source.settings)], source, config, ranks, dtype, head)


def load_classifier(source: Source, config: Config, ranks: Ranks, dtype: torch.dtype) -> PreTrainedModel:
    return _load(MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(source.settings)], source, config, ranks, dtype)


def _load(
    architecture: Any,
    source: Source,
    config: Config,
    ranks: Ranks,
    dtype: torch.dtype,
    head: str | None = None,
) -> PreTrainedModel:
    """The model on the CPU. Block i is loaded by rank i % ranks.size, and is on the meta device on the others."""
    settings = source.settings
    if architecture.config_class is settings.sub_configs.get("text_config"):  # the text part of a multimodal model
        settings = settings.get_text_config()
    left_out: dict[str, nn.Module] = {}

    def build(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        architecture.__init__(model, *args, **kwargs)
        if head:
            model.add_module(head, nn.Linear(hidden_width(model), source.outputs, bias=False))
        for number, (name, block) in enumerate(list(named_blocks(model))):
            if number % ranks.size != ranks.rank:
                left_out[name] = block
                model.set_submodule(name, nn.Identity())

    # transformers looks up how to read a checkpoint by the class's name and module.
    loader: Any = type(
        architecture.__name__, (architecture,), {"__init__": build, "__module__": architecture.__module__}
    )
    try:
        with _quietly():
            model, report = loader.from_pretrained(
                source.path,
                config=deepcopy(settings),
                dtype=dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # to name them below
                **_kernels(source, config),
            )
    except (OSError, SafetensorError) as error:
        raise source.refuse(f"cannot be loaded: {first_line(error)} Check that its weight files are whole.") from error
    if missing := sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}):
        remedy = "--ds.value_head_prefix names the head" if f"{head}.weight" in missing else "Name a trained model"
        raise source.refuse(f"has no fitting weights for {', '.join(missing[:3])}, which would be random. {remedy}.")
    model.__class__ = architecture
    for name, block in left_out.items():
        model.set_submodule(name, block)
    return model.eval()


def hidden_width(model: PreTrainedModel) -> int:
    text = model.config.get_text_config()
    return getattr(text, "word_embed_proj_dim", text.hidden_size)


def _kernels(source: Source, config: Config) -> dict[str, str]:
    """The kernels of the model's own, unpacked computation."""
    text = source.settings.get_text_config()
    attention = "eager" if getattr(text, "attn_logit_softcapping", None) else None  # sdpa drops the cap in silence
    experts = config.ds.experts_implementation if hasattr(text, "num_experts_per_tok") else None
    kernels = {"attn_implementation": attention, "experts_implementation": experts}
    return {name: kernel for name, kernel in kernels.items() if kernel}


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers would draw a progress bar, and list all weights that are left out on purpose."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    hook = transformers_logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(hook)
        transformers_logging.set_verbosity(verbosity)
