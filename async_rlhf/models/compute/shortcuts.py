"""Decide at load whether a shortcut is right for a model: by its config first, and then by trying it."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from async_rlhf.models.compute.attention import packed_attention
from async_rlhf.models.compute.head import LogitTransform
from async_rlhf.models.compute.pack import Pack
from async_rlhf.models.compute.packing import ModelInput
from async_rlhf.models.compute.recurrence import recurrent_layers
from async_rlhf.models.compute.routers import has_experts
from async_rlhf.models.parallel.ulysses import SequenceSplit
from async_rlhf.models.transformers_private import is_marked_recurrent, uses_attention_interface
from async_rlhf.models.vision.images import Vision
from async_rlhf.models.vision.processor import trial_image
from async_rlhf.text.tokenizer import first_line


def backbone(model: PreTrainedModel) -> nn.Module:
    """The part that turns tokens into hidden states."""
    if model.get_output_embeddings() is None:
        return model
    return next((child for child in model.children() if isinstance(child, PreTrainedModel)), model.base_model)


def plain_hidden(model: PreTrainedModel, row: ModelInput, device: torch.device) -> Tensor:
    pack = Pack([row], device)
    return backbone(model)(input_ids=pack.tokens, use_cache=False).last_hidden_state[0, pack.reads]


def probe_rows(model: PreTrainedModel, seed: int = 0) -> list[ModelInput]:
    """A lone row, then a tree of three. Every way in which a pack can leak shows in the last, a branch of a branch."""
    vocabulary = model.config.get_text_config().vocab_size
    drawn = np.random.default_rng(seed).integers(vocabulary // 8, vocabulary // 2, (6, 4)).tolist()
    lone, prompt, first, fork, second, third = sorted(drawn)  # as a pack orders them
    pairs = [(lone, first[:1]), (prompt, first), (prompt, fork[:2] + second[:2]), (prompt, fork[:2] + third[:2])]
    rows = [ModelInput.of_last_token(*pair) for pair in pairs]
    return [replace(row, reads=np.arange(len(row)), targets=row.tokens) for row in rows]


def looks_ahead(model: PreTrainedModel, hidden: Tensor, tolerance: float) -> bool:
    """Whether the states of the last probe row's prompt, which `hidden` starts with, change with what follows."""
    if has_experts(model):  # an expert rounds otherwise when it gets other tokens, which can reroute a token
        return False
    row = probe_rows(model)[-1]
    other = plain_hidden(model, replace(row, rest=row.rest + 1), hidden.device)[: len(row.prompt)]
    return bool(other.isfinite().all()) and not _close(other, hidden[: len(row.prompt)], tolerance)


def ruled_out_by_config(model: PreTrainedModel, max_len: int) -> str | None:
    """Why the model cannot be packed, for reasons that a short trial would miss."""
    text = model.config.get_text_config()
    recurrent = recurrent_layers(model)
    if unknown := [kind for kind, _, mixer in recurrent if mixer is None]:
        return f"it has {min(unknown)} layers"
    if is_marked_recurrent(model) and not recurrent:
        return "it has recurrent layers"
    # Hybrids and image-text models seldom declare it, since vLLM could not run them by their attention alone.
    undeclared = (recurrent or text is not model.config) and uses_attention_interface(model)
    if not (model.is_backend_compatible() or undeclared):
        return "it does not use transformers' attention interface"
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and max_len > rope.get("original_max_position_embeddings", 0):
        return "its rotary embedding changes with the longest sample in a batch"
    return None


def model_inputs(pack: Pack, vision: Vision | None = None, *, packs: bool) -> dict[str, Any]:
    """The arguments of the model's forward. Without `packs` the pack is one sample, for the model's own attention."""
    inputs: dict[str, Any] = {"input_ids": pack.tokens, "use_cache": False}
    if packs:
        return inputs | {"position_ids": pack.positions, "pack": pack}
    if vision and pack.blocks:
        types = torch.zeros_like(pack.tokens)
        for seen, own in pack.blocks:
            types[0, seen[-own:]] = 1
        inputs |= dict.fromkeys(vision.type_inputs, types)
    return inputs | {"position_ids": pack.positions} if pack.positions.dim() > 2 else inputs


def packing_fault(
    model: PreTrainedModel, expected: Tensor, tolerance: float, split: SequenceSplit | None = None, seed: int = 0
) -> str | None:
    """Why a pack does not give the `expected` hidden states for the last probe row."""
    pack = Pack(probe_rows(model, seed), expected.device, split=split)
    try:
        with packed_attention(model):
            hidden = backbone(model)(**model_inputs(pack, packs=True)).last_hidden_state[0]
    except (NotImplementedError, TypeError, ValueError, AttributeError) as error:
        return str(error)
    # These show only faintly, or only in long samples.
    text = model.config.get_text_config()
    window, chunk = (getattr(text, name, None) for name in ("sliding_window", "attention_chunk_size"))
    kinds = getattr(text, "layer_types", None) or ["sliding_attention", "chunked_attention"]
    if window and "sliding_attention" in kinds and (window, None) not in pack.layouts:
        return "it applies its sliding window through a mask"
    if chunk and "chunked_attention" in kinds and (None, chunk) not in pack.layouts:
        return "it applies its chunks through a mask"
    if recurrent_layers(model) and "sequences" not in pack.layouts:
        return "its recurrent layers are not told of the pack"
    if not _close(pack.gather(hidden[pack.reads])[-len(expected) :], expected, tolerance):
        return "a trial pack gave other numbers than its samples alone"
    return None


def image_fault(model: PreTrainedModel, vision: Vision, tolerance: float, *, packs: bool) -> str | None:
    """Why an image that is put in by index does not give the hidden states of the model's own forward."""
    processor, image = vision.processor, trial_image()
    try:
        vision.survey()
        inputs = processor.inputs(image, after=" and so on")  # the text shows whether positions go on rightly
        expected = vision.own_forward(inputs, backbone(model)).last_hidden_state[0]
        ids = inputs["input_ids"][0].numpy()
        row = ModelInput.of_last_token(ids, images=processor.locate(ids, [image]))
        pack = Pack([row], expected.device, vision)
        with vision.showing(pack.slots), packed_attention(model) if packs else nullcontext():
            actual = backbone(model)(**model_inputs(pack, vision, packs=packs)).last_hidden_state[0]
    except torch.OutOfMemoryError:
        raise
    except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
        return f"a trial raised {type(error).__name__}: {first_line(error).rstrip('.')}"
    return None if _close(actual, expected, tolerance) else "a trial gave other numbers than its own forward"


def head_fault(model: PreTrainedModel, hidden: Tensor, tolerance: float) -> str | None:
    """Why the model's logits are not its LogitTransform of a linear head on `hidden`, the last probe row's states."""
    head = model.get_output_embeddings()
    if type(getattr(head, "base_layer", head)) is not nn.Linear:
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
    # A token whose embedding is all zeros can have states that are too. Its error is measured by the others' size.
    sizes = expected.float().norm(dim=-1)
    sizes = torch.where(sizes > 0, sizes, sizes.mean().clamp(min=torch.finfo(torch.float32).tiny))
    errors = (actual - expected).float().norm(dim=-1) / sizes
    return bool(errors.mean() < tolerance)
