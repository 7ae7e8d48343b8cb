"""From a batch of responses to what is trained on: the gather over the scoring roles."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from statistics import fmean

from async_rlhf.batch import Batch, PromptGroup, Scored, select
from async_rlhf.config import Config
from async_rlhf.placement.budget import token_budget
from async_rlhf.roles.model_role import ModelRole
from async_rlhf.roles.role_set import RoleSet
from async_rlhf.sources.source import BatchSource
from async_rlhf.tasks import gather
from async_rlhf.worker.messages import Scores, StepSamples

# Roles that share a group score when these shares of the batch are ready, and so swap at most three times.
LONG_TURNS = (0.5, 0.9)
MOST_CHUNKS = 64  # per role and step; finer ones would cost the driver more than they save the devices


async def make_experience(
    config: Config, roles: RoleSet, source: BatchSource, previous_update: Callable[[], Awaitable[tuple[float, float]]]
) -> Scored | None:
    """Score the next batch as it is generated. Returns None when there is none.

    This starts while the previous step still trains, so that the frozen models can work ahead. `previous_update`
    waits for that training, and gives the KL coefficient and the range of rewards that it left.
    """
    batch = source.open()
    timer = roles.actor.settings.timeline.phases["make_experience"]

    async def score(role: ModelRole) -> list[Scores]:
        if role.spec.trained:
            await previous_update()
        scores = []
        async for chunk in _chunks(source, batch, _pace(config, role, roles, batch)):
            with timer:
                scores += await role.score(chunk, batch.step)
        return scores

    scores = await gather(*map(score, roles.scoring))  # each awaits only its own device group
    await source.until(lambda: batch.closed)
    if not batch.members:
        return None

    samples, rewards = source.rewarded(batch)
    kl_coef, reward_range = await previous_update()
    step_samples = StepSamples(
        select(samples),
        [reward.reward for reward in rewards],
        [sample.response.sample.truncated for sample in samples],
        {role.name: parts for role, parts in zip(roles.scoring, scores, strict=True) if parts},
        kl_coef,
        {group.id: group.baseline for group in batch.members.values() if group.baseline},
        reward_range,
    )
    with timer:
        metrics, experiences = await roles.actor.prepare(step_samples)
    if cut := [response.cut for _, _, response in samples if "model" in response.outcomes]:
        metrics["reward_model_cut"] = fmean(cut)
    return Scored(batch, samples, rewards, experiences, metrics)


def _pace(config: Config, role: ModelRole, roles: RoleSet, batch: Batch) -> Callable[[int], bool]:
    """Whether `role` should take a turn now, given how many of the batch's groups it has scored."""
    if config.train.no_streaming:
        return lambda done: batch.closed
    if roles.generator and role.group is roles.generator.group:  # a turn now would only hold up generation
        return lambda done: batch.generated
    if sum(other.group is role.group for other in roles.scoring) > 1:
        marks = [math.ceil(share * config.kind.rows_per_step) for share in LONG_TURNS]
        return lambda done: batch.generated or any(done < mark <= len(batch.scorable) for mark in marks)
    budget = token_budget(config, role.settings.gpu, scoring=True) * role.workers.size
    fewest = config.kind.rows_per_step / MOST_CHUNKS
    return lambda done: (
        batch.generated
        or (batch.tokens_before[-1] - batch.tokens_before[done] >= budget and len(batch.scorable) - done >= fewest)
    )


async def _chunks(source: BatchSource, batch: Batch, ready: Callable[[int], bool]) -> AsyncIterator[list[PromptGroup]]:
    """The batch's groups, in as few chunks as `ready` allows: a role that falls behind gets all that is there."""
    done = 0

    def due() -> bool:
        return batch.closed or (done < len(batch.scorable) and ready(done))

    while not (batch.closed and done == len(batch.scorable)):
        await source.until(due)
        chunk = [group for group in batch.scorable[done:] if group.id in batch.members]
        done = len(batch.scorable)
        if chunk:
            yield sorted(chunk, key=lambda group: group.id)
