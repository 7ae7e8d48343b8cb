"""Users' coroutines that will not end, streams that fail, states that must not be saved, and the restart budget."""

import asyncio
import contextlib

import pytest

from async_rlhf import CheckpointError, RewardError, WorkerError, tasks
from async_rlhf.errors import WorkerLostError
from async_rlhf.roles import restarts
from testkit import runs
from testkit.simulated import SimulatedCheckpoints
from tests.world import World, trainer_of

ONE_BY_ONE = {"rollout.batch_size": 1, "train.max_steps": 100}


@pytest.fixture
def stubborn(monkeypatch):
    monkeypatch.setattr(tasks, "USER_GRACE", 0.05)

    async def swallow(*_):
        swallow.running += 1
        try:
            while True:
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.Event().wait()
        finally:
            swallow.running -= 1

    swallow.running = 0
    return swallow


@pytest.mark.parametrize("keyword", ["reward", "group_reward", "agent"])
async def test_code_that_swallows_its_cancellation_does_not_outlast_its_timeout(keyword, stubborn, simulate):
    options = {"reward.timeout": 0.01, "agent.timeout": 0.01, "reward.model_name_or_path": None}
    async with trainer_of(simulate(World(), options), prompts=["x"], **{keyword: stubborn}) as trainer:
        with pytest.raises(RewardError, match=r"\.timeout"):
            await anext(trainer.steps())
    assert not stubborn.running


@pytest.mark.parametrize("keyword", ["reward", "group_reward", "agent", "prompts"])
async def test_code_that_swallows_its_cancellation_leaves_no_task_for_the_hosts_exit(keyword, stubborn, simulate):
    async def stream():
        yield await stubborn()

    before = asyncio.all_tasks()
    given = {"prompts": ["x"], keyword: stream() if keyword == "prompts" else stubborn}
    async with trainer_of(simulate(World(), ONE_BY_ONE), **given) as trainer:
        stepping = asyncio.ensure_future(anext(trainer.steps()))
        await runs.eventually(lambda: stubborn.running)
    await tasks.cancel([stepping])
    await runs.eventually(lambda: asyncio.all_tasks() <= before, 10)


@pytest.mark.parametrize("error", [ConnectionError("the queue is down"), WorkerLostError("of another run")])
@pytest.mark.parametrize("staleness", [{}, {"train.async_enable": True}])
async def test_a_failed_stream_comes_out_as_itself_after_a_checkpoint(error, staleness, simulate):
    stepped = asyncio.Event()

    async def stream():
        yield "x"
        yield "x"
        await stepped.wait()
        raise error

    config = simulate(World(), ONE_BY_ONE | staleness)
    with pytest.raises(type(error)) as caught:
        async with trainer_of(config, prompts=stream()) as trainer:
            await trainer.run(lambda step: stepped.set())
    assert caught.value is error
    assert [path.name for path in config.checkpoint_dir.glob("global*")] == [f"global_step{trainer.completed_steps}"]


async def test_prompts_that_were_dropped_ahead_of_training_come_again_if_the_rewards_end_the_run(simulate):
    rows, evaluating = runs.prompts(10), asyncio.Event()

    async def goes_down_during_an_evaluation(sample):
        if sample.evaluating and trainer._attempt.progress.trained:
            evaluating.set()
            await runs.eventually(lambda: trainer._attempt.source.pipeline.failure)
        elif not sample.evaluating and sample.prompt not in rows[:2]:
            await evaluating.wait()
            raise ConnectionError("the grader is down")
        return 1

    options = {"train.async_enable": True, "eval.steps": 1, "ckpt.load_enable": True, "data.no_shuffle": True}
    config = simulate(World(), ONE_BY_ONE | options | {"reward.max_failure_rate": 0.2})
    given = {"prompts": rows, "eval_prompts": ["x"]}
    with pytest.raises(RewardError, match="the grader is down"):
        async with trainer_of(config, reward=goes_down_during_an_evaluation, **given) as trainer:
            await trainer.run()
    async with trainer_of(config, reward=lambda sample: 1, **given) as trainer:
        assert trainer.completed_steps
        await trainer.run()
    assert sorted(line["prompt"] for line in runs.lines(config, "samples")[::2]) == sorted(rows)


async def test_the_served_version_is_the_checkpoints_while_a_rollback_loads_it(simulate, monkeypatch):
    async def resume(*_):
        seen.append(trainer.served_version)

    seen = []
    monkeypatch.setattr(SimulatedCheckpoints, "resume", resume)
    async with trainer_of(simulate(World(), ONE_BY_ONE), prompts=["x"] * 2) as trainer:
        await anext(trainer.steps())
        await trainer.checkpoint()
        await trainer._attempt.roles.actor.workers.stop("It died.")
        await anext(trainer.steps())
    assert set(seen) == {1}


async def test_a_step_that_comes_again_replaces_the_model_that_was_exported_for_it(simulate):
    config = simulate(World(), ONE_BY_ONE | {"ckpt.load_enable": True})
    async with trainer_of(config, prompts=["x"] * 3) as trainer:
        await anext(trainer.steps())
        await trainer.checkpoint()
    models_only = config.updated({"ckpt.disable_ds": True, "ckpt.save_hf": True, "ckpt.save_steps": 2})
    exported = config.checkpoint_dir / "global_step2_hf/config.json"
    async with trainer_of(models_only, prompts=["x"] * 3) as trainer:
        await anext(trainer.steps())
        exported.write_text("of the weights that are about to be lost")
        await trainer._attempt.roles.actor.workers.stop("It died.")
        assert (await anext(trainer.steps())).number == 2
    assert "lost" not in exported.read_text()


async def fail(*_):
    raise ValueError("on purpose")


@pytest.mark.parametrize(("work", "refused"), [("actor.train", True), ("receive", False)])
async def test_only_a_policy_whose_own_update_failed_is_not_exported(work, refused, simulate, tmp_path):
    world = World()
    async with trainer_of(simulate(world, {}), prompts=["x"]) as trainer:
        world.gates[work] = fail
        with pytest.raises(WorkerError, match="on purpose"):
            await anext(trainer.steps())
        with pytest.raises(CheckpointError, match="failed halfway") if refused else contextlib.nullcontext():
            await trainer.save(tmp_path / "model")
    assert (tmp_path / "model/config.json").exists() != refused


async def test_nothing_is_saved_after_a_rollback_that_could_not_load_its_checkpoint(simulate, monkeypatch):
    async with trainer_of(simulate(World(), ONE_BY_ONE), prompts=["x"] * 2) as trainer:
        await anext(trainer.steps())
        await trainer.checkpoint()
        await trainer._attempt.roles.actor.workers.stop("It died.")
        monkeypatch.setattr(SimulatedCheckpoints, "resume", fail)
        with pytest.raises(WorkerError, match="on purpose"):
            await anext(trainer.steps())
        for saving in (trainer.save, trainer.checkpoint):
            with pytest.raises(WorkerError, match="rollback to step 1 failed"):
                await saving()


async def test_progress_refills_the_restart_budget(simulate):
    config = simulate(World(), ONE_BY_ONE | {"cluster.max_restarts": 1})
    async with trainer_of(config, prompts=["x"] * 30) as trainer:
        with pytest.raises(WorkerError, match=r"--cluster\.max_restarts"):
            async for step in trainer.steps():
                if step.number in (1, 11, 20):
                    await trainer._attempt.roles.pool.engines[0].workers.stop("It died.")
    assert (step.number, step.metrics["restarts"]) == (20, 2)


def test_steps_that_come_again_and_time_forgive_no_rollback(monkeypatch):
    monkeypatch.setattr(restarts, "REFILL_SECONDS", 0)
    budget = restarts.RestartBudget()
    budget.note_step(50)
    budget.spend(rollback=True)
    budget.spend(rollback=False)
    for step in range(1, 60):
        budget.note_step(step)
    assert budget.recent() == 1
    budget.note_step(60)
    assert (budget.recent(), budget.total) == (0, 2)
