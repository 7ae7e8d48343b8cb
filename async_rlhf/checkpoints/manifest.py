"""The JSON file that makes a folder a checkpoint: its format version, the driver's state, and its files' sizes."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from async_rlhf.errors import CheckpointError, FolderError

FORMAT = 1
MANIFEST = "manifest.json"


@dataclass(frozen=True, slots=True)
class RunState:
    """What the driver needs to go on after a step. Models, optimizers and schedules are with the roles."""

    step: int
    kl_coef: float
    best_score: float | None
    best_step: int | None
    data: dict[str, Any]  # the batch source's position, and the scales of the rewards
    counters: dict[str, int]
    best_metric: str | None = None  # what `best_score` measures; older checkpoints do not say


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A checkpoint's folder, and the driver's state in it."""

    path: Path
    state: RunState


class DamagedCheckpointError(CheckpointError):
    """The error for an incomplete checkpoint. An earlier one may still be whole."""


class Meaning(BaseModel):
    """What gives a run's data its meaning. All but the options are digests."""

    options: dict[str, dict[str, Any]]  # that turn rows into tokens, by environment and flag; "" is the whole run
    vocabulary: str
    chat_template: str
    weights: dict[str, dict[str, str]]  # of local starting models, by flag and file


class Manifest(BaseModel):
    """The contents of a checkpoint's manifest.json."""

    format: int = FORMAT
    state: RunState
    options: dict[str, Any]  # only those that a resumed run must agree with, so never a secret
    model_folders: dict[str, str]  # for options that name a local model, its absolute path
    files: dict[str, int]  # sizes in bytes, by path within the checkpoint
    decided: dict[str, Any] | None = None  # the values that the run chose for options that it was not given
    template: dict[str, Any] = {}  # how its prompts were written, as an export records it
    run: str | None = None  # its id
    meaning: Meaning | None = None
    rolling: bool = False  # it goes as soon as there is a newer one

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(json.dumps(self.model_dump(), indent=2) + "\n", encoding="utf-8")


def has_tensors(folder: Path) -> bool:
    """Whether this is a checkpoint with weights. Other programs write a manifest.json too."""
    return (folder / "actor/index.json").exists()


def read_manifest(folder: Path) -> Manifest:
    """The manifest of a checkpoint whose files are all there at their full size."""
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        if fields["format"] > FORMAT:
            raise FolderError(
                f"The checkpoint {folder} has format {fields['format']}, and this version of async_rlhf reads "
                f"format {FORMAT}. Upgrade async_rlhf, or choose another --ckpt.path."
            )
        manifest = Manifest.model_validate(fields)
        for name, expected in manifest.files.items():
            if (size := (folder / name).stat().st_size) != expected:
                raise _damaged(folder, f"{name} has {size:,} bytes instead of {expected:,}")
    except FileNotFoundError as error:
        raise _damaged(folder, f"{os.path.relpath(error.filename, folder)} is missing") from error
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(folder, f"{MANIFEST} is cut off or malformed") from error
    except OSError as error:  # no proof of damage, so no reason to fall back or to delete
        raise CheckpointError(f"Cannot read the checkpoint {folder}: {error}.") from error
    return manifest


def _damaged(folder: Path, fault: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"The checkpoint {folder} is damaged: {fault}.")


def json_digest(value: object) -> str:
    """How a vocabulary or a chat template is stored, to be compared later."""
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).hexdigest()
