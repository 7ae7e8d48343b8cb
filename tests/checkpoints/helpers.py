import errno
import os
import shutil

from async_rlhf.checkpoints.manifest import RunState
from async_rlhf.checkpoints.store import CheckpointStore
from async_rlhf.config import Config


def make_config(output, options=None):
    return Config(actor={"model_name_or_path": "org/model"}, ckpt={"output_dir": str(output)}).updated(options or {})


def run_state(step, best_step=None):
    best_score = None if best_step is None else 0.8
    return RunState(step, 0.13, best_score, best_step, {"pending": [[0, 1], [0, 3]]}, {"restarts": 2})


def save(config, step, best_step=None, content="weights"):
    store = CheckpointStore(config)
    staging = store.begin(step)
    write(staging, {"actor/rank0.bin": content})
    return store.commit(staging, run_state(step, best_step))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read(folder):
    files = (
        path for path in folder.rglob("*") if path.is_file() and not path.name.startswith((".async_rlhf", ".gitignore"))
    )
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def no_space(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def crash_points(monkeypatch, folder, action):
    """Copies of `folder` as it stood before each of the action's renames and removals, and at its end."""
    copies = []

    def snapshot():
        copies.append(shutil.copytree(folder, folder.with_name(f"crash{len(copies)}")))

    def watched(function):
        return lambda *args, **kwargs: snapshot() or function(*args, **kwargs)

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        action()
    snapshot()
    return copies
