"""Which parts of a multimodal model are for text, and which are its towers for images and sound."""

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
    heads = (child for child in model.children() if isinstance(child, nn.Linear))
    for_text = {*used.parameters(), *nn.ModuleList(heads).parameters()}
    return {name: parameter for name, parameter in model.named_parameters() if parameter not in for_text}


def _text_parts(model: PreTrainedModel) -> list[nn.Module]:
    text = model.config.get_text_config()
    return [part for part in model.modules() if isinstance(part, PreTrainedModel) and part.config is text]
