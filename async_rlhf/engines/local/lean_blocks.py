"""The blocks of Llama and its closest relatives, with fewer operators and less Python for the same numbers.

A small model spends a quarter of a decoding step between its products, and on a GPU each operator is a kernel.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from async_rlhf.engines.local.attention import DecodeStep, Kernel, MaskRule
from async_rlhf.models.io.nf4 import packed_weights
from async_rlhf.models.torch_private import has_forward_hooks

# By class, since no short trial shows a clamp, or a scale that sets in at a far position.
FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_MODULES = {f"transformers.models.{family}.modeling_{family}" for family in FAMILIES}


class LeanBlock:
    """A block's forward in a `DecodeStep`.

    It looks up each layer's forward as it goes, so packed weights and adapters apply as in the block's own.
    """

    def __init__(self, block: Any) -> None:
        attention, mlp = block.self_attn, block.mlp
        self._own = partial(type(block).forward, block)
        self._norms = block.input_layernorm, block.post_attention_layernorm
        self._attention = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
        self._head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()
        self._channels, self._kernel = attention.head_dim, Kernel(attention.scaling, None, None)
        self._mlp = mlp
        is_dense = hasattr(mlp, "gate_proj") and _is_stock(mlp)
        self._dense = (mlp.gate_proj, mlp.act_fn, mlp.up_proj, mlp.down_proj) if is_dense else ()
        bypassed = [*self._norms, *attention.modules(), *(mlp.modules() if self._dense else ())]
        self.misses_hooks = any(map(has_forward_hooks, bypassed))

    def __call__(self, hidden: Tensor, **given: Any) -> Tensor:
        step: DecodeStep | None = given.get("rollout_step")
        if step is None or step.two_way:  # the block is a tower's, or an image's tokens see ahead
            return self._own(hidden, **given)
        if step.rotations is None:
            step.rotations = _rotations(*given["position_embeddings"])
        first, second = self._norms
        hidden = hidden + self._attend(first.forward(hidden), given["attention_mask"], step, *step.rotations)
        x = second.forward(hidden)
        if not self._dense:
            return hidden + self._mlp(x)
        gate, activation, up, down = self._dense
        return hidden + down.forward(activation.forward(gate.forward(x)).mul_(up.forward(x)))

    def _attend(self, x: Tensor, rule: MaskRule, step: DecodeStep, cos: Tensor, sin: Tensor) -> Tensor:
        to_query, to_key, to_value, to_output = self._attention
        tokens, channels = x.shape[1], self._channels
        query, key, value = to_query.forward(x), to_key.forward(x), to_value.forward(x).view(tokens, -1, channels)
        heads = query.shape[2] // channels, key.shape[2] // channels
        if self._head_norms:
            query = self._head_norms[0].forward(query.view(1, tokens, -1, channels))
            key = self._head_norms[1].forward(key.view(1, tokens, -1, channels))
        halves = torch.cat((query, key), 2).view(tokens, -1, 2, channels // 2)
        query, key = (halves * cos).add_(halves.flip(2) * sin).view(tokens, -1, channels).split_with_sizes(heads, 1)
        return to_output.forward(step.attend(query, key, value, rule, self._kernel).reshape(1, tokens, -1))


def lean_blocks(model: nn.Module) -> Iterator[tuple[nn.Module, LeanBlock]]:
    """Those of the model's blocks that have a lean forward, each with it. One in 4 bits unpacks them in its own."""
    for block in model.modules():
        attention = getattr(block, "self_attn", None)
        if attention and _is_stock(block) and _is_stock(attention) and not packed_weights(block):
            lean = LeanBlock(block)
            if not lean.misses_hooks:
                yield block, lean


def _is_stock(module: nn.Module) -> bool:
    """Whether it computes what its family does. Remote code may put its own class or forward in a known block."""
    own = getattr(getattr(module.forward, "func", module.forward), "__module__", None) or ""
    is_known = {type(module).__module__, type(module).forward.__module__} <= _MODULES
    return is_known and (own in _MODULES or own.startswith("async_rlhf."))


def _rotations(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The factors of a head's two halves and of those swapped, as [token, 1, half, channel]."""
    cos, sin = (each.view(each.shape[1], 1, 2, -1) for each in (cos, sin))
    return cos, torch.cat((-sin[:, :, :1], sin[:, :, 1:]), 2)
