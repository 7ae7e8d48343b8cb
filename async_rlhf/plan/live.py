"""What the plan says about the steps of a live run."""

from collections.abc import Iterator

from async_rlhf.config import Config
from async_rlhf.plan.words import count


def batches(config: Config) -> Iterator[str]:
    timeout, prompts = config.data.flush_timeout, config.live.prompts_per_step
    fewer = f", or fewer once the oldest rating has waited {timeout:g} s" if timeout else ""
    yield f"A step takes {count(config.rollout.batch_size, 'rating')} of served replies{fewer}."
    if prompts:
        responses = count(config.rollout.n_samples_per_prompt, "response")
        yield f"It also takes {count(prompts, 'prompt')} of the run's own, and draws {responses} to each."
    yield f"A reply is not trained on if its version is more than {count(config.staleness, 'step')} old."
    steps = config.train.max_steps
    yield f"Training ends after {count(steps, 'step')}." if steps else "Training goes on until it is stopped."
