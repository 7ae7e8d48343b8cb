"""Makes a run's folder, a checkpoint or a live run usable wherever the options name a model. Blocking."""

import hashlib
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from async_rlhf.checkpoints import disk
from async_rlhf.checkpoints.export import discard, has_weights
from async_rlhf.checkpoints.store import CheckpointStore
from async_rlhf.config import Config
from async_rlhf.options.tree import MODEL_OPTIONS, OPTIONS
from async_rlhf.run.folder.contents import STARTING_MODELS, RunFolder
from async_rlhf.run.folder.weights import SavedPolicy, find_weights
from async_rlhf.tasks import IMPORTING
from async_rlhf.text.trained_template import with_template

logger = logging.getLogger(__name__)

_ACTOR, _CHAT_TEMPLATE = "actor.model_name_or_path", "data.tokenizer_chat_template"


def with_starting_models(config: Config, into: Path | None = None, flags: Sequence[str] = MODEL_OPTIONS) -> Config:
    """The options, with a folder that loads for each model that is named by a checkpoint or a run's folder.

    Those are converted, by default into the output folder. They stay there, since a restart and a resume read them
    again, while the run that they came from may go on and remove its checkpoints.
    """
    into = (into or Path(config.ckpt.output_dir, STARTING_MODELS)).absolute()
    resumes = config.ckpt.load_enable and CheckpointStore(config).checkpoints()
    earlier = RunFolder(config.ckpt.output_dir).options() if resumes else {}
    names = {flag: name for flag in flags if (name := OPTIONS[flag].value(config))}
    found = {
        flag: _as_at_the_start(name, earlier.get(flag), into) or _loadable(name, into) for flag, name in names.items()
    }
    changes = {flag: str(found[flag]) for flag, name in names.items() if found[flag] != Path(name)}
    return config.updated(changes) if changes else config


def with_models_of(config: Config, named: Config) -> Config:
    """The options with the models as the user has `named` them."""
    names = {flag: OPTIONS[flag].value(named) for flag in MODEL_OPTIONS}
    changes = {flag: name for flag, name in names.items() if name != OPTIONS[flag].value(config)}
    return config.updated(changes) if changes else config


def without_converting(config: Config) -> Config:
    """The options with each checkpoint replaced by its base, which has its shape. It writes nothing."""
    for flag in MODEL_OPTIONS:
        if name := OPTIONS[flag].value(config):
            if isinstance(found := find_weights(Path(name)), SavedPolicy):
                config = reading_as(config, found) if flag == _ACTOR else config.updated({flag: found.base})
            elif found != Path(name):
                config = config.updated({flag: str(found)})
    return config


def reading_as(config: Config, saved: SavedPolicy) -> Config:
    """The options that read rows as this actor does, with the tokenizer and the context of its base."""
    own = config.data.tokenizer_chat_template or saved.options.get(_CHAT_TEMPLATE)
    return with_template(config, saved.template).updated({_ACTOR: saved.base, _CHAT_TEMPLATE: own})


def _as_at_the_start(name: str, earlier: str | None, into: Path) -> Path | None:
    """What a resumed run has loaded for this name before, whatever the name stands for by now."""
    if not earlier or Path(earlier).resolve() != Path(name).resolve():
        return None
    copies = disk.matching(into, rf"{re.escape(_stem(earlier))}-[0-9a-f]+")
    return next((path for path in (*copies, Path(name)) if has_weights(path)), None)


def _loadable(name: str, into: Path) -> Path:
    if not isinstance(saved := find_weights(folder := Path(name)), SavedPolicy):
        return saved
    target = into / f"{_stem(name)}-{_digest(saved.origin, saved.path.stat().st_mtime_ns)}"
    if not has_weights(target):
        logger.info("%s stands for %s. Converting it to %s.", folder, saved, target)
        with IMPORTING:
            from async_rlhf.run.conversion import convert
        scratch = disk.scratch_path(into, "export")
        try:
            convert(saved, scratch)
            with disk.writing(into):  # an adapter is small, and the next one can include it
                (scratch / "adapter" if has_weights(scratch / "adapter") else scratch).rename(target)
        finally:
            discard(scratch)
    return target


def _stem(name: str) -> str:
    return f"{Path(name).resolve().name}-{_digest(name)}"


def _digest(*values: object) -> str:
    return hashlib.blake2b(ascii(values).encode(), digest_size=4).hexdigest()
