"""The sizes of a model's repeated layers, from the names that transformers' configs give them."""

from dataclasses import dataclass
from typing import Any

# These have learned positions and two matrices in their feed-forward block. Later models rotate and have three.
LEARNED_POSITIONS = ("gpt2", "gpt_neo", "gpt_bigcode", "opt", "bert", "distilbert", "roberta", "xlm-roberta")
_UNGATED = (*LEARNED_POSITIONS, "gpt_neox", "gptj", "bloom", "falcon", "phi", "starcoder2", "deberta", "deberta-v2")
_GATED_QUERIES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_RECURRENT = ("linear_attention", "mamba", "conv")

Matrices = list[tuple[int, int]]


class Sizes(dict[str, Any]):
    """A config.json, or one of its parts."""

    def size(self, *names: str, default: int | None = None) -> int:
        """The first of these that is set."""
        value = next((self[name] for name in names if self.get(name)), default)
        if not isinstance(value, int) or value < 0:
            raise ValueError(f"it has no {names[0]}")
        return value

    @property
    def kind(self) -> str:
        return self.get("model_type", "")

    @property
    def hidden(self) -> int:
        return self.size("hidden_size", "n_embd", "dim", "d_model")


@dataclass(frozen=True)
class Block:
    """One layer. A width counts numbers per token."""

    linears: tuple[tuple[int, int], ...]  # the shapes of its weights, without the experts'
    heads: int = 0
    query_width: int = 0
    key_value_width: int = 0  # of the keys and the values together
    cache_width: int = 0  # what vLLM keeps of them, which latent attention compresses
    recurrent_width: int = 0  # of the values of a layer that has no attention
    inner_width: int = 0  # of the feed-forward block that every token passes through
    experts: int = 0
    routes: int = 0  # the experts that one token passes through
    expert_width: int = 0
    expert_parameters: int = 0  # of all of them

    @property
    def parameters(self) -> int:
        return sum(rows * columns for rows, columns in self.linears) + self.expert_parameters

    @property
    def largest_tensor(self) -> int:
        """All experts' gate and up projections are one tensor."""
        return max(self.expert_parameters * 2 // 3, *(rows * columns for rows, columns in self.linears))


def read_blocks(text: Sizes) -> tuple[Block, ...]:
    layers = text.size("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    blocks = []
    for number in range(layers):
        layer = _own_sizes(text, number, layers)
        mixer, widths = _recurrence(layer) if layer["layer_type"] in _RECURRENT else _attention(layer)
        feed_forward, inner_widths = _feed_forward(layer, number)
        blocks.append(Block((*mixer, *feed_forward), **widths, **inner_widths))
    return tuple(blocks)


def _own_sizes(text: Sizes, number: int, layers: int) -> Sizes:
    """The config as it holds for one layer. Gemma 4's differ, which its configs have spelt in two ways."""
    own: dict[str, Any] = {"layer_type": _layer_type(text, number)}
    if own["layer_type"] == "full_attention":
        names = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
        own |= {name: text[other] for name, other in names.items() if text.get(other)}
        own["keys_are_values"] = text.get("attention_k_eq_v")
    own |= {int(key): sizes for key, sizes in (text.get("per_layer_config") or {}).items()}.get(number, {})
    own["borrows_keys"] = number >= layers - text.size("num_kv_shared_layers", default=0)
    if own["borrows_keys"] and text.get("use_double_wide_mlp"):
        own["intermediate_size"] = 2 * text.size("intermediate_size")
    return Sizes(text | own)


def _layer_type(text: Sizes, number: int) -> str:
    if kinds := text.get("layer_types"):
        return kinds[number]
    every = text.size("full_attention_interval", default=4 if text.kind in _GATED_QUERIES else 1)
    return "linear_attention" if (number + 1) % every else "full_attention"


def _attention(text: Sizes) -> tuple[Matrices, dict[str, int]]:
    hidden, heads = text.hidden, text.size("num_attention_heads", "n_head", "n_heads", "num_heads")
    if latent := text.size("kv_lora_rank", default=0):
        rotary, values = text.size("qk_rope_head_dim"), heads * text.size("v_head_dim")
        query, rank = heads * (text.size("qk_nope_head_dim") + rotary), text.size("q_lora_rank", default=0)
        matrices = [(hidden, rank), (rank, query)] if rank else [(hidden, query)]
        matrices += [(hidden, latent + rotary), (latent, query - heads * rotary + values), (values, hidden)]
        both, cached = query + values, latent + rotary
    else:
        width = text.size("head_dim", default=hidden // heads)
        query, keys = heads * width, text.size("num_key_value_heads", default=heads) * width
        gated = 2 if text.kind in _GATED_QUERIES else 1
        projections = 0 if text["borrows_keys"] else 1 if text.get("keys_are_values") else 2
        matrices = [(hidden, gated * query), *[(hidden, keys)] * projections, (query, hidden)]
        both, cached = 2 * keys, 2 * keys if projections else 0
    return matrices, {"heads": heads, "query_width": query, "key_value_width": both, "cache_width": cached}


def _recurrence(text: Sizes) -> tuple[Matrices, dict[str, int]]:
    """A gated delta rule. Other recurrent layers are taken to be like Mamba's, which doubles the width."""
    hidden = text.hidden
    keys = text.size("linear_num_key_heads", default=0) * text.size("linear_key_head_dim", default=0)
    values = text.size("linear_num_value_heads", default=2) * text.size("linear_value_head_dim", default=hidden)
    return [(hidden, 2 * keys + values), (hidden, values), (values, hidden)], {"recurrent_width": values}


def _feed_forward(text: Sizes, number: int) -> tuple[Matrices, dict[str, int]]:
    hidden, count = text.hidden, 2 if text.kind in _UNGATED else 3
    given = text.size("intermediate_size", "n_inner", "hidden_dim", "ffn_dim", default=4 * hidden)
    experts = text.size("num_local_experts", "num_experts", "n_routed_experts", default=0)
    every = text.size("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    dense = number < text.size("first_k_dense_replace", default=0) or number in (text.get("mlp_only_layers") or ())
    if dense or not experts or (number + 1) % every:
        inner = text.size("intermediate_size_mlp", default=given)
        return [(hidden, inner)] * count, {"inner_width": inner}

    width = text.size("moe_intermediate_size", default=given)
    inner = text.size("shared_expert_intermediate_size", default=width * text.size("n_shared_experts", default=0))
    if text.kind in ("llama4_text", "gemma4_text"):  # their shared block has no size of its own
        inner = given
    # Llama 4 sends every token through every expert, most with a weight of 0.
    routes = experts if text.kind == "llama4_text" else text.size("num_experts_per_tok", "top_k_experts", default=2)
    widths = {"inner_width": inner, "experts": experts, "routes": routes, "expert_width": width}
    matrices = [(hidden, experts), *[(hidden, inner)] * (count if inner else 0)]
    return matrices, widths | {"expert_parameters": experts * 3 * hidden * width}
