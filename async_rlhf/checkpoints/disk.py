"""File operations that survive a power cut, and plain words for their failures."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from async_rlhf.errors import CheckpointError


def write_error(folder: Path, cause: BaseException) -> CheckpointError:
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
        return CheckpointError(
            f"Cannot write to {folder}: the disk is full ({cause.strerror}). Earlier checkpoints are unharmed. "
            "Free some space, lower --ckpt.max_num, or move --ckpt.path or --ckpt.output_dir to a larger disk."
        )
    return CheckpointError(
        f"Cannot write to {folder}: {cause}. "
        "--ckpt.path and --ckpt.output_dir must name writable folders that all nodes share."
    )


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise write_error(folder, error) from error


def sync(path: Path) -> None:
    """Flush a file's contents, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


def file_sizes(folder: Path) -> dict[str, int]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def matching(folder: Path, pattern: str) -> list[Path]:
    """The entries of a folder, which need not exist, whose whole name matches a regular expression."""
    return sorted(path for path in folder.iterdir() if re.fullmatch(pattern, path.name)) if folder.is_dir() else []


def scratch_path(folder: Path, purpose: str) -> Path:
    """A new hidden name in `folder`, for work in progress."""
    return folder / f".{purpose}-{uuid.uuid4().hex}"


def scratch_paths(folder: Path, purpose: str) -> list[Path]:
    return matching(folder, rf"\.{purpose}-[0-9a-f]{{32}}")


def remove(path: Path) -> None:
    """Remove a file or a folder. A link is removed, and not what it points to."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
