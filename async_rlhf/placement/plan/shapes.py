"""The size of a model, worked out from its config.json alone."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from async_rlhf.config import Config
from async_rlhf.placement.groups import needed_roles
from async_rlhf.placement.plan.blocks import LEARNED_POSITIONS, Block, Sizes, read_blocks
from async_rlhf.placement.plan.towers import Tower

logger = logging.getLogger(__name__)

# Their attention does not go through transformers' interface. So it holds all of its scores at once.
_EAGER = ("bloom", "codegen", "gpt_neo", "gptj", "mpt", "xglm")
# The trial at load has the last word. These are the families that are known to fail it.
_UNPACKED = (*_EAGER, "falcon", "phimoe", "mamba", "mamba2", "falcon_mamba", "jamba", "recurrent_gemma", "rwkv")
# A config.json leaves out what equals its text model's default.
_DEFAULTS = {"gemma3_text": {"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}}


@dataclass(frozen=True)
class Shape:
    kind: str  # transformers' model type of its text model
    hidden: int
    vocabulary: int
    blocks: tuple[Block, ...]
    embedding_parameters: int
    head_parameters: int  # 0 for a head that is tied to the embedding
    vision: Tower
    audio: Tower  # it may be loaded, but is never used
    packs: bool  # whether a micro-batch may hold several samples, and be split over ranks
    eager: bool  # whether attention holds a score for each pair of a sample's tokens
    context: int | None

    @property
    def block_parameters(self) -> int:
        return sum(block.parameters for block in self.blocks)

    @property
    def tower_parameters(self) -> int:
        return self.vision.parameters + self.audio.parameters

    @property
    def text_parameters(self) -> int:
        return self.embedding_parameters + self.block_parameters + self.head_parameters

    @property
    def parameters(self) -> int:
        return self.text_parameters + self.tower_parameters

    @property
    def largest_tensor(self) -> int:
        return max(self.embedding_parameters, *(block.largest_tensor for block in self.blocks))

    @classmethod
    def of(cls, model: Mapping[str, Any], max_len: int = 0) -> "Shape":
        """Raises ValueError for a config that does not look like a transformer's."""
        given = {**model, **(model.get("text_config") or {})}
        text = Sizes(_DEFAULTS.get(given.get("model_type", ""), {}) | given)
        blocks, vocabulary = read_blocks(text), text.size("vocab_size")
        context = text.size("max_position_embeddings", "n_positions", default=0)
        positions = context if text.kind in LEARNED_POSITIONS else 0
        per_layer = text.size("hidden_size_per_layer_input", default=0) * len(blocks)
        per_layer *= text.size("vocab_size_per_layer_input", default=vocabulary) + text.hidden
        return cls(
            kind=text.kind,
            hidden=text.hidden,
            vocabulary=vocabulary,
            blocks=blocks,
            embedding_parameters=text.hidden * (vocabulary + positions) + per_layer,
            head_parameters=0 if text.get("tie_word_embeddings", True) else vocabulary * text.hidden,
            vision=Tower.of(Sizes(model), "vision_config"),
            audio=Tower.of(Sizes(model), "audio_config"),
            packs=text.kind not in _UNPACKED and not _changes_rotation(text, max_len),
            eager=text.kind in _EAGER or bool(text.get("attn_logit_softcapping")),
            context=context or None,
        )


def _changes_rotation(text: Sizes, max_len: int) -> bool:
    """LongRoPE rotates all tokens of a batch otherwise once one lies past the original context."""
    rope = Sizes(text | (text.get("rope_parameters") or text.get("rope_scaling") or {}))
    is_long = rope.get("rope_type", rope.get("type")) in ("longrope", "su")
    return is_long and max_len > rope.size("original_max_position_embeddings", default=0)


def role_shapes(config: Config) -> dict[str, Shape | None]:
    """The shape of each role's model, or None where its config is not at hand."""
    find = partial(find_shape, max_len=config.data.max_len)
    actor = find(config.actor.model_name_or_path)
    reward_path = config.reward.model_name_or_path if config.has_reward_model else None
    reward = find(reward_path) if reward_path else None
    if config.has_critic and config.critic.model_name_or_path:
        critic = find(config.critic.model_name_or_path)
    else:  # equal vocabularies stand in for equal tokenizers here
        critic = reward if actor and reward and reward.vocabulary == actor.vocabulary else actor
    shapes = {"actor": actor, "rollout": actor, "serve": actor, "critic": critic, "reward": reward}
    for role in set(needed_roles(config)) - set(shapes):
        shapes[role] = find(getattr(config, config.model_section(role)).model_name_or_path)
    return shapes


def models_at_hand(config: Config) -> bool:
    shapes = role_shapes(config)
    return all(shapes[role] for role in needed_roles(config))


def find_shape(model: str, max_len: int = 0) -> Shape | None:
    """Look in the folder `model` or in the hub's cache. Nothing is downloaded. An adapter has its base's shape."""
    try:
        seen = {model}
        while not (path := _find_file(model, "config.json")):
            if not (adapter := _find_file(model, "adapter_config.json")):
                raise FileNotFoundError("it has no config.json")
            if (model := json.loads(adapter.read_bytes())["base_model_name_or_path"]) in seen:
                raise ValueError("it is its own base")
            seen.add(model)
        return Shape.of(json.loads(path.read_bytes()), max_len)
    except Exception as error:  # the estimate is an extra, and loading the model reports what is wrong with it
        logger.debug("No size for %s: %s", model, error)
        return None


def _find_file(model: str, name: str) -> Path | None:
    if Path(model).is_dir():
        return path if (path := Path(model, name)).is_file() else None
    from huggingface_hub import try_to_load_from_cache

    return Path(cached) if isinstance(cached := try_to_load_from_cache(model, name), str) else None
