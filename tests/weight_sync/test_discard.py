"""A sleeping vLLM discards the weights that a sync will overwrite. Here its worker really loses them."""

import asyncio

import pytest

from async_rlhf import Trainer
from async_rlhf.engines.vllm import launch
from async_rlhf.engines.vllm.engine import VllmEngine
from testkit import runs


@pytest.mark.vllm
async def test_weights_are_discarded_once_a_step_and_a_request_in_between_gets_them_back(configure, monkeypatch):
    arguments, sleep, change = launch.engine_arguments, VllmEngine._sleep, VllmEngine.changing_weights
    events, discarded, asked = [], asyncio.Event(), []

    async def sleeping(engine, keep_weights):
        await sleep(engine, keep_weights)
        events.append("keep" if keep_weights else "discard")
        if not keep_weights:
            discarded.set()

    forgetful = {"worker_cls": "tests.engines.vllm.forgetful.ForgetfulWorker"}
    monkeypatch.setattr(launch, "engine_arguments", lambda *args: arguments(*args) | forgetful)
    monkeypatch.setattr(VllmEngine, "_sleep", sleeping)
    monkeypatch.setattr(VllmEngine, "changing_weights", lambda engine: events.append("sync") or change(engine))

    async def greedy():
        [reply] = await trainer.generate(["abc"], temperature=0)
        return reply.token_ids, reply.policy_version, reply.finish_reason

    async def reward(sample):
        if intruding and not asked:
            asked.append(None)
            await discarded.wait()  # the reference scores while rewards are out
            asked.append(await greedy())
        return len(sample.response)

    config = configure({"rollout.engine": "vllm", "actor.adam.lr": 5e-2, "rollout.batch_size": 1})
    intruding = False
    async with Trainer(config, prompts=runs.prompts(3), reward=reward) as trainer:
        steps = trainer.steps()
        await anext(steps)
        assert events == ["discard", "sync", "discard", "sync"]  # at the start, and in the step

        events.clear()
        before = await greedy()
        await trainer.checkpoint()
        assert await greedy() == before
        assert events == ["keep"]

        events.clear()
        discarded.clear()
        intruding = True
        await anext(steps)
        assert asked[1] == before
        assert events == ["discard", "sync", "keep", "sync"]
        await anext(steps)
    assert max(line["logprob_gap"] for line in runs.lines(config, "metrics")) < 1e-3
