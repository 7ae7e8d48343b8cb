import asyncio

from prometheus_client.parser import text_string_to_metric_families

from testkit import runs
from testkit.servers import KEY

AUTHORISED = {"authorization": f"Bearer {KEY}"}


async def rated(trainer, rewards, **settings):
    """Serve a reply for each reward, and rate it. A reward may be a function of the reply."""
    replies = await trainer.generate(runs.prompts(len(rewards)), **settings)
    for reply, reward in zip(replies, rewards, strict=True):
        await trainer.feedback(reply.id, reward(reply) if callable(reward) else reward)
    return replies


async def step(trainer):
    return await asyncio.wait_for(anext(trainer.steps()), 120)


async def train_on(trainer, rewards=(0, 1, 0, 1), **settings):
    replies = await rated(trainer, rewards, **settings)
    return replies, (await step(trainer)).metrics


def trained(config):
    return [line["id"] for line in runs.lines(config, "samples") if "id" in line]


async def fingerprint(trainer):
    """Of the served weights."""
    [reply] = await trainer.generate(["q 0:"], temperature=0, max_new_tokens=1, store=False)
    return reply.log_probs[0]


def figures(text):
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {(sample.name.removeprefix("async_rlhf_"), *sample.labels.values()): sample.value for sample in samples}
