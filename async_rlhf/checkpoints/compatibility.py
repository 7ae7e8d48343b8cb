"""Which options a resumed run must share with its checkpoint. All others may change."""

from operator import attrgetter
from pathlib import Path
from typing import Any

from async_rlhf.algorithms import algorithm_of
from async_rlhf.checkpoints.manifest import Checkpoint, read_manifest
from async_rlhf.config import Config
from async_rlhf.errors import CheckpointError

_ESTIMATOR = "algo.advantage.estimator"
_BEST_METRIC = "ckpt.best_metric_key"
_IMAGES = "data.max_images_per_prompt"
_LORA_TARGETS = "ds.lora.target_modules"


def binding_options(config: Config) -> dict[str, Any]:
    """The options that give the saved tensors and numbers their shape and meaning, by flag."""
    trained = algorithm_of(config).trained_roles
    flags = [f"{role}.{option}" for role in trained for option in ("model_name_or_path", "optim")]
    flags += ["algo.name", "ds.lora.rank", "train.enable_ema", "train.seed", _ESTIMATOR, _BEST_METRIC]
    if config.uses_lora:
        flags += ["ds.lora.alpha", _LORA_TARGETS]
    if config.has_critic:
        flags.append("reward.normalize_enable")
    if config.algo.name == "rm":
        flags.append("ds.value_head_prefix")
    if config.data.tokenizer_chat_template:  # it is exported with the weights
        flags.append("data.tokenizer_chat_template")
    if config.data.max_images_per_prompt:
        flags += [_IMAGES, "actor.freeze_visual_encoder", "data.processor_kwargs"]
    options = {flag: attrgetter(flag)(config) for flag in flags}
    if config.has_critic and config.critic.model_name_or_path is None:  # it starts from the reward model, if any
        options["reward.model_name_or_path"] = config.reward.model_name_or_path if config.has_reward_model else None
    if (targets := options.get(_LORA_TARGETS)) is not None:
        options[_LORA_TARGETS] = [targets] if isinstance(targets, str) else sorted(targets)
    return options


def model_folders(options: dict[str, Any]) -> dict[str, str]:
    """Where the local models among these options really are, so that a path may be spelt another way."""
    names = {flag: name for flag, name in options.items() if flag.endswith("model_name_or_path") and name}
    return {flag: str(Path(name).resolve()) for flag, name in names.items() if Path(name).is_dir()}


def check_resumable(checkpoint: Checkpoint, config: Config) -> None:
    """Raise a CheckpointError that names every option which contradicts the checkpoint."""
    manifest = read_manifest(checkpoint.path)
    if not manifest.files:
        raise CheckpointError(
            f"Cannot resume from {checkpoint.path}: it was saved with --ckpt.disable_ds, so it holds no training "
            "state. Start a new run from an exported model, or use --ckpt.overwrite in place of --ckpt.load_enable."
        )
    saved, given = {"algo.name": "rl", _IMAGES: 0} | manifest.options, {_IMAGES: 0} | binding_options(config)
    free = {flag for flag, folder in model_folders(given).items() if manifest.model_folders.get(flag) == folder}
    if ("critic.optim" in saved) == config.has_critic:  # estimators differ in state only by having a critic
        free.add(_ESTIMATOR)
    if saved[_IMAGES] and given[_IMAGES]:  # only whether there are any decides what is trained
        free.add(_IMAGES)
    if checkpoint.state.best_score is None:
        free.add(_BEST_METRIC)
    # An option that only one side has depends on another one, which then differs and is named.
    conflicts = [
        f"  --{flag} is {value!r}, but was {saved[flag]!r}"
        + (" (one needs a critic and the other does not)" if flag == _ESTIMATOR else "")
        for flag, value in given.items()
        if flag in saved and flag not in free and value != saved[flag]
    ]
    if conflicts:
        remedy = "Restore these options, or start a new run with another --ckpt.output_dir and --ckpt.path."
        raise CheckpointError("\n".join([f"Cannot resume from {checkpoint.path}:", *conflicts, remedy]))
