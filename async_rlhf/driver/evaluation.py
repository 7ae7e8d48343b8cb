"""Evaluation during training: pass@1 and pass@n for each data source, with the run's own rewards."""

from collections import defaultdict
from statistics import fmean

from async_rlhf.config import Config
from async_rlhf.data import PromptSet
from async_rlhf.driver.batch import Rollout
from async_rlhf.driver.role import ModelRole
from async_rlhf.driver.sampler import Sampler
from async_rlhf.samples import Verdict
from async_rlhf.tasks import gather, in_thread


async def evaluate(
    config: Config, prompts: PromptSet, sampler: Sampler, reward_model: ModelRole | None, step: int
) -> dict[str, float]:
    """pass@1 is the mean reward, and pass@n the mean of each prompt's best. Failed rewards are left out."""
    figures: defaultdict[str, list[float]] = defaultdict(list)

    async def answer(rollout: Rollout) -> None:
        await sampler.generate(rollout, step)
        await sampler.ask_sources(rollout)

    def read(rows: range) -> list[Rollout]:
        return [Rollout(row, prompts[row]) for row in rows]

    # A batch at a time, so that it needs no more memory than a step does.
    for start in range(0, len(prompts), config.rollout.batch_size):
        rollouts = await in_thread(read, range(len(prompts))[start : start + config.rollout.batch_size])
        await gather(*map(answer, rollouts))
        if reward_model and any(rollout.responses for rollout in rollouts):
            await sampler.ask_model(reward_model, rollouts, step)
        for rollout in rollouts:
            outcomes = [sampler.outcome(response) for response in rollout.responses]
            sampler.note(outcomes)
            if rewards := [outcome.reward for outcome in outcomes if isinstance(outcome, Verdict)]:
                figures[f"eval_{rollout.prompt.source}_pass1"].append(fmean(rewards))
                if (n := config.eval.n_samples_per_prompt) > 1:
                    figures[f"eval_{rollout.prompt.source}_pass{n}"].append(max(rewards))
            for response in rollout.responses:
                figures["eval_response_length_mean"].append(response.extent.response_length)
                figures["eval_truncated_rate"].append(response.sample.truncated)
    metrics = {name: fmean(values) for name, values in figures.items()}
    return metrics | {"eval_reward_failures": sampler.counts["reward_failures"]}
