"""Which parts of a multimodal model are for text, and which are its towers for images and audio."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel


def text_model(model: PreTrainedModel) -> nn.Module:
    """The part that turns embeddings into hidden states."""
    return (_text_parts(model) or [model])[-1]


def tower_parameters(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    """Those that text never reaches, by name: the towers, and the projectors that follow them."""
    if model.config.get_text_config() is model.config or not (parts := _text_parts(model)):
        return {}
    used = nn.ModuleList(filter(None, [*parts, model.get_input_embeddings(), model.get_output_embeddings()]))
    for_text = set(used.parameters())
    return {name: parameter for name, parameter in model.named_parameters() if parameter not in for_text}


@contextmanager
def reaching_tower(model: PreTrainedModel) -> Iterator[None]:
    """Inside, a forward gives the tower's trained weights a gradient of zero, besides any from its images.

    FSDP needs every rank to have the same gradients. One rank does the same, so that its updates are equal.
    """
    trained = [each for each in tower_parameters(model).values() if each.requires_grad and torch.is_grad_enabled()]

    def reach(_: nn.Module, args: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        embeddings = given["inputs_embeds"]
        nothing = torch.cat([each.flatten()[:0].to(embeddings.dtype) for each in trained]).sum()
        return args, given | {"inputs_embeds": embeddings + nothing}

    with text_model(model).register_forward_pre_hook(reach, with_kwargs=True) if trained else nullcontext():
        yield


def _text_parts(model: PreTrainedModel) -> list[nn.Module]:
    text = model.config.get_text_config()
    return [part for part in model.modules() if isinstance(part, PreTrainedModel) and part.config is text]
