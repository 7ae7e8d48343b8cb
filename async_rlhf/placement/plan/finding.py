"""Finds the shape of each role's model, from a config.json on this machine. Nothing is downloaded. Blocking."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from async_rlhf.config import Config
from async_rlhf.errors import OptionsError
from async_rlhf.model_files import base_of
from async_rlhf.placement.groups import needed_roles
from async_rlhf.placement.plan.shapes import Shape
from async_rlhf.tasks import IMPORTING

logger = logging.getLogger(__name__)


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
    """Whether this machine has the config.json of every model. This imports nothing heavy."""
    sections = {config.model_section(role) for role in needed_roles(config)}
    return all(_find_config(getattr(config, section).model_name_or_path) for section in sections)


def find_shape(model: str, max_len: int = 0) -> Shape | None:
    """The shape of a model in a folder or in the hub's cache, for samples of up to `max_len` tokens."""
    if not (path := _find_config(model)):
        return None
    try:
        shape, longest_packed = _measured(path, path.read_bytes())
    except Exception as error:  # the estimate is an extra, and loading the model reports what is wrong with it
        logger.debug("No size for %s: %s", model, error)
        return None
    return replace(shape, packs=False) if max_len > (longest_packed or max_len) else shape


@lru_cache(maxsize=16)
def _measured(path: Path, content: bytes) -> tuple[Shape, int | None]:
    """`content` is only a part of the key, since a folder may get another model."""
    with IMPORTING:
        from async_rlhf.placement.plan.measuring import measure

        return measure(path)


def _find_config(model: str) -> Path | None:
    """The config.json of a model, or of an adapter's base."""
    seen = set()
    with suppress(OSError, ValueError, OptionsError):
        while model not in seen:
            seen.add(model)
            if path := _find_file(model, "config.json"):
                return path
            if adapter := _find_file(model, "adapter_config.json"):
                model = base_of(str(adapter.parent)) or model
    return None


def _find_file(model: str, name: str) -> Path | None:
    if Path(model).is_dir():
        return path if (path := Path(model, name)).is_file() else None
    from huggingface_hub import try_to_load_from_cache

    return Path(cached) if isinstance(cached := try_to_load_from_cache(model, name), str) else None
