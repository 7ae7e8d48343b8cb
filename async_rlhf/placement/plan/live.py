"""What the plan says about the steps of a live run."""

from collections.abc import Iterator

from async_rlhf.config import Config
from async_rlhf.options.live import FLUSH_SECONDS
from async_rlhf.placement.plan import rollouts
from async_rlhf.placement.plan.words import count

overview = rollouts.overview


def batches(config: Config, rows: int | None) -> Iterator[str]:
    timeout, prompts = config.data.flush_timeout or FLUSH_SECONDS, config.live.prompts_per_step
    yield (
        f"A step takes {count(config.rollout.batch_size, 'rating')} of served replies, more under a backlog, or fewer "
        f"once the oldest rating has waited {timeout:g} s."
    )
    if prompts:
        responses = count(config.rollout.n_samples_per_prompt, "response")
        yield f"It also takes {count(prompts, 'prompt')} of the run's own, and draws {responses} to each."
    if config.train.max_staleness is not None:
        yield f"A rating is not trained on if its reply's version is more than {count(config.staleness, 'step')} old."
    steps = config.train.max_steps
    yield f"Training ends after {count(steps, 'step')}." if steps else "Training goes on until it is stopped."
