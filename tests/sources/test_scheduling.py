"""Seeded property tests of the real driver, and the order in which it does things."""

import asyncio
import contextlib
import random
from collections import Counter

import pytest

from async_rlhf import WorkerError
from testkit import runs
from testkit.simulated import SimulatedModels
from tests.world import World, trainer_of, watched_cluster


def random_options(rng):
    staleness = rng.choice([0, 0, 1, 2, 3])
    options = {
        "rollout.batch_size": rng.randint(1, 6),
        "train.num_episodes": rng.randint(1, 3),
        "train.no_streaming": rng.random() < 0.2,
        "algo.dynamic_filtering_enable": rng.random() < 0.5,
        "algo.dynamic_filtering_patience": 1000,
    }
    options |= {f"train.colocate_{flag}": rng.random() < 0.3 for flag in ("actor_ref", "critic_reward", "all")}
    if staleness:
        partial = rng.random() < 0.5
        options |= {
            "train.async_enable": True,
            "train.max_staleness": staleness,
            "train.partial_rollout_enable": partial,
        }
    if not options["train.colocate_all"] or staleness:
        options["vllm.num_engines"] = rng.randint(1, 3)
    return options


@pytest.mark.parametrize("seed", range(40))
async def test_no_overlap_no_stale_token_and_no_lost_prompt(seed, simulate):
    rng = random.Random(seed)
    world = World(seed, death_rate=rng.choice([0, 0.03]))
    config = simulate(world, random_options(rng))
    # The first and last rows are always kept, so that every drop falls into some step's metrics.
    fates = ["kept", *rng.choices(["kept", "half", "failed", "easy"], [6, 1, 1, 2], k=rng.randint(0, 18)), "kept"]
    config = config.updated({"data.no_shuffle": True})
    halves = Counter()

    async def reward(sample):
        await asyncio.sleep(rng.expovariate(500))
        fate = sample.columns["fate"]
        halves[sample.prompt] += 1
        return (
            None if fate == "failed" or (fate == "half" and halves[sample.prompt] % 2) else 1 - 0.5 * (fate != "easy")
        )

    rows = [{"input": str(row), "fate": fate} for row, fate in enumerate(fates)]
    async with asyncio.timeout(60), trainer_of(config, prompts=rows, reward=reward) as trainer:
        done = False
        while not done:  # a caller that keeps giving up, and coming back
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(rng.expovariate(20)):
                    async for _ in trainer.steps():
                        pass
                    done = True

    assert not world.clashes
    samples, metrics = runs.lines(config, "samples"), runs.lines(config, "metrics")
    assert [line["step"] for line in metrics] == list(range(1, len(metrics) + 1))
    assert max(line["staleness_max"] for line in metrics) <= config.staleness
    assert min(sample["staleness"] for sample in samples) >= 0

    episodes = config.train.num_episodes
    dropped = {"failed", "easy"} if config.algo.dynamic_filtering_enable else {"failed"}
    trained = [row for _, row in dict.fromkeys((sample["step"], sample["row"]) for sample in samples)]
    counted = sum(line.get("dropped/failed", 0) + line.get("dropped/filtered", 0) for line in metrics)
    assert len(trained) + counted == len(fates) * episodes
    # A row that fails every other time may, with two episodes in flight, fail twice in one of them.
    steady = [row for row, fate in enumerate(fates) if fate not in dropped | {"half"}]
    assert [row for row in trained if fates[row] != "half"] == steady * episodes


@pytest.mark.parametrize("seed", range(20))
async def test_an_error_or_a_cancellation_anywhere_ends_the_run_and_leaves_no_task(seed, simulate):
    rng = random.Random(seed)
    world = World(seed, error_rate=0.02 * (seed % 2))
    config = simulate(world, random_options(rng) | {"train.num_episodes": 1000})
    before = asyncio.all_tasks()
    with pytest.raises(WorkerError, match="injected error") if world.error_rate else pytest.raises(TimeoutError):
        async with asyncio.timeout(60 if world.error_rate else rng.uniform(0, 0.3)):
            async with trainer_of(config, prompts=runs.prompts(9), reward=lambda sample: 0.5) as trainer:
                async for _ in trainer.steps():
                    pass
    await runs.eventually(lambda: asyncio.all_tasks() <= before, 5)
    assert not world.clashes


async def hold_the_last_generation(world, config, until):
    """Train a step of 16 prompts, whose last reply comes only after `until` holds."""
    count = 0

    async def gate():
        nonlocal count
        count += 1
        await asyncio.sleep(0.003 * count)
        if world.log.count("generate") == 16 and not world.gates.get("held"):
            world.gates["held"] = True
            await runs.eventually(until, 20)

    world.gates["generate"] = gate
    async with trainer_of(config, prompts=runs.prompts(16)) as trainer:
        assert [step.number async for step in trainer.steps()] == [1]


async def test_every_role_with_devices_of_its_own_scores_while_generation_goes_on(simulate):
    world = World()
    forwards = {f"{role}.forward" for role in ("reward", "actor", "critic", "ref")}
    await hold_the_last_generation(world, simulate(world, {"rollout.batch_size": 16}), lambda: forwards <= {*world.log})
    assert all(world.log.count(name) > 1 for name in forwards)


async def test_roles_that_share_a_group_score_in_a_few_long_turns(simulate):
    world = World()
    config = simulate(world, {"rollout.batch_size": 16, "train.colocate_actor_ref": True})
    await hold_the_last_generation(world, config, lambda: "ref.forward" in world.log)
    assert 2 <= world.log.count("ref.forward") <= 3
    assert 2 <= world.log.count("actor.forward") <= 3


@pytest.mark.parametrize("staleness", [1, 3])
async def test_generation_runs_ahead_of_a_stalled_update_by_the_bound_and_no_more(staleness, simulate):
    world = World()
    options = {"rollout.batch_size": 4, "train.async_enable": True, "train.max_staleness": staleness}
    config = simulate(world, options | {"train.max_steps": 20})
    read = 0

    async def stream():
        nonlocal read
        while True:
            read += 1
            yield "x"

    async def stall():
        await runs.eventually(lambda: world.log.count("generate") >= 4 * (staleness + 1))
        await asyncio.sleep(0.1)  # time enough to run further, if it could
        world.gates["seen"] = world.log.count("generate"), read
        del world.gates["actor.train"]

    world.gates["actor.train"] = stall
    async with trainer_of(config, prompts=stream()) as trainer:
        async for _ in trainer.steps():
            break
    generated, read = world.gates["seen"]
    assert generated == 4 * (staleness + 1)
    assert read <= generated + 2 * 4


@pytest.mark.parametrize("partial", [False, True])
async def test_only_partial_rollouts_let_new_weights_overtake_a_long_response(partial, simulate):
    world = World()
    options = {"train.async_enable": True, "train.max_staleness": 1, "train.partial_rollout_enable": partial}
    config = simulate(world, options | {"rollout.batch_size": 1})
    syncs_seen = []

    async def gate():
        if world.log.count("generate") == 2:
            await runs.eventually(lambda: "actor.train" in world.log)
            with contextlib.suppress(TimeoutError):
                await runs.eventually(lambda: world.log.count("receive") == 2, 20 if partial else 0.2)
            syncs_seen.append(world.log.count("receive"))

    world.gates["generate"] = gate
    async with trainer_of(config, prompts=runs.prompts(2)) as trainer:
        assert [step.number async for step in trainer.steps()] == [1, 2]
    assert syncs_seen == [2 if partial else 1]


@pytest.mark.parametrize("seed", range(8))
async def test_runs_that_share_devices_survive_each_others_restarts(seed, simulate, tmp_path):
    world = World(seed, death_rate=0.2)
    options = {"rollout.batch_size": 3, "train.async_enable": True, "train.colocate_actor_ref": seed % 2 == 0}
    ppo = simulate(
        world, options | {"ckpt.output_dir": str(tmp_path / "ppo"), "eval.steps": 1, "ckpt.best_metric_key": "none"}
    )
    grpo = ppo.updated({"algo.advantage.estimator": "group_norm", "ckpt.output_dir": str(tmp_path / "grpo")})

    async def run(config):
        async with trainer_of(config, cluster, prompts=runs.prompts(15), eval_prompts=["x"]) as trainer:
            return [step.metrics["restarts"] async for step in trainer.steps()]

    async with asyncio.timeout(60), watched_cluster() as cluster:
        restarts = await asyncio.gather(run(ppo), run(grpo))
    assert [len(each) for each in restarts] == [5, 5]
    assert any(each[-1] for each in restarts), "something died"


async def test_a_prompt_that_the_reward_model_cannot_judge_is_counted(simulate, monkeypatch):
    async def compute_rewards(self, role, share):
        return {key: (1.0 if key[0] > 1 else float("nan"), False) for key in share.keys}

    monkeypatch.setattr(SimulatedModels, "compute_rewards", compute_rewards)
    async with trainer_of(simulate(World(), {}), prompts=runs.prompts(3)) as trainer:
        metrics = (await anext(trainer.steps())).metrics
    assert (metrics["samples"], metrics["reward_failures"], metrics["dropped/failed"]) == (4, 2, 1)


async def test_one_prompt_on_two_engines_gets_different_responses(simulate):
    config = simulate(World(), {"vllm.num_engines": 2})
    async with trainer_of(config, prompts=["same", "same"]) as trainer:
        await anext(trainer.steps())
    assert {event["args"]["rank"] for event in runs.work(config) if event["name"] == "rollout.generate"} == {0, 1}
    assert len({sample["response"] for sample in runs.lines(config, "samples")}) == 4


async def test_a_stream_is_not_read_past_the_last_step(simulate):
    read = []

    async def stream():
        while True:
            read.append("x")
            yield "x"

    config = simulate(World(), {"rollout.batch_size": 4, "train.max_steps": 3, "train.async_enable": True})
    async with trainer_of(config, prompts=stream()) as trainer:
        assert len([step async for step in trainer.steps()]) == 3
    assert len(read) == 12


async def test_a_short_batch_is_flushed_although_some_prompt_is_always_in_flight(simulate):
    world, flushed = World(), False

    async def stream():
        while True:
            yield "x"
            await asyncio.sleep(0.02)

    async def outlast_the_next_arrival():
        count = world.log.count("generate")
        with contextlib.suppress(TimeoutError):
            await runs.eventually(lambda: flushed or world.log.count("generate") > count, 0.5)

    world.gates["generate"] = outlast_the_next_arrival
    config = simulate(world, {"rollout.batch_size": 100, "train.max_steps": 2, "data.flush_timeout": 0.1})
    async with trainer_of(config, prompts=stream()) as trainer:
        flushed = (await anext(trainer.steps())).metrics["samples"]
    assert flushed < 200
