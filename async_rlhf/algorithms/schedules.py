"""How long a run is, and the learning rate at each of its updates."""

import math
from collections.abc import Callable

from async_rlhf.config import Config, TrainedOptions
from async_rlhf.errors import OptionsError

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
        return update / warmup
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
    return DECAYS[name](options, min(1.0, (update - warmup) / max(1, total - warmup)))


def planned_steps(config: Config, prompts_per_episode: int | None) -> int | None:
    """The run's rollout steps if no prompt is dropped, or None for a stream without `max_steps`."""
    limit = config.train.max_steps
    if prompts_per_episode is None:
        return limit
    steps = math.ceil(prompts_per_episode / config.rollout.batch_size) * config.train.num_episodes
    return steps if limit is None else min(steps, limit)


def planned_updates(config: Config, prompts_per_episode: int | None) -> int | None:
    """The optimizer updates in those steps. Short last batches and short last updates count."""
    steps = planned_steps(config, prompts_per_episode)
    if not steps:
        return steps
    batch = config.rollout.batch_size
    if prompts_per_episode is None:
        return steps * _updates(config, batch)
    full_batches, rest = divmod(prompts_per_episode, batch)
    short_steps = steps // (full_batches + 1) if rest else 0  # one closes every whole episode
    return (steps - short_steps) * _updates(config, batch) + short_steps * _updates(config, rest)


def _updates(config: Config, prompts: int) -> int:
    samples = prompts * config.rollout.n_samples_per_prompt
    return math.ceil(samples / config.train.batch_size) * config.train.max_epochs
