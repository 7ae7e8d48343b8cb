"""Find what is wrong with a run's models before any worker starts. No weights are read."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from async_rlhf.algorithms import algorithm_of
from async_rlhf.errors import OptionsError
from async_rlhf.models.io.formats import ModelFiles, critic_files, judges_images, reward_label
from async_rlhf.placement.mixtures import check_expert_split
from async_rlhf.text.template_tokens import template_tokens
from async_rlhf.text.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from async_rlhf.config import Config

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ModelFacts:
    """What the driver needs to know of a run's models: their tokenizer, and how much they can read."""

    tokenizer: Any  # the policy's
    context_length: int | None  # the longest sample that every model which scores tokens can read
    vocabulary_size: int  # the embedding rows that every model which reads the actor's tokens has


def check_models(config: Config, *, weights: bool = True) -> ModelFacts:
    """Raise OptionsError for a model that the run cannot use. Blocking.

    Without `weights`, a folder needs only its config and its tokenizer.
    """
    trains_rewards = algorithm_of(config).roles["actor"].output == "reward"
    actor = _read_backbone(config) if trains_rewards else _read_policy(config, "actor")
    tokenizer = load_tokenizer(actor.path, config)
    readers, judges = [actor], []  # the first read the actor's tokens, and the others its text
    by_role = {"actor": actor}

    if config.has_reward_model:
        judges.append(reward := ModelFiles.read(config, "reward"))
        by_role["reward"] = reward
        reward_label(reward, config)
        reward.normalisation(config)
        load_tokenizer(reward.path, config)
    if config.has_critic:
        readers.append(critic := critic_files(config))
        by_role["critic"] = critic
        critic.normalisation(config)
        if config.critic.model_name_or_path and critic.path != actor.path:
            _check_critic(critic, actor, tokenizer, config)
    for role, spec in algorithm_of(config).roles.items():
        if spec.output == "log_probs" and config.model_section(role) != "actor":
            readers.append(policy := _read_policy(config, role))
            _check_vocabulary(policy, actor, tokenizer, config, exact=True)
            by_role[role] = policy
        elif spec.output == "log_probs":
            by_role[role] = actor
    smallest = min(readers, key=lambda files: files.vocabulary_size)
    _check_rows(smallest, tokenizer)
    for files in (*readers, *judges) if weights else ():
        files.require_weights()
    if config.ds.tensor_parallel_size > 1:
        for files in readers:
            _check_tensor_parallel(files, config.ds.tensor_parallel_size)
    if config.ds.expert_parallel_size > 1:
        from async_rlhf.models.io.mixtures import read_mixture  # it imports the models' code

        check_expert_split(config, {role: read_mixture(files) for role, files in by_role.items()})
    if config.data.max_images_per_prompt:
        _check_sight(readers, judges, config)
    _say_limits(readers, judges, config)
    context_length = min(filter(None, (files.context_length for files in readers)), default=None)
    return ModelFacts(tokenizer, context_length, smallest.vocabulary_size)


def _read_policy(config: Config, role: str) -> ModelFiles:
    files = ModelFiles.read(config, role)
    if not files.is_causal or files.is_classifier or files.is_openrlhf:
        raise files.refuse(f"is {_why_no_policy(files)}. Name a causal language model.")
    return files


def _read_backbone(config: Config) -> ModelFiles:
    files = ModelFiles.read(config, "actor")
    if not files.is_causal:
        raise files.refuse(f"is {_why_no_policy(files)}. Name a causal language model, or a reward model made of one.")
    return files


def _why_no_policy(files: ModelFiles) -> str:
    kind = files.settings.model_type
    if files.is_causal:
        return "a model with a score head, which cannot generate"
    if files.settings.is_encoder_decoder:
        return f"a {kind} model, an encoder-decoder, and only decoder-only models are trained here"
    if hasattr(files.settings, "vision_config"):
        return f"a {kind} model, which needs an image or reads its prompt in both directions"
    return f"a {kind} model, which cannot generate text from left to right"


def _check_rows(files: ModelFiles, tokenizer: Any) -> None:
    """Refuse a token in use that has no row in the embedding. Many tokenizers have an unused one, such as a pad."""
    uses = {
        "the chat template writes": template_tokens(tokenizer).used,
        "the tokenizer ends a text with": {tokenizer.eos_token_id} - {None},
        "the tokenizer adds to every text": set(tokenizer.encode("")),
    }
    lacking = [(token, use) for use, tokens in uses.items() for token in tokens if token >= files.vocabulary_size]
    if lacking:
        token, use = min(lacking)
        raise files.refuse(
            f"has {files.vocabulary_size} embedding rows, and the tokenizer has {len(tokenizer)} tokens. There is no "
            f"row for {tokenizer.convert_ids_to_tokens(token)!r}, which {use}. Call "
            "model.resize_token_embeddings(len(tokenizer)) and save the model, or use the tokenizer that it came with."
        )


def _say_limits(readers: list[ModelFiles], judges: list[ModelFiles], config: Config) -> None:
    for files in {files.path: files for files in (*readers, *judges)}.values():
        if files.quantization:
            logger.warning(
                "%s is stored in %s. It is dequantised as it loads, so it takes more memory than its files, and so "
                "would an export.",
                files.path,
                files.quantization,
            )
        if (length := files.context_length) and length < config.data.max_len:
            limits = any(files.path == other.path for other in readers)
            judged = (
                "it will judge a longer text by its end" if config.data.truncate else "a longer text gets no reward"
            )
            logger.warning(
                "%s has a context of %d tokens, less than --data.max_len %d, so %s.",
                files.path,
                length,
                config.data.max_len,
                "no prompt and its reply will be longer" if limits else judged,
            )


def _check_sight(readers: list[ModelFiles], judges: list[ModelFiles], config: Config) -> None:
    from async_rlhf.models.vision.processor import TRIAL_SIZE, ImageProcessor

    seeing = [*readers, *(judge for judge in judges if judges_images(judge, config))]
    actor, *others = {files.path: files for files in seeing}.values()
    expected = ImageProcessor(config, actor).expansion(TRIAL_SIZE).ids.tolist()
    for files in others:
        if ImageProcessor(config, files).expansion(TRIAL_SIZE).ids.tolist() != expected:
            raise files.refuse("makes other tokens of an image than the actor. Name a model with its processor.")
    for judge in judges:
        if not judges_images(judge, config):
            logger.warning(
                "%s judges a sample by its text, without its images. Only a vision model with the actor's tokenizer "
                "is given them.",
                judge.path,
            )


def _remedy(files: ModelFiles) -> str:
    return f"Name a causal model with the actor's tokenizer, or leave out {files.flag}."


def _check_critic(critic: ModelFiles, actor: ModelFiles, tokenizer: Any, config: Config) -> None:
    if not critic.is_causal:
        raise critic.refuse(f"is not a causal model, so it cannot value each token. {_remedy(critic)}")
    _check_vocabulary(critic, actor, tokenizer, config, exact=False)


def _check_vocabulary(files: ModelFiles, actor: ModelFiles, tokenizer: Any, config: Config, *, exact: bool) -> None:
    """Refuse a model that cannot read the actor's ids. With `exact` it may have no others, which take probability."""
    tokens = _tokens(tokenizer)
    try:
        own = load_tokenizer(files.path, config)
    except OptionsError:  # it needs no tokenizer of its own
        if files.vocabulary_size != actor.vocabulary_size:
            raise files.refuse(
                f"has no tokenizer, and {files.vocabulary_size} embeddings where the actor has "
                f"{actor.vocabulary_size}. If it reads the actor's tokens, copy that tokenizer's files there."
            ) from None
        own = tokenizer
    differing = tokens.items() - own.get_vocab().items()
    if exact:
        differing |= _tokens(own).items() - tokenizer.get_vocab().items()
    if differing:
        token = min(differing, key=lambda entry: (entry[1], entry[0]))[0]
        raise files.refuse(f"has another vocabulary than the actor: they differ in {token!r}. {_remedy(files)}")
    if lacking := [index for index in tokens.values() if files.vocabulary_size <= index < actor.vocabulary_size]:
        token = tokenizer.convert_ids_to_tokens(min(lacking))
        raise files.refuse(f"has no embedding for the actor's token {token!r}. {_remedy(files)}")


def _tokens(tokenizer: Any) -> dict[str, int]:
    # A pad token is often added to only one of two tokenizers, and no text is made of it.
    pad = tokenizer.pad_token if tokenizer.pad_token != tokenizer.eos_token else None
    return {token: index for token, index in tokenizer.get_vocab().items() if token != pad}


def _check_tensor_parallel(files: ModelFiles, size: int) -> None:
    text = files.settings.get_text_config()
    if not text.base_model_tp_plan:
        raise files.refuse(
            f"is a {text.model_type} model, for which transformers has no tensor-parallel plan. "
            "Leave out --ds.tensor_parallel_size: the model is sharded over all ranks without it."
        )
    for layer in text.per_layer_config if text.is_heterogeneous else [text]:  # Gemma 4's layers differ in their heads
        for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
            if isinstance(count := getattr(layer, name, None), int) and count % size:
                raise files.refuse(f"has {name} {count}. Choose a --ds.tensor_parallel_size that divides it.")
