"""From a batch of responses to what is trained on: the gather over the scoring roles."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from async_rlhf.config import Config
from async_rlhf.config.budget import token_budget
from async_rlhf.driver.batch import Batch, Rollout, Scored, responses_of, select
from async_rlhf.driver.pipeline import Pipeline
from async_rlhf.driver.protocol import Scores
from async_rlhf.driver.role import ModelRole
from async_rlhf.driver.roles import Roles
from async_rlhf.driver.sampler import Sampler
from async_rlhf.errors import RewardError
from async_rlhf.samples import Failure, Verdict
from async_rlhf.tasks import gather

# Roles that share a group score when these shares of the batch are ready, and so swap at most three times.
LONG_TURNS = (0.5, 0.9)
MOST_CHUNKS = 64  # per role and step; finer ones would cost the driver more than they save the devices


async def make_experience(
    config: Config,
    roles: Roles,
    pipeline: Pipeline,
    sampler: Sampler,
    previous_update: Callable[[], Awaitable[float]],
) -> Scored | None:
    """Score the next batch as it is generated. Returns None when there is none.

    This starts while the previous step still trains, so that the frozen models can work ahead. `previous_update`
    waits for that training, and gives the KL coefficient that it left.
    """
    batch = pipeline.open()
    scorers = [roles.reward, roles.actor if _needs_old_log_probs(config) else None, roles.critic, roles.ref]
    timer = roles.actor.context.ledger.phases["make_experience"]
    cut: list[bool] = []

    async def score(role: ModelRole | None) -> list[Scores]:
        scores: list[Scores] = []
        if role in roles.trained:
            await previous_update()
        if role:
            async for chunk in _chunks(pipeline, batch, _pace(config, role, scorers, roles, batch)):
                with timer:
                    if role is roles.reward:
                        cut.extend(await sampler.ask_model(role, chunk, batch.step))
                    else:
                        scores += await role.forward(chunk, batch.step)
        return scores

    # Each branch awaits only its own device group.
    _, log_probs, values, ref_log_probs = await gather(*map(score, scorers))
    await pipeline.until(lambda: batch.closed)
    if not batch.members:
        return None

    outcomes = [(sample, sampler.outcome(sample[2])) for sample in responses_of(batch.members.values())]
    samples = [sample for sample, outcome in outcomes if isinstance(outcome, Verdict)]
    verdicts = [outcome for _, outcome in outcomes if isinstance(outcome, Verdict)]
    # The other sources' failures were counted when their prompts were judged.
    sampler.note([o for (_, _, r), o in outcomes if isinstance(r.outcomes.get("model"), Failure)])
    if not samples:
        raise RewardError(f"Every reward of a step failed. The first failure:\n{sampler.failures.first_cause}")
    kl_coef = await previous_update()
    sampler.counts["dropped/failed"] += len(batch.members) - len({rollout for _, rollout, _ in samples})
    with timer:
        metrics, experiences = await roles.actor.advantages(
            batch.step,
            select([(key, rollout) for key, rollout, _ in samples]),
            [verdict.reward for verdict in verdicts],
            [response.sample.truncated for _, _, response in samples],
            {"actor": log_probs, "critic": values, "ref": ref_log_probs},
            kl_coef,
        )
    if cut:
        metrics["reward_model_cut"] = sum(cut) / len(cut)
    return Scored(batch, samples, verdicts, experiences, metrics)


def _needs_old_log_probs(config: Config) -> bool:
    """The actor's scoring forward is skipped when nothing reads it, or the training forward gives the same numbers."""
    if config.kl_in_reward:
        return True
    if config.staleness and config.algo.advantage.is_correction_level == "off":
        return False  # the ratio is taken against the sampling log-probs
    samples = config.rollout.batch_size * config.rollout.n_samples_per_prompt
    dropout = config.uses_lora and config.ds.lora.dropout > 0
    return samples > config.train.batch_size or config.train.max_epochs > 1 or dropout


def _pace(
    config: Config, role: ModelRole, scorers: Sequence[ModelRole | None], roles: Roles, batch: Batch
) -> Callable[[int], bool]:
    """Whether `role` should take a turn now, given how many of the batch's rollouts it has scored."""
    if config.train.no_streaming:
        return lambda done: batch.closed
    if role.group is roles.generator.group:  # a turn now would only hold up generation
        return lambda done: batch.generated
    if sum(other is not None and other.group is role.group for other in scorers) > 1:
        marks = [math.ceil(share * config.rollout.batch_size) for share in LONG_TURNS]
        return lambda done: batch.generated or any(done < mark <= len(batch.scorable) for mark in marks)
    budget = token_budget(config, role.context.gpu, scoring=True) * role.workers.size
    fewest = config.rollout.batch_size / MOST_CHUNKS
    return lambda done: (
        batch.generated
        or (batch.tokens_before[-1] - batch.tokens_before[done] >= budget and len(batch.scorable) - done >= fewest)
    )


async def _chunks(pipeline: Pipeline, batch: Batch, ready: Callable[[int], bool]) -> AsyncIterator[list[Rollout]]:
    """The batch's rollouts, in as few chunks as `ready` allows: a role that falls behind gets all that is there."""
    done = 0

    def due() -> bool:
        return batch.closed or (done < len(batch.scorable) and ready(done))

    while not (batch.closed and done == len(batch.scorable)):
        await pipeline.until(due)
        chunk = [rollout for rollout in batch.scorable[done:] if rollout.ticket in batch.members]
        done = len(batch.scorable)
        if chunk:
            yield sorted(chunk, key=lambda rollout: rollout.ticket)
