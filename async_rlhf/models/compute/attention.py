"""Attention over a pack, as transformers' layers call it. No mask over the whole pack is ever built."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from async_rlhf.models.compute.attention_kernels import Scoring, attend_at_once, attend_by_segment
from async_rlhf.models.compute.attention_trial import Heads, kernel_fault
from async_rlhf.models.compute.pack import Pack
from async_rlhf.models.device import has_flash_attention
from async_rlhf.models.transformers_private import using_attention

NAME = "async_rlhf_packed"


@contextmanager
def packed_attention(model: PreTrainedModel) -> Iterator[None]:
    """Inside, the model takes a `pack` keyword. Outside it is an ordinary model, which an engine may share."""
    AttentionInterface.register(NAME, attend)
    with using_attention(model, NAME), ExitStack() as undo:
        # Llama 4 would scale each query by its index in the pack. `attend` does it by its position.
        for layer in model.modules():
            if vars(layer).get("attn_temperature_tuning"):
                vars(layer)["attn_temperature_tuning"] = False
                undo.callback(setattr, layer, "attn_temperature_tuning", True)
        yield


@torch.compiler.disable  # it follows the pack's segments, so each pack would need a graph of its own
def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    pack: Pack,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, heads, tokens, width] in, [1, tokens, heads, width] out."""
    if attention_mask is not None or any(others.get(name) is not None for name in ("position_bias", "indices")):
        raise NotImplementedError("its attention has a bias or a mask of its own")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    two_way = ("sliding_attention" if sliding_window else "full_attention") in pack.two_way
    scoring = Scoring(scale, sliding_window, _chunk(module), two_way, softcap, s_aux)
    # Under autocast, rotary embeddings leave float32.
    query, key = _tempered(module, query, pack).to(value.dtype), key.to(value.dtype)
    if not (split := pack.split):
        return _attend_whole(query, key, value, pack, scoring), None
    heads = query.shape[1]
    query, key, value = split.to_heads(query, key, value, pack.size)
    scoring = scoring._replace(sinks=None if s_aux is None else split.own_heads(s_aux))
    return split.to_tokens(_attend_whole(query, key, value, pack, scoring), heads), None


def _attend_whole(query: Tensor, key: Tensor, value: Tensor, pack: Pack, scoring: Scoring) -> Tensor:
    """Attention over all of the pack's tokens, by the fastest kernel that is right for these heads."""
    width, narrower = value.shape[-1], query.shape[-1] - value.shape[-1]
    if not scoring.cap and narrower >= 0 and has_flash_attention(query):
        variations = {"sinks": scoring.sinks is not None, "two_way": scoring.two_way}
        heads = Heads(query.shape[1], key.shape[1], query.shape[-1], query.dtype, query.device, **variations)
        if type(query) is not Tensor or not kernel_fault(heads):  # a fake tensor has no values to try it with
            if not narrower:
                return attend_at_once(query, key, value, pack, scoring)
            # Latent attention's values are narrower than its keys, and the kernel takes one width.
            return attend_at_once(query, key, F.pad(value, (0, narrower)), pack, scoring)[..., :width]
    return attend_by_segment(query, key, value, pack, scoring)


def _chunk(layer: Any) -> int | None:
    settings = getattr(layer, "config", None)
    size = getattr(settings, "attention_chunk_size", None)
    return size if size and layer.config.layer_types[layer.layer_idx] == "chunked_attention" else None


def _tempered(layer: Any, query: Tensor, pack: Pack) -> Tensor:
    """Scale the queries where a layer asks for that.

    Llama 4's layers without a rotary embedding sharpen their attention as the sequence grows.
    """
    if not getattr(getattr(layer, "config", None), "attn_temperature_tuning", False) or layer.use_rope:
        return query
    steps = torch.floor((pack.positions.float() + 1) / layer.floor_scale)
    return query * (1 + layer.attn_scale * steps.log1p())[..., None]
