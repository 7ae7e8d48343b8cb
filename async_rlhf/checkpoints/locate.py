"""Finds the weights in a folder that a user names, for the commands that read a run without resuming it. Blocking."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from async_rlhf.checkpoints.export import has_weights
from async_rlhf.checkpoints.manifest import MANIFEST, read_manifest
from async_rlhf.checkpoints.store import CheckpointStore, refuse_deepspeed
from async_rlhf.config import Config
from async_rlhf.config.yaml_file import read_options
from async_rlhf.errors import CheckpointError

_MODEL = "actor.model_name_or_path"
_SHAPING = (
    *("algo.name", "data.tokenizer_chat_template", "ds.value_head_prefix"),
    *("ds.lora.rank", "ds.lora.alpha", "ds.lora.target_modules"),
    *("data.max_images_per_prompt", "data.processor_kwargs", "actor.freeze_visual_encoder"),
)


@dataclass(frozen=True)
class SavedPolicy:
    """The actor in a checkpoint. Its config, its tokenizer and its frozen weights are those of `base`."""

    path: Path
    base: str
    options: dict[str, Any]  # that build the same actor from `base`
    averaged: bool  # its run exports a moving average
    template: dict[str, Any]  # how its prompts were written
    scale: dict[str, float] = field(default_factory=dict)  # a reward model's mean and std

    def __str__(self) -> str:
        return f"{'the moving average in ' * self.averaged}{self.path}, trained from {self.base}"


def find_policy(folder: Path, base: str | None = None) -> SavedPolicy | None:
    """The checkpoint that the folder is, or the newest in it. None if it is a model or an adapter, or has neither."""
    if not folder.is_dir() or has_weights(folder):
        return None
    refuse_deepspeed(folder)
    is_checkpoint = (folder / MANIFEST).exists() or (folder / "actor/index.json").exists()
    if not (path := folder if is_checkpoint else _newest(folder)):
        return None
    manifest = read_manifest(path)
    if not manifest.files:
        raise CheckpointError(
            f"{path} was saved with --ckpt.disable_ds, so it holds no weights. "
            f"If the run had --ckpt.save_hf, its model is {path}_hf."
        )
    saved = manifest.options
    base = base or _find_base(path, saved[_MODEL], manifest.model_folders.get(_MODEL))
    options = {_MODEL: base} | {flag: saved[flag] for flag in _SHAPING if flag in saved}
    scale = manifest.state.data.get("reward_scale", {})
    return SavedPolicy(path, base, options, saved["train.enable_ema"], manifest.template, scale)


def _newest(folder: Path) -> Path | None:
    elsewhere = read_options(folder / "run.yaml").get("ckpt.path") if (folder / "run.yaml").is_file() else None
    for place in filter(None, (folder, folder / "checkpoints", elsewhere)):
        if checkpoint := CheckpointStore(Config(**{_MODEL: "none", "ckpt.path": str(place)})).latest():
            return checkpoint.path
    return None


def _find_base(checkpoint: Path, name: str, folder: str | None) -> str:
    """A local model is where it was, or has moved together with the run."""
    if folder is None:
        return name
    for candidate in (Path(folder), *(parent / name for parent in checkpoint.absolute().parents), Path(name)):
        if has_weights(candidate):
            return str(candidate)
    raise CheckpointError(
        f"{checkpoint} was trained from the model in {folder}, which is gone, and needs its config and tokenizer. "
        f"Say where it is now, with async-rlhf export {checkpoint} OUT --base MODEL."
    )
