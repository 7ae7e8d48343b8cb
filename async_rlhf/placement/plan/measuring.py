"""Measures a model by building it on the meta device, which takes no memory. Importing this imports torch."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_MAPPING, AutoConfig
from transformers.pytorch_utils import Conv1D

from async_rlhf.models.compute.fused import fusable
from async_rlhf.models.io.loading import named_blocks, quietly
from async_rlhf.models.io.mixtures import mixture_of
from async_rlhf.models.io.nf4_loading import packable
from async_rlhf.models.vision.towers import text_model, tower_parameters
from async_rlhf.placement.plan.shapes import Block, Shape, Tower

# Their attention does not go through transformers' interface, so it holds all of its scores at once.
_EAGER = ("bloom", "codegen", "gpt_neo", "gptj", "mpt", "xglm")
# These families are known to fail the trial of packing, which runs when a model loads and has the last word.
_UNPACKED = (*_EAGER, "falcon", "phimoe", "mamba", "mamba2", "falcon_mamba", "jamba", "recurrent_gemma", "rwkv")
# The first that knows a config has the most parts: the towers, and the head.
_MODEL_CLASSES: tuple[Any, ...] = (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING)


def measure(config_file: Path) -> tuple[Shape, int | None]:
    """The shape of the model that a config.json describes, and the longest sample that can be packed, if limited."""
    model = _build(config_file)
    text, towers, head = model.config.get_text_config(), tower_parameters(model), model.get_output_embeddings()
    # Some list the embeddings of each layer, or norms, as they list their blocks.
    blocks = tuple(_block(block, text) for _, block in named_blocks(text_model(model)) if _matrices(block))
    own_head = 0 if head is None or head.weight is model.get_input_embeddings().weight else head.weight.numel()
    outside = _count(model.parameters()) - _count(towers.values()) - sum(block.parameters for block in blocks)
    shape = Shape(
        kind=text.model_type,
        hidden=text.hidden_size,
        vocabulary=text.vocab_size,
        blocks=blocks,
        embedding_parameters=outside - own_head,
        head_parameters=own_head,
        tower_parameters=_count(towers.values()),
        vision=_tower(model.config, _count(each for name, each in towers.items() if "audio" not in name)),
        packs=text.model_type not in _UNPACKED,
        eager=text.model_type in _EAGER or bool(_first(text, "attn_logit_softcapping")),
        context=_first(text, "max_position_embeddings") or None,
        mixture=mixture_of(model),
    )
    if not blocks:
        raise ValueError("it has no repeated layers")
    # LongRoPE rotates all tokens of a batch differently once one of them lies past the original context.
    rope = _first(text, "rope_parameters") or {}
    return shape, rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def _build(config_file: Path) -> Any:
    """Only transformers' own code runs: neither the model's, nor a kernel from the hub that its config names."""
    with quietly(), torch.device("meta"):
        settings = AutoConfig.from_pretrained(
            config_file, trust_remote_code=False, attn_implementation="eager", experts_implementation="eager"
        )
        for classes in _MODEL_CLASSES:
            if type(settings) in classes:
                return classes[type(settings)](settings)
    raise ValueError(f"transformers has no model of the type {settings.model_type}")


def _block(block: nn.Module, text: Any) -> Block:
    hidden, parts, sizes = text.hidden_size, list(block.modules())[1:], dict[str, Any]()
    attention = next((part for part in parts if "Attention" in type(part).__name__ and _matrices(part)), None)
    recurrence = next((part for part in parts if any(isinstance(each, nn.Conv1d) for each in part.children())), None)
    feed_forward, adapter_width = _matrices(block), sum(map(sum, _matrices(block).values()))
    for mixer in filter(None, (attention, recurrence)):
        feed_forward = {part: matrix for part, matrix in feed_forward.items() if part not in _matrices(mixer)}
    if attention and _first(text, "num_attention_heads"):  # RWKV's is attention only by name
        sizes |= _attention(attention, text)
    if recurrence:
        sizes["recurrent_width"] = _widest_input(_matrices(recurrence).values(), hidden)
    # The experts' matrices are stacked in tensors of three dimensions.
    if stacked := [each for name, each in block.named_parameters() if each.ndim == 3 and re.search("expert|moe", name)]:
        experts = len(stacked[0])
        adapter_width += sum(len(each) * sum(each.shape[1:]) for each in stacked)
        # Llama 4 sends every token through every expert, most with a weight of 0.
        routes = experts if text.model_type == "llama4_text" else _first(text, "num_experts_per_tok", "top_k_experts")
        sizes |= {"experts": experts, "routes": routes or 2, "expert_parameters": _count(stacked)}
        sizes["expert_width"] = _count(stacked) // (3 * experts * hidden)
    sizes["fused_norms"], sizes["fused_gate"] = fusable(block)
    largest = max(each.numel() for each in block.parameters())
    inner_width, packed = _widest_input(feed_forward.values(), hidden), _count(packable(block).values())
    return Block(_count(block.parameters()), largest, adapter_width, inner_width, packed, **sizes)


def _attention(attention: Any, text: Any) -> dict[str, int]:
    heads = _first(attention, "num_heads") or _first(attention, "config", default=text).num_attention_heads
    query = heads * _first(attention, "qk_head_dim", "head_dim", default=text.hidden_size // heads)
    if latent := _first(attention, "kv_lora_rank"):
        both, cached = query + heads * attention.v_head_dim, latent + attention.qk_rope_head_dim
    else:
        both = 2 * query // _first(attention, "num_key_value_groups", default=1)
        cached = 0 if _first(attention, "is_kv_shared_layer") else both
    return {"heads": heads, "query_width": query, "key_value_width": both, "cache_width": cached}


def _tower(settings: Any, parameters: int) -> Tower:
    if not (tower := _first(settings, "vision_config")):
        return Tower()
    merging = ("spatial_merge_size", "scale_factor", "pooling_kernel_size")
    patches = (_first(tower, *merging) or _first(settings, *merging, default=2)) ** 2
    if tokens := _first(settings, "mm_tokens_per_image"):
        patches = (tower.image_size // tower.patch_size) ** 2 // tokens
    hidden, layers = _first(tower, "embed_dim", "hidden_size"), _first(tower, "num_hidden_layers", "depth", default=12)
    return Tower(parameters, layers, hidden, _first(tower, "intermediate_size", default=4 * hidden), patches)


def _matrices(module: nn.Module) -> dict[nn.Module, tuple[int, int]]:
    """The linear layers within, each with the widths of its input and its output."""
    return {
        part: (part.nx, part.nf) if isinstance(part, Conv1D) else (part.in_features, part.out_features)
        for part in module.modules()
        if isinstance(part, Conv1D | nn.Linear)
    }


def _widest_input(matrices: Iterable[tuple[int, int]], hidden: int) -> int:
    """A part's inner width is that of the matrix which leads from it back to the hidden states."""
    return max((rows for rows, columns in matrices if columns == hidden), default=0)


def _count(parameters: Iterable[torch.Tensor]) -> int:
    return sum(each.numel() for each in parameters)


def _first(owner: Any, *names: str, default: Any = 0) -> Any:
    """The first of these attributes that is set."""
    return next(filter(None, (getattr(owner, name, None) for name in names)), default)
