"""Writes a run's options, metrics, samples and trace, and feeds its dashboards."""

import errno
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from async_rlhf.config import Config
from async_rlhf.errors import CheckpointError
from async_rlhf.samples import Span
from async_rlhf.tracking import files
from async_rlhf.tracking.dashboards import Dashboards
from async_rlhf.tracking.trace import TraceFile


class Recorder:
    """Every method blocks, and may be called from any thread. No file stays open between calls.

    `resume_step` is the last step that counts as done, or 0 for a fresh run. Anything later is removed.
    """

    def __init__(self, config: Config, *, resume_step: int, total_steps: int | None) -> None:
        self._folder = Path(config.ckpt.output_dir).absolute()
        self._step = resume_step
        self._lock = threading.Lock()
        with self._writing():
            self._folder.mkdir(parents=True, exist_ok=True)
            files.remove_drafts(self._folder / files.OPTIONS)
            files.remove_drafts(self._folder / files.TRACE)
            with files.replacing(self._folder / files.OPTIONS) as file:
                # Leave to overwrite was given for this run, and not for whichever is started from its run.yaml.
                options = config.updated({"ckpt.overwrite": False}).to_dict()
                yaml.safe_dump(options, file, sort_keys=False, allow_unicode=True, encoding="utf-8")
            self._cut_back(resume_step or -1)
            self._trace = TraceFile(
                self._folder / files.TRACE, keep_through=resume_step or None, total_steps=total_steps
            )
        self._dashboards = Dashboards(config, self._trace.run_id, resume_step)

    def record(
        self, step: int, metrics: Mapping[str, float], samples: Sequence[Mapping[str, Any]], spans: Iterable[Span]
    ) -> None:
        """Add a step. The metrics go last, so whoever sees a step's line finds its samples and spans too."""
        with self._writing():
            self._trace.append(spans, step)
            if samples:
                self._append(files.SAMPLES, step, samples)
            self._append(files.METRICS, step, [metrics])
            self._step = step
            self._dashboards.log(step, metrics)

    def rewind(self, step: int) -> None:
        """Forget everything after `step`, because the run has rolled back to it."""
        with self._writing():
            self._cut_back(step)
            self._trace.rewind(step)
            self._step = step
            self._dashboards.rewind(step)

    def close(self, spans: Sequence[Span] = ()) -> None:
        """Add the spans that came after the last step, and finish the dashboards."""
        with self._writing():
            try:
                if spans:
                    self._trace.append(spans, self._step)
            finally:
                self._dashboards.close()

    def _append(self, name: str, step: int, records: Iterable[Mapping[str, Any]]) -> None:
        path = self._folder / name
        try:
            with path.open("ab") as file:
                # `step` comes first, and a metric of that name cannot replace it.
                file.writelines(files.encode({"step": step, **record} | {"step": step}) for record in records)
        except OSError:
            self._cut_back(self._step)
            raise

    def _cut_back(self, step: int) -> None:
        files.cut_back(self._folder / files.METRICS, step)
        files.cut_back(self._folder / files.SAMPLES, step)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    advice = "the disk is full. Free some space and go on with --ckpt.load_enable"
                else:
                    advice = f"{error}. Check --ckpt.output_dir"
                raise CheckpointError(f"Cannot write the run's records in {self._folder}: {advice}.") from error
