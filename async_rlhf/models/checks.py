"""Find what is wrong with a run's models before any worker starts. No weights are read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from async_rlhf.errors import OptionsError
from async_rlhf.models.formats import Source, critic_source, reads_same_ids, reward_label
from async_rlhf.models.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from async_rlhf.config import Config


@dataclass(frozen=True, slots=True)
class ModelFacts:
    tokenizer: Any  # the policy's
    context_length: int | None  # the longest sample that the actor and the critic can read


def check_models(config: Config) -> ModelFacts:
    """Blocking. Raises OptionsError."""
    actor = Source.read(config, "actor")
    if not actor.is_causal or actor.is_classifier or actor.is_openrlhf:
        kind = "a model with a score head" if actor.is_causal else f"a {actor.settings.model_type} model"
        raise actor.refuse(f"is {kind}, which cannot generate. Name a causal language model.")
    tokenizer = load_tokenizer(actor.path, config)
    trained = [actor]

    if config.has_reward_model:
        reward = Source.read(config, "reward")
        reward_label(reward, config)
        load_tokenizer(reward.path, config)
    if config.has_critic:
        trained.append(critic := critic_source(config))
        if config.critic.model_name_or_path and critic.path != actor.path:
            _check_critic(critic, actor, tokenizer, config)
    if config.ds.tensor_parallel_size > 1:
        for source in trained:
            _check_tensor_parallel(source, config.ds.tensor_parallel_size)
    return ModelFacts(tokenizer, min(filter(None, (source.context_length for source in trained)), default=None))


def _check_critic(critic: Source, actor: Source, tokenizer: Any, config: Config) -> None:
    remedy = f"Name a causal model with the actor's tokenizer, or leave out {critic.flag}."
    if not critic.is_causal:
        raise critic.refuse(f"is not a causal model, so it cannot value each token. {remedy}")
    try:
        same = reads_same_ids(load_tokenizer(critic.path, config), tokenizer)
    except OptionsError:  # a critic needs no tokenizer of its own
        same = critic.settings.get_text_config().vocab_size == actor.settings.get_text_config().vocab_size
    if not same:
        raise critic.refuse(f"has another vocabulary than the actor. {remedy}")


def _check_tensor_parallel(source: Source, size: int) -> None:
    text = source.settings.get_text_config()
    if not text.base_model_tp_plan:
        raise source.refuse(
            f"is a {text.model_type} model, for which transformers has no tensor-parallel plan. "
            "Leave out --ds.tensor_parallel_size: the model is sharded over all ranks without it."
        )
    for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
        if isinstance(count := getattr(text, name, None), int) and count % size:
            raise source.refuse(f"has {name} {count}. Choose a --ds.tensor_parallel_size that divides it.")
