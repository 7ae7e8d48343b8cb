"""Reads a run's files in one pass each and keeps a bounded summary, whatever their length."""

import heapq
import json
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import yaml

from async_rlhf.errors import OptionsError
from async_rlhf.tracking import files, thumbnails, trace
from async_rlhf.tracking.series import Series

_POINTS = 240
_MAX_METRICS = 256  # of each kind, so that many environments cannot crowd out the rest
_SAMPLES_SHOWN = 5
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
    step: int = 0
    series: dict[str, Series] = field(default_factory=dict)
    latest: dict[str, float] = field(default_factory=dict)
    busy_seconds: dict[str, float] = field(default_factory=dict)  # by group
    samples: dict[str, list[Excerpt]] = field(default_factory=dict)  # by heading


def read_run(folder: Path) -> RecordedRun:
    if not any((folder / name).is_file() for name in (files.OPTIONS, files.METRICS, files.TRACE)):
        raise OptionsError(
            f"{folder} holds no run: there is no {files.OPTIONS} or {files.METRICS}. Give a run's --ckpt.output_dir."
        )
    run = RecordedRun(folder, trace.read_header(folder / files.TRACE).get("total_steps"), _read_options(folder))
    # The curves of evaluations begin before training, where metrics.jsonl has no line.
    untrained = [line for line in islice(files.read_steps(folder / files.EVALS), 1) if line["step"] == 0]
    kept: Counter[str] = Counter()
    for record in chain(untrained, files.read_steps(folder / files.METRICS)):
        run.step = record.pop("step")
        run.latest = {name: float(value) for name, value in record.items() if _is_number(value)}
        for name, value in run.latest.items():
            if name not in run.series and kept[kind := _kind(name)] < _MAX_METRICS:
                kept[kind] += 1
                run.series[name] = Series(_POINTS)
            if name in run.series:
                run.series[name].add(run.step, value)
                if name.startswith("busy/"):
                    group = name.removeprefix("busy/")
                    seconds = value * run.latest.get("timing/step_total", 0.0)
                    run.busy_seconds[group] = run.busy_seconds.get(group, 0.0) + seconds
    run.samples = _pick_samples(folder)
    return run


def _kind(metric: str) -> str:
    if metric.startswith("env/"):
        return "environment's reward" if metric.split("/")[2:] == ["reward"] else "environment"
    return "evaluation" if metric.startswith("eval_") else "run"


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST


def _read_options(folder: Path) -> dict[str, Any]:
    try:
        options = yaml.safe_load((folder / files.OPTIONS).read_bytes())
    except (FileNotFoundError, yaml.YAMLError):
        return {}
    return dict(flatten(options)) if isinstance(options, dict) else {}


def flatten(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in options.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _pick_samples(folder: Path) -> dict[str, list[Excerpt]]:
    """The samples to show, by heading. Among equal rewards the later one wins, since it is nearer to the end."""
    best: list[tuple[float, int, dict[str, Any]]] = []
    worst: list[tuple[float, int, dict[str, Any]]] = []
    latest: deque[dict[str, Any]] = deque(maxlen=_SAMPLES_SHOWN)
    unrated: deque[dict[str, Any]] = deque(maxlen=_SAMPLES_SHOWN + 1)  # an even number, for whole pairs
    count = 0
    for sample in files.read_samples(folder / files.SAMPLES):
        if "reward" not in sample:
            unrated.append(sample)
        elif _is_number(sample["reward"]) and ("prompt" in sample or "id" not in sample):  # or its text was erased
            count += 1
            latest.append(sample)
            for heap, key in ((best, sample["reward"]), (worst, -sample["reward"])):
                heapq.heappush(heap, (key, count, sample))
                if len(heap) > _SAMPLES_SHOWN:
                    heapq.heappop(heap)
    top = [sample for *_, sample in sorted(best, reverse=True)][: (count + 1) // 2]
    bottom = [sample for *_, sample in sorted(worst, reverse=True) if not any(sample is other for other in top)]
    picked = {"Best": top, "Worst": bottom, "Latest": list(latest)[::-1] if count > 2 * _SAMPLES_SHOWN else []}
    picked["As they were trained"] = list(unrated)
    return {heading: [excerpt(folder, sample) for sample in samples] for heading, samples in picked.items() if samples}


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
