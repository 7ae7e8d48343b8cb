"""Save and load one role's tensors, in its workers. Every call but `Saver.wait` is collective over the role's ranks.

A state is a nested dict whose leaves are tensors or DTensors. It loads on any number of ranks.
"""

import threading
import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from async_rlhf.checkpoints.disk import write_error
from async_rlhf.checkpoints.storage import Reader, Writer
from async_rlhf.errors import CheckpointError


class Saver:
    """Writes in the background, so that training only waits for a copy in memory."""

    def __init__(self) -> None:
        self._group: Any = None
        self._failure: Future[str | None] = Future()  # of the latest save
        self._failure.set_result(None)

    def start(self, state_dict: Mapping[str, Any], folder: str | Path) -> None:
        """Copy the state and begin to write it to `folder`, whose parent must exist."""
        self._failure.result()  # one copy in memory at a time
        if self._group is None and dist.is_initialized():
            # The writer's collectives would interleave with training's, or another Saver's, on any shared group.
            self._group = dist.new_group(backend="gloo")
        _allow_one_process()
        copy = _copy_to_cpu(state_dict)
        self._failure = Future()
        arguments = (copy, Path(folder), self._failure)
        threading.Thread(target=self._write, args=arguments, name="checkpoint-writer", daemon=True).start()

    def wait(self) -> None:
        """Return once all ranks' parts of the latest save are on disk. Any thread may call this."""
        if (failure := self._failure.result()) is not None:
            raise CheckpointError(failure)

    def _write(self, state: dict[str, Any], folder: Path, outcome: Future[str | None]) -> None:
        failure = None
        try:
            dcp.save(state, storage_writer=Writer(folder), process_group=self._group)
        except BaseException as error:  # DCP's own error is not an Exception
            failure = str(write_error(folder, _first_cause(error)))  # as text: a traceback would keep the copy alive
        state.clear()
        outcome.set_result(failure)


def load(state_dict: dict[str, Any], folder: str | Path) -> None:
    """Fill the tensors of `state_dict` in place. A tensor that is missing, or has another shape, is an error."""
    _allow_one_process()
    try:
        dcp.load(state_dict, storage_reader=Reader(Path(folder)))
    except (OSError, ValueError, dcp.CheckpointException) as error:
        cause = _first_cause(error)
        raise CheckpointError(
            f"Cannot load {folder}: {str(cause).rstrip('.')}. The checkpoint is damaged or belongs to another model. "
            "Move it away to resume from the one before it, or start afresh in another --ckpt.output_dir."
        ) from cause


def _allow_one_process() -> None:
    """DCP warns without a process group, and has no switch for that. `catch_warnings` is not thread-safe."""
    if not dist.is_initialized():
        warnings.filterwarnings("ignore", "torch.distributed is disabled.* in a single process")


def _copy_to_cpu(state: Mapping[str, Any]) -> dict[str, Any]:
    copy: dict[str, Any] = {}
    for key, value in state.items():
        if isinstance(value, Mapping):
            copy[key] = _copy_to_cpu(value)
        elif isinstance(value, Tensor):
            copy[key] = value.detach().to("cpu", copy=True)
        else:
            raise TypeError(f"A checkpoint holds only tensors, but {key!r} is a {type(value).__name__}.")
    return copy


def _first_cause(error: BaseException) -> BaseException:
    """DCP gathers the ranks' errors in one of its own, which it raises on every rank."""
    return error.failures[min(error.failures)][0] if isinstance(error, dcp.CheckpointException) else error
