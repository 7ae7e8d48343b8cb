"""A resume from the run.yaml of a folder that has been copied or moved goes on in that folder.

The file still names the original, which the resume would otherwise train on and prune. A run that does not resume keeps
the folders that the file names, so that --ckpt.overwrite never replaces a backup.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from async_rlhf.options.base import is_on


def present_folders(file: str | os.PathLike[str], values: Mapping[str, Any]) -> dict[str, str]:
    """The folder options that differ from the file's `values`, if it is the run.yaml in a run's folder."""
    file, named = Path(file).expanduser(), values.get("ckpt.output_dir")
    if file.name != "run.yaml" or not file.with_name("trace.json").is_file() or not isinstance(named, str):
        return {}
    old, new = Path(named).expanduser().resolve(), file.parent.absolute()
    if old == new.resolve():
        return {}
    folders = {"ckpt.output_dir": str(new)}
    if isinstance(path := values.get("ckpt.path"), str) and (checkpoints := Path(path).resolve()).is_relative_to(old):
        folders["ckpt.path"] = str(new / checkpoints.relative_to(old))
    return folders


def overridden(values: Mapping[str, Any], changes: Mapping[str, Any], folders: Mapping[str, str]) -> dict[str, Any]:
    """A file's `values` with the user's `changes`, and with its present `folders` if it resumes in no other."""
    follows = is_on({**values, **changes}.get("ckpt.load_enable")) and "ckpt.output_dir" not in changes
    return {**values, **(folders if follows else {}), **changes}
