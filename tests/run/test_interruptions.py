"""Cancellations, failures and last checkpoints that meet work in progress, over simulated workers."""

import asyncio

import pytest

from async_rlhf import CheckpointError, WorkerError
from async_rlhf.cluster import workers
from async_rlhf.cluster.inline import InlinePlacement
from async_rlhf.cluster.remote_value import SamplesLostError
from async_rlhf.errors import WorkerLostError
from async_rlhf.tasks import cancel, finish
from testkit import runs
from tests.world import World, trainer_of


async def fail():
    raise ValueError("on purpose")


def engine_of(trainer):
    return trainer._attempt.roles.pool.engines[0].workers


async def test_a_caller_who_gives_up_during_an_engines_restart_does_not_end_the_run(simulate):
    world, release = World(), asyncio.Event()
    async with trainer_of(simulate(world, {"rollout.batch_size": 1}), prompts=["x"]) as trainer:
        await trainer._attempt.roles.pool.engines[0].workers.stop("It died.")
        world.gates["load_engine"] = release.wait
        asking = asyncio.create_task(trainer.generate(["x"]))
        await runs.eventually(lambda: world.log.count("load_engine") == 2)
        asking.cancel()
        await asyncio.wait([asking])
        release.set()
        assert [step.metrics["restarts"] async for step in trainer.steps()] == [1]


async def test_lost_samples_are_no_reason_to_restart_the_role_that_asked_for_them(simulate):
    async def lose():
        raise SamplesLostError("Samples were lost with the node that held them.")

    world = World()
    world.gates["ref.forward"] = lose
    async with trainer_of(simulate(world, {}), prompts=["x"]) as trainer:
        with pytest.raises(WorkerError, match=r"(?s)Samples were lost.*no checkpoint to roll back to"):
            await anext(trainer.steps())
    assert world.log.count("ref.forward") == 1


async def test_a_long_queue_in_a_working_engine_is_no_hang(simulate):
    world, engine = World(), asyncio.Lock()

    async def one_at_a_time():
        async with engine:
            await asyncio.sleep(0.05)

    world.gates["generate"] = one_at_a_time
    config = simulate(world, {"cluster.call_timeout": 1.5, "cluster.max_restarts": 0})
    async with trainer_of(config, prompts=runs.prompts(40)) as trainer:
        assert [step.metrics["samples"] async for step in trainer.steps()] == [80]


@pytest.mark.parametrize("role", ["actor", "critic"])
async def test_an_update_that_failed_halfway_is_never_saved(role, simulate):
    world = World()
    world.gates[f"{role}.train"] = fail
    world.gates[f"{({'actor', 'critic'} - {role}).pop()}.train"] = lambda: asyncio.sleep(0.2)
    async with trainer_of(simulate(world, {}), prompts=["x"]) as trainer:
        with pytest.raises(WorkerError, match="on purpose"):
            await anext(trainer.steps())
        with pytest.raises(CheckpointError, match="failed halfway"):
            await trainer.checkpoint()


async def test_a_last_checkpoint_waits_for_a_long_forward_beside_the_actor(simulate, monkeypatch):
    monkeypatch.setattr(workers, "CANCEL_GRACE", 0.01)
    world = World()
    world.gates["ref.forward"] = lambda: asyncio.sleep(0.3)
    async with trainer_of(simulate(world, {"train.colocate_all": True}), prompts=["x"]) as trainer:
        stepping = asyncio.ensure_future(anext(trainer.steps()))
        await runs.eventually(lambda: "ref.forward" in world.log)
        assert (await trainer.stop()).name == "global_step0"
        await cancel([stepping])


async def test_a_last_checkpoint_does_not_wait_for_the_generation_that_holds_up_a_sync(simulate):
    world = World()

    async def never_the_second():
        if world.log.count("generate") == 2:
            await asyncio.Event().wait()

    world.gates["generate"] = never_the_second
    config = simulate(world, {"train.async_enable": True, "rollout.batch_size": 1})
    async with trainer_of(config, prompts=runs.prompts(2)) as trainer, asyncio.timeout(20):
        stepping = asyncio.ensure_future(anext(trainer.steps()))
        await runs.eventually(lambda: "actor.train" in world.log)
        assert (await trainer.stop()).name == "global_step1"
        assert (await stepping).number == 1


async def test_an_engine_that_ignores_a_cancellation_is_killed(simulate, monkeypatch):
    monkeypatch.setattr(workers, "CANCEL_GRACE", 0.01)
    world, release = World(), asyncio.Event()
    world.gates["generate"] = lambda: finish(release.wait())
    async with trainer_of(simulate(world, {}), prompts=["x"]) as trainer:
        try:
            asking = asyncio.create_task(trainer.generate(["x"]))
            await runs.eventually(lambda: "generate" in world.log)
            await cancel([asking])
            await runs.eventually(lambda: engine_of(trainer).lost, 10)
        finally:
            release.set()
        assert "went on after it was cancelled" in engine_of(trainer).lost


async def test_the_requests_of_an_engine_that_is_stopped_are_sent_again(simulate):
    world = World()
    world.gates["generate"] = asyncio.Event().wait
    async with trainer_of(simulate(world, {}), prompts=["x"]) as trainer:
        stepping = asyncio.ensure_future(anext(trainer.steps()))
        await runs.eventually(lambda: "generate" in world.log)
        del world.gates["generate"]
        await engine_of(trainer).stop("It hung.")
        assert (await stepping).metrics["samples"] == 2


async def test_a_callers_failed_request_leaves_those_of_training_alone(simulate):
    world, release = World(), asyncio.Event()
    world.gates["generate"] = release.wait
    async with trainer_of(simulate(world, {}), prompts=["x"]) as trainer:
        stepping = asyncio.ensure_future(anext(trainer.steps()))
        await runs.eventually(lambda: "generate" in world.log)
        world.gates["generate"] = fail
        with pytest.raises(WorkerError, match="on purpose"):
            await trainer.generate(["x"])
        release.set()
        assert (await stepping).number == 1


async def test_an_engine_that_cannot_load_again_is_tried_once_and_gives_everybody_the_cause(simulate):
    world = World()
    async with trainer_of(simulate(world, {}), prompts=runs.prompts(8)) as trainer:
        await engine_of(trainer).stop("It died.")
        world.gates["load_engine"] = fail
        for work in (trainer.generate(["x"] * 4), anext(trainer.steps())):
            with pytest.raises(WorkerError, match="on purpose"):
                await work
    assert (world.log.count("load_engine"), world.log.count("send")) == (2, 1)


async def test_leaving_does_not_wait_for_a_restart_that_finds_no_node(simulate, monkeypatch):
    looking, gave_up = asyncio.Event(), []

    async def no_node(*_):
        looking.set()
        await asyncio.sleep(10)
        gave_up.append(True)
        raise WorkerLostError("No node.")

    async with trainer_of(simulate(World(), {}), prompts=["x"]) as trainer:
        await engine_of(trainer).stop("It died.")
        monkeypatch.setattr(InlinePlacement, "spawn", no_node)
        asking = asyncio.create_task(trainer.generate(["x"]))
        await looking.wait()
    await cancel([asking])
    assert not gave_up


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("role", ["actor", "critic"])
async def test_a_rollback_in_async_mode_trains_every_prompt_once(role, streamed, simulate):
    world = World()
    options = {"train.async_enable": True, "train.max_staleness": 2, "train.max_steps": 6, "rollout.batch_size": 2}
    config = simulate(world, options | {"ckpt.save_steps": 1, "data.no_shuffle": True})

    async def stream():
        for prompt in runs.prompts(12):
            yield prompt

    async def die_in_the_third_step():
        if world.log.count(f"{role}.train") == 3:
            raise WorkerLostError("injected death")

    world.gates[f"{role}.train"] = die_in_the_third_step
    async with trainer_of(config, prompts=stream() if streamed else runs.prompts(12)) as trainer:
        assert [step.metrics["restarts"] async for step in trainer.steps()] == [0, 0, 1, 1, 1, 1]
    assert [sample["prompt"] for sample in runs.lines(config, "samples")[::2]] == runs.prompts(12)
