"""Sends a run's metrics to TensorBoard and Weights & Biases. A dashboard that fails is dropped with a warning."""

import importlib.util
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL
from typing import Any, Protocol

from async_rlhf.config import Config
from async_rlhf.errors import OptionsError
from async_rlhf.options.base import conceal_all
from async_rlhf.processes.parent import BlockingChild
from async_rlhf.tracking import files

logger = logging.getLogger(__name__)

_RELAY = "async_rlhf.tracking.wandb_relay:main"
_SEND_TIMEOUT = 30.0
_FINISH_TIMEOUT = 30.0
_SHORTEST_KEY = 40


class _Dashboard(Protocol):
    """A service that shows a run's metrics."""

    def log(self, step: int, values: Mapping[str, float]) -> None: ...
    def rewind(self, step: int) -> None: ...
    def close(self) -> None: ...


class _TensorBoard:
    """The TensorBoard dashboard. It writes the event file directly, which needs neither torch nor a thread."""

    def __init__(self, config: Config, run_id: str) -> None:
        run = config.logger.wandb.run_name or Path(config.ckpt.output_dir).resolve().name
        folder = Path(config.logger.tensorboard_dir or "", run).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{run_id}"
        self._write(file_version="brain.Event:2")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._write(step=step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in values.items()]})

    def rewind(self, step: int) -> None:
        # Readers discard what they have from this step on.
        self._write(step=step + 1, session_log={"status": "START"})

    def close(self) -> None:
        """No file stays open."""

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


class _Wandb:
    """The W&B dashboard. It feeds wandb_relay.py, which says why W&B gets a process of its own."""

    def __init__(self, config: Config, run_id: str) -> None:
        options = config.logger.wandb
        key = options.key.get_secret_value() if options.key else ""
        # OpenRLHF's scripts pass a placeholder such as "True" to mean the saved login.
        api_key = key if len(key) >= _SHORTEST_KEY else None
        folder = Path(config.ckpt.output_dir).resolve()
        run = {
            "id": run_id,
            "entity": options.org,
            "project": options.project,
            "group": options.group,
            "name": options.run_name or folder.name,
            "dir": os.environ.get("WANDB_DIR", str(folder)),
            "config": conceal_all(config.to_dict()),
        }
        self._child = BlockingChild(_RELAY, api_key, run, timeout=_SEND_TIMEOUT, stdout=DEVNULL, stderr=DEVNULL)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        try:
            self._child.send({"train/global_step": step, **values})
        except ConnectionError:
            self.close()  # which raises the cause
            raise

    def rewind(self, step: int) -> None:
        """W&B keeps its history, so repeated steps show twice."""

    def close(self) -> None:
        with closing(self._child):
            self._child.hang_up()
            ending = self._child.process.end(_FINISH_TIMEOUT)
            try:
                cause = self._child.receive()
            except EOFError:
                cause = f"its process {ending} before the upload was done, and `wandb sync` can send the rest"
        if cause:
            raise RuntimeError(cause)


def _wanted(config: Config) -> dict[str, tuple[str, Callable[[Config, str], _Dashboard]]]:
    """Each dashboard that the options ask for, by the name of its package and extra."""
    wanted: dict[str, tuple[str, Callable[[Config, str], _Dashboard]]] = {}
    if config.logger.tensorboard_dir:
        wanted["tensorboard"] = ("--logger.tensorboard_dir", _TensorBoard)
    # Only the key asks for an upload. Scripts name a run without it, since TensorBoard takes that name too.
    if config.logger.wandb.key:
        wanted["wandb"] = ("--logger.wandb.key", _Wandb)
    return wanted


def check_dashboards(config: Config) -> None:
    """Refuse options that ask for a dashboard whose package is missing. This imports neither."""
    for package, (flag, _) in _wanted(config).items():
        spec = importlib.util.find_spec(package)
        # A mere folder of logs with that name passes for a package, but has no origin.
        if spec is None or spec.origin is None:
            raise OptionsError(
                f"{flag} needs the {package} package. Install the extra, with pip install '.[{package}]' "
                "in the project's folder, or leave the option out."
            )


class Dashboards:
    """All of a run's dashboards. No method raises."""

    def __init__(self, config: Config, run_id: str, resume_step: int) -> None:
        self._every = config.logger.logging_steps
        self._open: dict[str, _Dashboard] = {}
        for name, (_, build) in _wanted(config).items():
            with self._guard(name):
                self._open[name] = build(config, run_id)
        self.rewind(resume_step)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        # Evaluations are rare, so thinning spares them.
        values = {
            f"{'eval' if name.startswith('eval_') else 'train'}/{name}": value
            for name, value in metrics.items()
            if name.startswith("eval_") or step % self._every == 0
        }
        for name, dashboard in list(self._open.items()):
            with self._guard(name):
                if finite := {tag: float(x) for tag, x in values.items() if x is not None and math.isfinite(x)}:
                    dashboard.log(step, finite)

    def rewind(self, step: int) -> None:
        for name, dashboard in list(self._open.items()):
            with self._guard(name):
                dashboard.rewind(step)

    def close(self) -> None:
        for name in list(self._open):
            with self._guard(name):
                self._open.pop(name).close()

    @contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logger.warning("Logging to %s failed and is now off: %s. %s has every step.", name, error, files.METRICS)
            if failed := self._open.pop(name, None):
                with suppress(Exception):
                    failed.close()
