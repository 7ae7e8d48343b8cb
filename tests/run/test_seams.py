"""The loop's use of devices between its steps, and a host's graceful stop."""

import asyncio

from async_rlhf import Trainer, train
from testkit import runs


async def test_advantages_take_no_turn_on_the_actors_devices(configure):
    loop, free = asyncio.get_running_loop(), []

    async def take_a_turn():
        async with trainer._attempt.roles.actor.lease(0):
            free.append(True)

    def advantage(rewards):
        if hasattr(trainer, "_attempt"):
            asyncio.run_coroutine_threadsafe(take_a_turn(), loop).result(30)
        return rewards

    trainer = Trainer(configure(), prompts=["q"], reward=runs.letters, advantage=advantage)
    async with trainer:
        await trainer.run()
    assert free == [True]


async def test_a_host_stops_a_run_that_waits_for_a_reward_and_goes_on_later(configure):
    config, stuck = configure({"ckpt.load_enable": True}), asyncio.Event()

    async def reward(sample):
        if sample.prompt == "q 5:":
            stuck.set()
            await asyncio.Event().wait()
        return runs.letters(sample)

    async with Trainer(config, prompts=runs.prompts(12), reward=reward) as trainer:
        running = asyncio.create_task(trainer.run())
        await stuck.wait()
        assert (await trainer.stop()).name == "global_step1"
        assert (await running).steps == 1
        assert [step async for step in trainer.steps()] == []
    assert (await train(config, prompts=runs.prompts(12), reward=runs.letters)).steps == 3
    assert sorted({sample["row"] for sample in runs.lines(config, "samples")}) == list(range(12))
