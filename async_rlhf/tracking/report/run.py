"""Reads a run's files in one pass each and keeps a bounded summary, whatever their length."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import yaml

from async_rlhf.config import Config
from async_rlhf.errors import OptionsError
from async_rlhf.options.base import conceal_all
from async_rlhf.options.commands import OFFLINE
from async_rlhf.options.live import JOURNAL, RATINGS
from async_rlhf.tracking import files, thumbnails, trace
from async_rlhf.tracking.health import replayed_warnings
from async_rlhf.tracking.report.charts import POINTS
from async_rlhf.tracking.series import Series
from async_rlhf.tracking.status import RunStatus, RunWarning, read_status

_MAX_METRICS = 256  # of each kind, so that many environments cannot crowd out the rest
BY_LAYER = "_expert_load/"  # in the names of metrics that each layer has, which would crowd out all others
_LARGEST = 1e150  # beyond this a chart's arithmetic overflows


@dataclass(frozen=True)
class Excerpt:
    """A sample, shortened for the page."""

    step: int
    reward: float | None  # a row of a data set has none
    prompt: str
    response: str
    label: str
    truncated: bool
    thumbnails: tuple[str, ...]  # data URLs


@dataclass
class RecordedRun:
    """A bounded summary of a run's files."""

    folder: Path
    total_steps: int | None
    options: dict[str, Any]  # by dotted name
    config: Config | None
    status: RunStatus
    step: int = 0
    series: dict[str, Series] = field(default_factory=dict)
    latest: dict[str, float] = field(default_factory=dict)
    busy_seconds: dict[str, float] = field(default_factory=dict)  # by group

    @property
    def algorithm(self) -> str:
        return next((name for name in OFFLINE if name == self.options.get("algo.name")), "rl")

    @property
    def is_offline(self) -> bool:
        return self.algorithm != "rl"

    @property
    def is_live(self) -> bool:
        return bool(self.options.get("live.enable")) or any((self.folder / n).exists() for n in (JOURNAL, RATINGS))

    @property
    def model(self) -> str:
        return shorten(conceal_all(self.options.get("actor.model_name_or_path")), 200)

    @property
    def method(self) -> str:
        if self.is_offline or self.is_live:
            return "live" if self.is_live else self.algorithm
        estimator = self.total_steps != 0 and self.options.get("algo.advantage.estimator")
        return f"estimator {shorten(estimator, 40)}" if estimator else ""


def holds_run(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (files.OPTIONS, files.METRICS, files.TRACE, files.STATUS))


def read_run(folder: Path) -> RecordedRun:
    if not holds_run(folder):
        raise OptionsError(
            f"{folder} holds no run: there is no {files.OPTIONS} or {files.METRICS}. Give a run's --ckpt.output_dir."
        )
    total_steps = trace.read_header(folder / files.TRACE).get("total_steps")
    run = RecordedRun(folder, total_steps, _read_options(folder), _read_config(folder), read_status(folder))
    if run.config and not run.status.updated:  # it has no status.json
        warnings = (RunWarning(step=step, text=text) for step, text in replayed_warnings(run.config, folder))
        run.status = run.status.model_copy(update={"warnings": tuple(warnings)})
    # The curves of evaluations begin before training, where metrics.jsonl has no line.
    untrained = [line for line in islice(files.read_steps(folder / files.EVALS), 1) if line["step"] == 0]
    kept: Counter[str] = Counter()
    for record in chain(untrained, files.read_steps(folder / files.METRICS)):
        run.step = record.pop("step")
        run.latest = {name: float(value) for name, value in record.items() if is_number(value)}
        for name, value in run.latest.items():
            if name not in run.series and kept[kind := _kind(name)] < _MAX_METRICS:
                kept[kind] += 1
                run.series[name] = Series(POINTS)
            if name in run.series:
                run.series[name].add(run.step, value)
                if name.startswith("busy/"):
                    group = name.removeprefix("busy/")
                    seconds = value * run.latest.get("timing/step_total", 0.0)
                    run.busy_seconds[group] = run.busy_seconds.get(group, 0.0) + seconds
    return run


def _kind(metric: str) -> str:
    if metric.startswith("env/"):
        return "environment's reward" if metric.split("/")[2:] == ["reward"] else "environment"
    if BY_LAYER in metric:
        return "layer"
    return "evaluation" if metric.startswith("eval_") else "run"


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST


def _read_options(folder: Path) -> dict[str, Any]:
    try:
        options = yaml.safe_load((folder / files.OPTIONS).read_bytes())
    except (FileNotFoundError, yaml.YAMLError):
        return {}
    return dict(flatten(options)) if isinstance(options, dict) else {}


def _read_config(folder: Path) -> Config | None:
    """The run's options, or None if this version cannot read them. The rest of the page does without."""
    try:
        # Config refuses the *** that stands for a URL's credentials, and here any stand-in will do.
        return Config(**yaml.safe_load((folder / files.OPTIONS).read_bytes().replace(b"***", b"x")))
    except (OptionsError, OSError, TypeError, yaml.YAMLError):
        return None


def flatten(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in options.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def excerpt(folder: Path, sample: Mapping[str, Any]) -> Excerpt:
    prompt, response = shorten(sample.get("prompt"), 800), shorten(sample.get("response"), 3000)
    label = shorten(sample.get("label"), 200)
    truncated, images = bool(sample.get("truncated")), tuple(thumbnails.data_urls(folder, sample))
    return Excerpt(sample["step"], sample.get("reward"), prompt, response, label, truncated, images)


def shorten(value: Any, most: int) -> str:
    """A value as text. A long one loses its middle, because answers come last."""
    text = (
        "" if value is None else value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
    )
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [… {len(text) - most:,} characters …] {text[-(most // 2) :]}"
