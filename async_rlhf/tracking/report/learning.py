"""Chooses the report's headline figures and curves."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from async_rlhf.tracking.report.charts import POINTS, Chart, build_chart
from async_rlhf.tracking.report.run import BY_LAYER, RecordedRun
from async_rlhf.tracking.report.timing import charted
from async_rlhf.tracking.text import duration, number

_ON_REWARDS = (
    *("reward", "teacher_kl", "kl", "entropy", "response_length"),
    *("policy_loss", "correction_loss", "critic_loss", "actor_grad_norm"),
)
_ON_EXAMPLES = ("loss", "accuracy", "chosen_reward", "rejected_reward", "kl", "grad_norm", "lr")
_LABELS = {
    "reward": "Reward",
    "teacher_kl": "KL from the teacher",
    "kl": "KL",
    "response_length": "Response length",
}
_OFFLINE_LABELS = {
    "eval_loss": "Held-out loss",
    "eval_accuracy": "Held-out accuracy",
    "loss": "Training loss",
    "accuracy": "Training accuracy",
}
# These are told in words instead.
_EVAL_COUNTS = re.compile(r"eval_(reward_failures|(prompts|rows)_in_training|prompts_too_long|prompts_cut)")
_LATENCIES = ("live/latency_p50", "live/latency_p99")
_TRAFFIC = ("live/requests", "live/served_version")
_MAX_MAIN_CHARTS = 12
MAX_OTHER_CHARTS = 48
_MAX_POINTS = 9600  # in one set of charts, which bounds the page's size


@dataclass(frozen=True)
class Curves:
    """A run's charts, and the last value of each metric that has none."""

    main: list[Chart]
    serving: list[Chart]
    others: list[Chart]
    last_values: dict[str, float]


def curves_of(run: RecordedRun) -> Curves:
    main = main_metrics(run)
    if run.is_offline:
        main = [name for name in main if name in _ON_EXAMPLES or name.removeprefix("eval_") not in main]
    serving = _charts(run, [name for name in _TRAFFIC if name in run.series])
    if latencies := {name.removeprefix("live/"): run.series[name] for name in _LATENCIES if name in run.series}:
        serving.append(build_chart("seconds for a reply", latencies, run.step, from_zero=True))
    rest = sorted(run.series.keys() - {*main_metrics(run), *_TRAFFIC, *_LATENCIES, *charted(run)})
    plotted = [name for name in rest if BY_LAYER not in name]
    varying = [name for name in plotted if run.series[name].whole.low < run.series[name].whole.high][:MAX_OTHER_CHARTS]
    last_values = {name: run.series[name].last for name in rest if name not in varying}
    return Curves(_charts(run, main, held_out=run.is_offline), serving, _charts(run, varying), last_values)


def main_metrics(run: RecordedRun) -> list[str]:
    """The metrics that say most about how a run learns, in that order."""
    if run.is_offline:
        return [name for own in _ON_EXAMPLES for name in (f"eval_{own}", own) if name in run.series]
    names = [name for name in _ON_REWARDS if name in run.series]
    scores = [name for name in run.series if re.fullmatch(r"eval_.*_(pass\d+|kl)(/player/.*)?", name, re.S)]
    names[1:1] = scores[: _MAX_MAIN_CHARTS - len(names)]
    names += [name for name in run.series if name.startswith("reward/")]
    names += [name for name in run.series if name.startswith("eval_") and not _EVAL_COUNTS.fullmatch(name)]
    names = list(dict.fromkeys(names))[:_MAX_MAIN_CHARTS]
    names[1:1] = [name for name in run.series if re.fullmatch(r"env/[^/]+/reward", name)]
    return names


def points_for(lines: int) -> int:
    """How many points each of so many lines may have."""
    return max(40, min(POINTS, _MAX_POINTS // max(lines, 1)))


def _charts(run: RecordedRun, names: Sequence[str], *, held_out: bool = False) -> list[Chart]:
    """A chart for each metric. With `held_out`, it also has the metric's value on the held-out rows."""
    charts = []
    for name in names:
        series = {name: run.series[name]}
        if held_out and (evaluated := run.series.get(f"eval_{name}")):
            series = {"held out": evaluated, "training": run.series[name]}
        charts.append(build_chart(name, series, run.step, points=points_for(len(names))))
    return charts


def figures_of(run: RecordedRun) -> Iterator[tuple[str, str, str]]:
    """A label, a value and a note for each headline figure."""
    for name, label in (_OFFLINE_LABELS if run.is_offline else _LABELS).items():
        if series := run.series.get(name):
            first, last = series.whole.first_step, series.whole.last_step
            note = _when(first) if first == last else f"{number(series.first)} {_when(first)}"
            if first < last < run.step:
                note = f"{_when(last)}, and {note}"
            yield label, number(series.last), note
    if seconds := run.series.get("timing/step_total"):
        yield "Time per step", duration(seconds.whole.mean), f"{duration(seconds.total)} in all"
        if (tokens := run.series.get("response_tokens")) and seconds.total > 0 and not run.is_offline:
            yield "Tokens per second", number(tokens.total / seconds.total), f"{number(tokens.total)} in all"
    if speed := run.series.get("tokens_per_second_per_device"):
        mfu = f", at {run.series['mfu'].whole.mean:.0%} MFU" if "mfu" in run.series else ""
        yield "Per device", number(speed.whole.mean), f"tokens per second with prompts{mfu}"


def held_out_caveats(run: RecordedRun) -> Iterator[str]:
    """What a reader must know before believing the loss of a run on a data set."""
    if seen := run.series.get("eval_rows_in_training"):
        yield f"{seen.last:,.0f} of the evaluated rows are training rows too, so their loss is not held out."
    if not (loss := run.series.get("eval_loss")):
        if run.is_offline and run.step:
            yield "There is no held-out loss, so nothing here can show overfitting. --eval.dataset gives the rows."
    elif loss.last - loss.whole.low > 0.02 * abs(loss.whole.low):
        best = min(loss.stretches, key=lambda stretch: stretch.low)
        where = _when(best.first_step) if best.count == 1 else f"near step {best.first_step:,}"
        yield f"The held-out loss was lowest {where}, at {number(best.low)}, and has risen to {number(loss.last)}."


def _when(step: int) -> str:
    return f"at step {step:,}" if step else "before training"
