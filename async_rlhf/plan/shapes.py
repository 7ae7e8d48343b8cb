"""The size of a model, worked out from its config.json alone."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from async_rlhf.config import Config
from async_rlhf.config.groups import needed_roles

logger = logging.getLogger(__name__)

# These have learned positions and two matrices in their feed-forward block. Later models rotate and have three.
_LEARNED_POSITIONS = ("gpt2", "gpt_neo", "gpt_bigcode", "opt", "bert", "distilbert", "roberta", "xlm-roberta")
_UNGATED = (*_LEARNED_POSITIONS, "gpt_neox", "gptj", "bloom", "falcon", "phi", "starcoder2", "deberta", "deberta-v2")


@dataclass(frozen=True)
class Shape:
    hidden: int
    layers: int
    vocabulary: int
    query_width: int  # heads x head size
    key_width: int  # key-value heads x head size
    inner_width: int  # of the feed-forward blocks that one token passes through
    layer_parameters: int
    embedding_parameters: int
    tied: bool

    @property
    def body_parameters(self) -> int:
        return self.embedding_parameters + self.layers * self.layer_parameters

    @property
    def parameters(self) -> int:
        """With the output head, which a critic and a reward model lack."""
        return self.body_parameters + (0 if self.tied else self.vocabulary * self.hidden)

    def adapter_parameters(self, rank: int) -> int:
        """Of LoRA on every linear layer."""
        widths = 7 * self.hidden + 2 * self.query_width + 2 * self.key_width + 3 * self.inner_width
        return self.layers * rank * widths

    @classmethod
    def of(cls, model: Mapping[str, Any]) -> "Shape":
        """Raises ValueError for a config that does not look like a transformer's."""
        text = {**model, **(model.get("text_config") or {})}

        def size(*names: str, default: int | None = None) -> int:
            value = next((text[name] for name in names if text.get(name)), default)
            if not isinstance(value, int) or value < 0:
                raise ValueError(f"it has no {names[0]}")
            return value

        hidden = size("hidden_size", "n_embd", "dim", "d_model")
        heads = size("num_attention_heads", "n_head", "n_heads", "num_heads")
        head_size = size("head_dim", default=hidden // heads)
        query, key = heads * head_size, size("num_key_value_heads", default=heads) * head_size
        inner = active = size("intermediate_size", "n_inner", "hidden_dim", "ffn_dim", default=4 * hidden)
        if experts := size("num_local_experts", "num_experts", "n_routed_experts", default=0):
            expert = size("moe_intermediate_size", default=inner)
            shared = size("shared_expert_intermediate_size", default=expert * size("n_shared_experts", default=0))
            inner, active = experts * expert + shared, size("num_experts_per_tok", default=2) * expert + shared

        kind, vocabulary = text.get("model_type"), size("vocab_size")
        positions = size("max_position_embeddings", "n_positions", default=0) if kind in _LEARNED_POSITIONS else 0
        return cls(
            hidden=hidden,
            layers=size("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
            vocabulary=vocabulary,
            query_width=query,
            key_width=key,
            inner_width=active,
            layer_parameters=hidden * (2 * query + 2 * key + (2 if kind in _UNGATED else 3) * inner),
            embedding_parameters=hidden * (vocabulary + positions),
            tied=bool(text.get("tie_word_embeddings", True)),
        )


def role_shapes(config: Config) -> dict[str, Shape | None]:
    """The shape of each role's model, or None where its config is not at hand."""
    actor = find_shape(config.actor.model_name_or_path)
    reward_path = config.reward.model_name_or_path if config.has_reward_model else None
    reward = find_shape(reward_path) if reward_path else None
    if config.has_critic and config.critic.model_name_or_path:
        critic = find_shape(config.critic.model_name_or_path)
    else:  # equal vocabularies stand in for equal tokenizers here
        critic = reward if actor and reward and reward.vocabulary == actor.vocabulary else actor
    return {"actor": actor, "ref": actor, "rollout": actor, "critic": critic, "reward": reward}


def models_at_hand(config: Config) -> bool:
    shapes = role_shapes(config)
    return all(shapes[role] for role in needed_roles(config))


def find_shape(model: str) -> Shape | None:
    """Look in the folder `model` or in the hub's cache. Nothing is downloaded."""
    try:
        path = Path(model, "config.json") if Path(model).is_dir() else _from_cache(model)
        return Shape.of(json.loads(path.read_bytes()))
    except Exception as error:  # the estimate is an extra, and loading the model reports what is wrong with it
        logger.debug("No size for %s: %s", model, error)
        return None


def _from_cache(name: str) -> Path:
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
        raise FileNotFoundError("it is not in the cache")
    return Path(cached)
