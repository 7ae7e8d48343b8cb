"""A run's right to its folders: no two runs write to one, and no earlier work is lost unasked. All of it blocks."""

import json
from contextlib import ExitStack, suppress
from itertools import count, product
from operator import attrgetter
from pathlib import Path

from filelock import FileLock, Timeout

from async_rlhf.checkpoints import disk, versions
from async_rlhf.checkpoints.export import discard, discard_stale, has_weights, model_files, publish, stage
from async_rlhf.checkpoints.manifest import MANIFEST
from async_rlhf.checkpoints.store import CheckpointStore, refuse_deepspeed
from async_rlhf.config import Config
from async_rlhf.config.root import listed_environments
from async_rlhf.errors import CheckpointError
from async_rlhf.options.tree import OPTIONS

__all__ = ["Claim", "check", "claim", "discard", "publish", "stage", "unused", "with_bases"]

_LOCK = ".async_rlhf.lock"
# Not run.log, which may be open already, nor run.yaml, which may be this run's --config and is rewritten anyway.
_RECORDS = ("metrics.jsonl", "samples.jsonl", "evals.jsonl", "eval_samples.jsonl", "trace.json", "report.html")
_THUMBNAILS = "sample_thumbnails"
_JOURNAL = "journal.sqlite"
_LIVE = (versions.FOLDER, "ratings.json", f"{_JOURNAL}-wal", f"{_JOURNAL}-shm", _JOURNAL)
_MODELS = tuple(name for name in OPTIONS if name.endswith(".model_name_or_path"))
_DATA = ("data.prompt_dataset", "eval.dataset")


class Claim:
    """Locks that the operating system holds, and so gives up by itself when the process dies."""

    def __init__(self, locks: ExitStack) -> None:
        self._locks = locks

    def release(self) -> None:
        """Any thread may call this, also more than once."""
        self._locks.close()


def claim(config: Config) -> Claim:
    """Lock the run's folders. Unless the run resumes, remove the files of the one that it replaces."""
    output = Path(config.ckpt.output_dir)
    folders = dict.fromkeys([output.resolve(), config.checkpoint_dir.resolve()])
    with ExitStack() as locks, disk.writing(output):
        if not any((folder / _LOCK).exists() for folder in folders):
            check(config)  # no run is live here, and a refusal should leave no lock file in somebody's folder
        for folder in folders:
            locks.callback(_lock(folder).release)
        check(config)
        for folder in folders:
            discard_stale(folder)
        if not _resumes(config):
            _remove_earlier_run(config)
        return Claim(locks.pop_all())


def check(config: Config) -> None:
    """Raise a CheckpointError if the run may not use its folders as they are. This changes nothing."""
    output = Path(config.ckpt.output_dir)
    with disk.writing(output):
        for flag, folder in (("ckpt.output_dir", output), ("ckpt.path", config.checkpoint_dir)):
            if blocker := next((path for path in (folder, *folder.parents) if path.is_file()), None):
                raise CheckpointError(f"--{flag} must be a folder, but {blocker} is a file.")
        _protect_inputs(config)
        if not CheckpointStore(config).checkpoints():
            refuse_deepspeed(config.checkpoint_dir)
            if config.ckpt.load_enable and config.ckpt.path is None:
                refuse_deepspeed(output / "checkpoints_ppo_ray")  # where OpenRLHF's defaults put it
        if not config.ckpt.overwrite:
            _protect_earlier_work(config)


def unused(output: Path, purpose: str = "eval") -> Path:
    """A folder for work that is no training run: `output`, or a new one in it if it holds a run, a model or records."""
    taken = (*_RECORDS, "run.yaml", "checkpoints", MANIFEST, _LOCK)
    if not any((output / name).exists() for name in taken) and not model_files(output):
        return output
    return next(path for number in count(1) if not (path := output / f"{purpose}-{number}").exists())


def with_bases(name: str) -> list[Path]:
    """Where a model or a data set is, and for an adapter also the models that it is merged into."""
    paths: list[Path] = []
    with suppress(OSError, ValueError, KeyError, TypeError):  # it is no adapter, or loading it will say what is wrong
        while (path := Path(name).resolve()) not in paths:
            paths.append(path)
            name = json.loads((path / "adapter_config.json").read_bytes())["base_model_name_or_path"]
    return paths


def _lock(folder: Path) -> FileLock:
    lock = FileLock(folder / _LOCK, timeout=0, thread_local=False)
    with disk.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise CheckpointError(
                f"Another run is writing to {folder}. Stop it, or choose another --ckpt.output_dir and --ckpt.path."
            ) from None
    return lock


def _resumes(config: Config) -> bool:
    return config.ckpt.load_enable and bool(CheckpointStore(config).checkpoints())


def _was_live(output: Path) -> bool:
    return (output / _JOURNAL).exists() or versions.exist(output)


def _exported(output: Path) -> list[Path]:
    return model_files(output) + [output / name for name in ("adapter", "critic") if has_weights(output / name)]


def _protect_inputs(config: Config) -> None:
    """The run reads its models again after a restart and on resume, so it may never replace them."""
    output, store = Path(config.ckpt.output_dir).resolve(), CheckpointStore(config)
    own = [output / name for name in (*_RECORDS, "adapter", "critic")] + store.checkpoints() + store.exports()
    own = [path.resolve() for path in own]
    environments = [each.config for each in listed_environments(config)] if config.environments else [config]
    for options, flag in (*product([config], _MODELS), *product(environments, _DATA)):
        for name in filter(None, (attrgetter(flag)(options) or "").split(",")):
            sources = [source for source in with_bases(name.strip()) if source.exists()]
            if (flag in _MODELS and output in sources) or any(s.is_relative_to(path) for s in sources for path in own):
                raise CheckpointError(
                    f"--{flag} reads {name}, which this run's own output would replace. "
                    "Copy it elsewhere, or choose another --ckpt.output_dir and --ckpt.path."
                )


def _protect_earlier_work(config: Config) -> None:
    output, store = Path(config.ckpt.output_dir), CheckpointStore(config)
    exported = _exported(output)
    if exported and not (output / "run.yaml").exists():
        raise CheckpointError(
            f"{output} holds a model that is not from a run ({exported[0].name}). "
            "Choose another --ckpt.output_dir, or add --ckpt.overwrite to replace it."
        )
    if config.ckpt.load_enable:
        if versions.exist(output) and not store.checkpoints():
            raise CheckpointError(
                f"{output} holds the versions of a live run, and {config.checkpoint_dir} has no checkpoint to resume "
                f"from. Restore it or correct --ckpt.path. Or remove {output / versions.FOLDER}, to start from the "
                "first model and train on the journal's ratings again."
            )
        if exported and not store.checkpoints():
            raise CheckpointError(
                f"{output} holds the model of a finished run, and {config.checkpoint_dir} has no checkpoint to resume "
                "from. Choose another --ckpt.output_dir, or add --ckpt.overwrite to start afresh and replace it."
            )
        return
    # A run that died before its first step left these empty, and nothing else worth keeping.
    has_steps = any(path.stat().st_size for path in disk.matching(output, r"(metrics|samples)\.jsonl"))
    remedies = "Add --ckpt.load_enable to resume it or --ckpt.overwrite to replace it"
    if exported or has_steps or _was_live(output):
        raise CheckpointError(f"{output} holds another run. {remedies}, or choose another --ckpt.output_dir.")
    if store.checkpoints() or store.exports():
        flag = "ckpt.output_dir" if config.ckpt.path is None else "ckpt.path"
        raise CheckpointError(f"{config.checkpoint_dir} holds another run. {remedies}, or choose another --{flag}.")


def _remove_earlier_run(config: Config) -> None:
    output = Path(config.ckpt.output_dir)
    had_run = (output / "run.yaml").exists()
    paths = [output / name for name in (_THUMBNAILS, *_RECORDS) if had_run or (output / "metrics.jsonl").exists()]
    if config.ckpt.overwrite:
        CheckpointStore(config).clear()
        if _was_live(output):
            paths += [output / name for name in _LIVE]
        if had_run:  # any other model stays until this run has one to put in its place
            paths += _exported(output)
    for path in paths:
        disk.remove(path)
