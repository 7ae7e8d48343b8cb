"""Writes a run's options, metrics, samples, evaluations and trace, and feeds its dashboards."""

import errno
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from async_rlhf.config import Config
from async_rlhf.errors import CheckpointError
from async_rlhf.tracking import files, thumbnails
from async_rlhf.tracking.dashboards import Dashboards
from async_rlhf.tracking.trace import TraceFile
from async_rlhf.types import Span


class Recorder:
    """Writes the records in a run's folder.

    Every method blocks, and may be called from any thread. No file stays open between calls.
    `resume_step` is the last step that counts as done, or 0 for a fresh run. Anything later is removed.
    """

    def __init__(self, config: Config, *, resume_step: int, total_steps: int | None) -> None:
        self._folder = Path(config.ckpt.output_dir).absolute()
        self._step, self._resumes = resume_step, config.ckpt.load_enable
        self.evaluated: int | None = None  # the step of the last whole evaluation
        self.redact: Callable[[Sequence[Mapping[str, Any]]], Sequence[Mapping[str, Any]]] = list  # a step's samples
        self._lock = threading.Lock()
        self._torn: str | None = None  # the file of a failed write, until what that left has been removed
        self._traced: object = None  # the last spans that were written
        with self._writing():
            self._folder.mkdir(parents=True, exist_ok=True)
            for name in (files.OPTIONS, files.METRICS, files.EVALS, files.TRACE):
                files.remove_drafts(self._folder / name)
            with files.replacing(self._folder / files.OPTIONS) as file:
                yaml.safe_dump(_saved_options(config), file, sort_keys=False, allow_unicode=True, encoding="utf-8")
            if resume_step and not (self._folder / files.EVALS).exists():
                self._recover_evaluations()
            self._cut_back(resume_step or -1)
            self._trace = TraceFile(
                self._folder / files.TRACE, keep_through=resume_step or None, total_steps=total_steps
            )
        self._dashboards = Dashboards(config, self._trace.run_id, resume_step or -1)

    def record(
        self, step: int, metrics: Mapping[str, float], samples: Sequence[Mapping[str, Any]], spans: Iterable[Span]
    ) -> None:
        """Add a step. The metrics go last, so whoever sees a step's line finds its samples and spans too.

        After a failure, the same call may be made again.
        """
        with self._writing():
            if spans is not self._traced:
                self._trace.append(spans, step)
                self._traced = spans
            if samples:
                self._append(files.SAMPLES, step, self._with_digests(self.redact(samples)))
            self._append(files.METRICS, step, [metrics])
            self._step = step
            self._dashboards.log(step, metrics)

    def add_eval_samples(self, step: int, samples: Sequence[Mapping[str, Any]]) -> None:
        """Add a part of an evaluation. It counts only once `record_evaluation` has followed."""
        with self._writing():
            if samples:
                self._append(files.EVAL_SAMPLES, step, self._with_digests(samples))

    def record_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        """Complete an evaluation. If its step has been recorded already, that step's line gains the metrics."""
        with self._writing():
            if step == self._step:
                if step and (self._folder / files.METRICS).exists():
                    files.amend_last(self._folder / files.METRICS, metrics)
                self._dashboards.log(step, metrics)
            self._append(files.EVALS, step, [metrics])
            self.evaluated = step

    def rewind(self, step: int) -> None:
        """Forget everything after `step`, because the run has rolled back to it."""
        with self._writing():
            self._cut_back(step)
            self._trace.rewind(step)
            self._step = step
            self._dashboards.rewind(step)

    def between_writes(self, work: Callable[[], None]) -> None:
        """Run `work`, which changes the records too, while this writes nothing."""
        with self._lock:
            work()

    def close(self, spans: Sequence[Span] = ()) -> None:
        """Add the spans that came after the last step, and finish the dashboards."""
        with self._writing():
            try:
                self._drop_unfinished_evaluation()
                if spans:
                    self._trace.append(spans, self._step)
            finally:
                self._dashboards.close()

    def _with_digests(self, samples: Sequence[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
        return (thumbnails.with_digests(self._folder, sample) for sample in samples)

    def _append(self, name: str, step: int, records: Iterable[Mapping[str, Any]]) -> None:
        path = self._folder / name
        try:
            with files.open_to_write(path, "ab", private=name in files.PRIVATE) as file:
                # `step` comes first, and a metric of that name cannot replace it.
                file.writelines(files.encode({"step": step, **record} | {"step": step}) for record in records)
        except OSError:
            self._torn = name
            self._mend()
            raise

    def _mend(self) -> None:
        """Remove what a failed write has left. The step's evaluation stays if its other records failed."""
        if self._torn in (files.SAMPLES, files.METRICS):
            for name in (files.SAMPLES, files.METRICS):
                files.cut_back(self._folder / name, self._step)
        elif self._torn:
            self._cut_back(self._step)
        self._torn = None

    def _cut_back(self, step: int) -> None:
        for name in (files.METRICS, files.SAMPLES, files.EVALS):
            files.cut_back(self._folder / name, step)
        self.evaluated = max((line["step"] for line in files.read_steps(self._folder / files.EVALS)), default=None)
        self._drop_unfinished_evaluation()

    def _drop_unfinished_evaluation(self) -> None:
        files.cut_back(self._folder / files.EVAL_SAMPLES, -1 if self.evaluated is None else self.evaluated)

    def _recover_evaluations(self) -> None:
        """Make evals.jsonl from metrics.jsonl, where earlier releases kept their evaluations."""
        with files.replacing(self._folder / files.EVALS) as file:
            for line in files.read_steps(self._folder / files.METRICS):
                if "eval_reward_failures" in line:
                    file.write(files.encode({k: v for k, v in line.items() if k == "step" or k.startswith("eval_")}))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._lock:
            try:
                self._mend()
                yield
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    advice = "the disk is full. Free some space"
                    advice += "" if self._resumes else " and go on with --ckpt.load_enable"
                else:
                    advice = f"{error}. Check --ckpt.output_dir"
                raise CheckpointError(f"Cannot write the run's records in {self._folder}: {advice}.") from error


def _saved_options(config: Config) -> dict[str, Any]:
    # --ckpt.overwrite was meant for this run, and not for one that is started from its run.yaml.
    return config.updated({"ckpt.overwrite": False}).to_dict()
