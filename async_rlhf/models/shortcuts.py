"""Decide at load whether a shortcut is right for a model: by its config first, and then by trying it."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from async_rlhf.models.attention import packed_attention
from async_rlhf.models.head import LogitTransform
from async_rlhf.models.packing import ModelInput, Pack
from async_rlhf.models.transformers_private import is_marked_recurrent


def backbone(model: PreTrainedModel) -> nn.Module:
    """The part that turns tokens into hidden states."""
    if model.get_output_embeddings() is None:
        return model
    return next((child for child in model.children() if isinstance(child, PreTrainedModel)), model.base_model)


def plain_hidden(model: PreTrainedModel, row: ModelInput, device: torch.device) -> Tensor:
    pack = Pack([row], device)
    return backbone(model)(input_ids=pack.tokens, use_cache=False).last_hidden_state[0, pack.reads]


def probe_rows(model: PreTrainedModel) -> list[ModelInput]:
    """A lone row, then a tree of three. Every way in which a pack can leak shows in the last, a branch of a branch."""
    vocabulary = model.config.get_text_config().vocab_size
    drawn = np.random.default_rng(0).integers(vocabulary // 8, vocabulary // 2, (6, 4)).tolist()
    lone, prompt, first, fork, second, third = sorted(drawn)  # as a pack orders them
    pairs = [(lone, first[:1]), (prompt, first), (prompt, fork[:2] + second[:2]), (prompt, fork[:2] + third[:2])]
    rows = [ModelInput.of_last_token(*pair) for pair in pairs]
    return [replace(row, reads=np.arange(len(row)), targets=row.tokens) for row in rows]


def looks_ahead(model: PreTrainedModel, hidden: Tensor, tolerance: float) -> bool:
    """Whether the states of the last probe row's prompt, which `hidden` starts with, change with what follows."""
    # An expert rounds otherwise when it gets other tokens, which in 16 bits can send a token to another expert.
    if any("experts" in name for name, _ in model.named_modules()):
        return False
    row = probe_rows(model)[-1]
    other = plain_hidden(model, replace(row, rest=row.rest + 1), hidden.device)[: len(row.prompt)]
    return bool(other.isfinite().all()) and not _close(other, hidden[: len(row.prompt)], tolerance)


def ruled_out_by_config(model: PreTrainedModel, max_len: int) -> str | None:
    """Why the model cannot be packed, for reasons that a short trial would miss."""
    text = model.config.get_text_config()
    if others := set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {min(others)} layers"
    if is_marked_recurrent(model) or getattr(text, "attention_chunk_size", None):
        return "it has recurrent layers or chunked attention"
    if not model.is_backend_compatible():
        return "it does not use transformers' attention interface"
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and max_len > rope.get("original_max_position_embeddings", 0):
        return "its rotary embedding changes with the longest sample in a batch"
    return None


def packing_fault(model: PreTrainedModel, expected: Tensor, tolerance: float) -> str | None:
    """Why a pack does not give the `expected` hidden states for the last probe row."""
    pack = Pack(probe_rows(model), expected.device)
    try:
        with packed_attention(model):
            output = backbone(model)(input_ids=pack.tokens, position_ids=pack.positions, use_cache=False, pack=pack)
    except (NotImplementedError, TypeError, ValueError) as error:
        return str(error)
    text = model.config.get_text_config()
    window = getattr(text, "sliding_window", None)
    slides = window and "sliding_attention" in (getattr(text, "layer_types", None) or ["sliding_attention"])
    if slides and window not in pack.layouts:
        return "it applies its sliding window through a mask"
    if not _close(output.last_hidden_state[0, pack.reads[-len(expected) :]], expected, tolerance):
        return "a trial pack gave other numbers than its samples alone"
    return None


def head_fault(model: PreTrainedModel, hidden: Tensor, tolerance: float) -> str | None:
    """Why the model's logits are not its LogitTransform of a linear head on `hidden`, the last probe row's states."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        return "its output head is no plain linear layer"
    # The head's output is replaced by a ramp, because a cap shows only on large logits.
    ramp = torch.linspace(-60, 60, head.out_features, device=hidden.device).repeat(1, len(hidden), 1)
    inputs: list[Tensor] = []

    def replace(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        inputs.append(args[0][0])
        return ramp.clone()

    with head.register_forward_hook(replace):
        logits = model(input_ids=Pack(probe_rows(model)[-1:], hidden.device).tokens, use_cache=False).logits
    if len(inputs) != 1 or not _close(inputs[0], hidden, tolerance):
        return "it changes the hidden states before its output head"
    if logits.shape != ramp.shape or not torch.allclose(
        logits.float(), LogitTransform.of(model.config).apply_(ramp), 1e-4, 1e-4
    ):
        return "it changes its logits in an unknown way"
    return None


def _close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    if actual.shape != expected.shape:
        return False
    errors = (actual - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)
    return bool(errors.mean() < tolerance)
