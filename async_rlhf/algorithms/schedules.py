"""How long a run is, and the learning rate at each of its updates."""

import math
from collections.abc import Callable
from typing import NamedTuple

from async_rlhf.errors import OptionsError
from async_rlhf.options.roles import TrainedOptions
from async_rlhf.options.tree import Options

_POLYNOMIAL_FINAL_RATE = 1e-7  # transformers' default: a rate, not a share of the peak


def _cosine(options: TrainedOptions, progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _cosine_with_min_lr(options: TrainedOptions, progress: float) -> float:
    return options.min_lr_ratio + (1 - options.min_lr_ratio) * _cosine(options, progress)


def _linear(options: TrainedOptions, progress: float) -> float:
    return 1 - progress


def _polynomial(options: TrainedOptions, progress: float) -> float:
    peak = options.muon.lr if options.optim == "muon" else options.adam.lr
    return 1 - progress * (1 - _POLYNOMIAL_FINAL_RATE / max(peak, _POLYNOMIAL_FINAL_RATE))


# The schedules that decay over the length of the run. Progress goes from 0, after the warm-up, to 1.
DECAYS: dict[str, Callable[[TrainedOptions, float], float]] = {
    "linear": _linear,
    "cosine": _cosine,
    "cosine_with_min_lr": _cosine_with_min_lr,
    "cosine_with_restarts": _cosine,  # one cycle, which is transformers' default
    "polynomial": _polynomial,
}


def learning_rate_factor(options: TrainedOptions, update: int, total: int | None) -> float:
    """The share of the peak rate for an update, counted from 0, out of `total` (None: an endless stream)."""
    name = options.lr_scheduler
    if name == "constant":
        return 1.0
    warmup = math.ceil((total or 0) * options.lr_warmup_ratio)
    if update < warmup:
        return max(update, 1) / warmup  # at a rate of 0, the first update's samples would be wasted
    if name == "constant_with_warmup":
        return 1.0
    if name == "inverse_sqrt":
        timescale = warmup or 10_000
        return math.sqrt(timescale / (update - warmup + timescale))
    if total is None:
        raise OptionsError(
            f"The schedule {name} needs to know how long the run is. "
            "Set --train.max_steps, or set --actor.lr_scheduler and --critic.lr_scheduler to constant."
        )
    decay, length = DECAYS[name], max(1, total - warmup)
    # A run may outlast its plan. A schedule that ends at 0 then stays at its last planned rate.
    return decay(options, min(1.0, (update - warmup) / length)) or decay(options, (length - 1) / length)


class Length(NamedTuple):
    """The length of a run, or of a part of it."""

    steps: int
    updates: int  # of the optimizer


def length_left(config: Options, prompts_per_epoch: int | None, position: int = 0, step: int = 0) -> Length | None:
    """What a run still has to do if no prompt is dropped, or None for a stream without `max_steps`.

    It has done `step` steps, and stands `position` prompts into its epochs.
    """
    limit = None if config.train.max_steps is None else max(config.train.max_steps - step, 0)
    if prompts_per_epoch is None or not config.kind.ends_with_its_rows:
        updates = math.ceil(config.kind.samples_per_step / config.kind.update_size) * config.kind.passes
        return None if limit is None else Length(limit, limit * updates)
    epochs, rest = divmod(max(config.kind.epochs * prompts_per_epoch - position, 0), prompts_per_epoch or 1)
    first = _length(config, rest, 1, limit)
    later = _length(config, prompts_per_epoch, epochs, None if limit is None else limit - first.steps)
    return Length(first.steps + later.steps, first.updates + later.updates)


def planned_steps(config: Options, prompts_per_epoch: int | None) -> int | None:
    length = length_left(config, prompts_per_epoch)
    return length.steps if length else None


def planned_updates(config: Options, prompts_per_epoch: int | None) -> int | None:
    length = length_left(config, prompts_per_epoch)
    return length.updates if length else None


def _length(config: Options, prompts: int, epochs: int, most_steps: int | None) -> Length:
    batch = config.kind.rows_per_step
    steps = math.ceil(prompts / batch) * epochs
    steps = steps if most_steps is None else min(steps, most_steps)
    full_batches, rest = divmod(prompts, batch)
    short_steps = steps // (full_batches + 1) if rest else 0  # one closes every whole epoch
    return Length(steps, (steps - short_steps) * _updates(config, batch) + short_steps * _updates(config, rest))


def update_sizes(samples: int, batch_size: int) -> list[int]:
    """How a step's samples are cut into updates: as few as `batch_size` allows, and of even size.

    Adam moves as far on one sample as on a hundred, so a short last update would be a step of pure noise.
    """
    count = math.ceil(samples / batch_size)
    return [samples // count + (number < samples % count) for number in range(count)]


def _updates(config: Options, prompts: int) -> int:
    kind = config.kind
    return math.ceil(prompts * kind.samples_per_step / kind.rows_per_step / kind.update_size) * kind.passes
