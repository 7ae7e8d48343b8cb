"""Seeded property tests of the real driver, over workers that sleep for random times, fail and die."""

import asyncio
import contextlib
import random
from collections import Counter
from dataclasses import replace

import pytest

from async_rlhf import Cluster, Config, WorkerError
from async_rlhf.cluster.inline import InlineBackend
from async_rlhf.cluster.stored import SamplesLostError
from async_rlhf.errors import WorkerLostError
from scripts.benchmarks.simulated import Durations, SimulatedTrainer, SleepingHost, save_simulated_model
from tests import runs


class World:
    """What the workers of one run do, and what was seen of them."""

    def __init__(self, seed=0, death_rate=0.0, error_rate=0.0):
        self.random = random.Random(seed)
        self.death_rate, self.error_rate = death_rate, error_rate
        self.log = []
        self.clashes = []
        self.gates = {}


class WatchedHost(SleepingHost):
    """One process is one device group here, so it can see by itself whether two roles overlap."""

    world = None

    def __init__(self, *args):
        super().__init__(*args)
        self.active = Counter()
        self.roles = []
        self.loaded = False

    async def load(self, role):
        self.roles.append(role)

    async def load_engine(self, share_model):
        await self.work("load_engine", 0)
        self.loaded = True

    async def receive(self, version):
        assert self.loaded, "weights for an engine that has not been loaded"
        return await super().receive(version)

    async def work(self, name, seconds):
        world = self.world
        allowed = [{"generate"}, {"load_engine"}, {"send", "receive"}] + [
            {"generate", "receive"}
        ] * self.config.train.partial_rollout_enable
        if +self.active and not any({name, *+self.active} <= together for together in allowed):
            world.clashes.append((name, *+self.active))
        self.active[name] += 1
        world.log.append(name)
        try:
            if gate := world.gates.get(name):
                await gate()
            await asyncio.sleep(world.random.expovariate(1000) if world.random.random() < 0.7 else 0)
            replaceable = self.roles in (["ref"], ["reward"]) or (not self.roles and self.versions)
            if replaceable and world.random.random() < world.death_rate:
                raise WorkerLostError("injected death")
            if world.random.random() < world.error_rate:
                raise ValueError("injected error")
        finally:
            self.active[name] -= 1


class WatchedTrainer(SimulatedTrainer):
    _host = f"{__name__}:WatchedHost"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_simulated_model(tmp_path_factory.mktemp("simulated"), Durations())


@pytest.fixture
def simulate(model, tmp_path, monkeypatch):
    """Any layout, with all of its workers in this process."""
    machine = InlineBackend.machine

    async def any_layout(self, config):
        return replace(await machine(self, config), inline=False)

    monkeypatch.setattr(InlineBackend, "machine", any_layout)

    def build(world, options):
        monkeypatch.setattr(WatchedHost, "world", world)
        base = {
            "actor.model_name_or_path": model,
            "actor.num_gpus_per_node": 1,
            "reward.model_name_or_path": f"{model}/reward",
            "reward.max_failure_rate": 1,
            "rollout.max_new_tokens": 16,
            "rollout.n_samples_per_prompt": 2,
            "train.max_tokens_per_gpu": 16,
            "logger.samples_per_step": -1,
            "ckpt.output_dir": str(tmp_path),
            "cluster.device": "cpu",
            "cluster.max_restarts": 10_000,
        }
        return Config(**base | options)

    return build


def trainer_of(config, cluster=None, **given):
    return WatchedTrainer(config, cluster=cluster or Cluster("inline"), **given)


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

    async with asyncio.timeout(60), Cluster("inline") as cluster:
        restarts = await asyncio.gather(run(ppo), run(grpo))
    assert [len(each) for each in restarts] == [5, 5]
    assert any(each[-1] for each in restarts), "something died"


async def test_a_caller_who_gives_up_during_an_engines_restart_does_not_end_the_run(simulate):
    world, release = World(), asyncio.Event()
    async with trainer_of(simulate(world, {"rollout.batch_size": 1}), prompts=["x"]) as trainer:
        await trainer._loop.roles.generator.engines[0].workers.stop("It died.")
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
