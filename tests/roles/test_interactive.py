"""`generate` beside training: what it takes, how much reaches the engines, and that neither holds up the other."""

import asyncio
import gc
import subprocess
import sys
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch

from async_rlhf import DataError, OptionsError, Trainer, WorkerError
from async_rlhf.cluster import workers
from async_rlhf.engines.local.scheduler import Scheduler
from async_rlhf.roles import preemption as live_share
from async_rlhf.tasks import cancel, finish
from testkit import runs
from tests.world import World, trainer_of


async def test_any_real_number_and_any_iterable_is_taken_and_anything_else_fails_alone(configure):
    async with Trainer(configure(), prompts=["q"], reward=runs.letters) as trainer:
        plain = await trainer.generate(["a", "b"], max_new_tokens=4, temperature=0.5, top_p=0.75, seed=1)
        good = [
            trainer.generate(prompts, max_new_tokens=tokens, temperature=heat, top_p=share, seed=np.int64(1))
            for prompts, tokens, heat, share in [
                (iter("ab"), np.int64(4), Decimal("0.5"), Decimal("0.75")),
                (np.array(["a", "b"]), 4.0, Fraction(1, 2), np.float32(0.75)),
                ({1: "a", 2: "b"}.values(), Decimal(4), torch.tensor(0.5), Fraction(3, 4)),
            ]
        ]
        numbers = [{"top_p": "0.9"}, {"temperature": 1j}, {"max_new_tokens": 2.5}, {"top_p": Decimal("NaN")}]
        bad = [trainer.generate(["a"], **each) for each in numbers]
        bad += [trainer.generate(prompts) for prompts in ("a", 7, ["a", 7], ["a", ""], [{"role": "user"}])]
        results = await asyncio.gather(*good, *bad, anext(trainer.steps()), return_exceptions=True)
    expected = [replace(reply, id="", log_probs=pytest.approx(reply.log_probs, abs=1e-4)) for reply in plain]
    assert [[replace(reply, id="") for reply in replies] for replies in results[:3]] == [expected] * 3
    assert results[-1].number == 1
    assert all(isinstance(error, OptionsError) for error in results[3:7])
    assert all(isinstance(error, DataError) for error in results[7:-1])


async def test_a_burst_waits_outside_the_engine_and_a_small_call_passes_a_large_one(simulate):
    world, release = World(), asyncio.Event()
    world.gates["generate"] = release.wait
    async with trainer_of(simulate(world, {"rollout.max_sequences": 8}), prompts=["x"]) as trainer:
        large = asyncio.create_task(trainer.generate(["x"] * 300))
        await runs.eventually(lambda: world.log.count("generate") == 4)
        small, given_up = (asyncio.create_task(trainer.generate(["x"])) for _ in range(2))
        stepping = asyncio.ensure_future(anext(trainer.steps()))
        await runs.eventually(lambda: world.log.count("generate") == 5)  # the rollout
        await cancel([given_up])
        release.set()
        await small
        assert not large.done()
        assert (len(await large), (await stepping).number) == (300, 1)
    assert world.log.count("generate") == 302


async def test_callers_who_still_wait_learn_that_the_run_has_ended(simulate):
    world = World()
    world.gates["generate"] = asyncio.Event().wait
    async with trainer_of(simulate(world, {"rollout.max_sequences": 2}), prompts=["x"]) as trainer:
        calls = [asyncio.create_task(trainer.generate(["x"])) for _ in range(3)]
        await runs.eventually(lambda: "generate" in world.log)
    assert all(isinstance(error, WorkerError) for error in await asyncio.gather(*calls, return_exceptions=True))


@pytest.mark.parametrize("options", [{}, {"train.async_enable": True}], ids=["hand-over", "sync"])
async def test_a_long_reply_is_paused_while_training_goes_on(options, configure, monkeypatch):
    """The reply cannot end before step 2 has, so a run that waits for it would hang."""
    monkeypatch.setattr(live_share, "SHORTEST_SLICE", 0)
    step, held = Scheduler.step, True

    def slowly(scheduler, *args):
        live = [rows[0] for job, rows in scheduler.jobs.items() if job.request.interactive]
        if held and len(live) == len(scheduler.jobs) == 1 and not live[0].request.pause.is_set() and live[0].limit > 10:
            return live[0].request.pause.wait(0.005)
        for row in live:
            row.stop_ids = frozenset()
        return step(scheduler, *args)

    monkeypatch.setattr(Scheduler, "step", slowly)
    config = configure(options | {"data.max_len": 200})
    async with Trainer(config, prompts=runs.prompts(8), reward=runs.letters) as trainer, asyncio.timeout(60):
        long = asyncio.create_task(trainer.generate(["a"], max_new_tokens=150))
        async for _ in trainer.steps():
            assert len((await trainer.generate(["b"], max_new_tokens=1))[0].token_ids) == 1
        assert trainer.completed_steps == 2 and not long.done()
        held = False
        [reply] = await long
    assert (len(reply.token_ids), reply.finish_reason, reply.policy_version) == (150, "length", 0)


async def test_a_request_is_served_while_a_sync_waits_for_the_rollouts(simulate):
    world, release = World(), asyncio.Event()

    async def hold_the_second_batch():
        if world.log.count("generate") == 2:
            await release.wait()

    world.gates["generate"] = hold_the_second_batch
    config = simulate(world, {"train.async_enable": True, "rollout.batch_size": 1})
    async with trainer_of(config, prompts=runs.prompts(2)) as trainer, asyncio.timeout(20):
        stepping = asyncio.ensure_future(anext(trainer.steps()))
        await runs.eventually(lambda: len(trainer._attempt.roles.pool.group._leases) == 2)
        assert (await trainer.generate(["x"]))[0].policy_version == 0
        release.set()
        await stepping


async def test_a_request_that_is_cancelled_during_a_long_sync_kills_no_engine(simulate, monkeypatch):
    monkeypatch.setattr(workers, "CANCEL_GRACE", 0.2)
    world, synced = World(), asyncio.Event()
    options = {"train.async_enable": True, "train.partial_rollout_enable": True, "rollout.batch_size": 1}
    async with trainer_of(simulate(world, options), prompts=["x"]) as trainer:
        world.gates["receive"] = synced.wait
        stepping = asyncio.ensure_future(anext(trainer.steps()))
        await runs.eventually(lambda: world.log.count("receive") == 2)
        world.gates["generate"] = lambda: finish(synced.wait())
        asking = asyncio.create_task(trainer.generate(["x"]))
        await runs.eventually(lambda: world.log.count("generate") == 2)
        await cancel([asking])
        await asyncio.sleep(0.5)
        synced.set()
        assert (await stepping).metrics["restarts"] == 0


async def test_ready_batches_are_trained_while_a_sync_waits_for_a_later_one(simulate):
    world, release = World(), asyncio.Event()

    async def hold_the_fourth_batch():
        if world.log.count("generate") == 4:
            await release.wait()

    world.gates["generate"] = hold_the_fourth_batch
    config = simulate(world, {"train.async_enable": True, "train.max_staleness": 3, "rollout.batch_size": 1})
    async with trainer_of(config, prompts=runs.prompts(9)) as trainer, asyncio.timeout(20):
        async for step in trainer.steps():
            assert step.metrics["staleness_max"] <= 3
            if step.number == 3:
                assert world.log.count("generate") == 4
                release.set()
    assert step.number == 9


async def test_new_prompts_are_generated_while_a_short_batch_awaits_its_rewards(simulate):
    world, traffic = World(), asyncio.Queue()

    async def stream():
        while row := await traffic.get():
            yield row

    async def reward(sample):
        if sample.prompt == "first":
            await runs.eventually(lambda: trainer._attempt.source.pipeline._open_batch.overdue)
            for row in ("second", None):
                traffic.put_nowait(row)
            await runs.eventually(lambda: world.log.count("generate") == 2, 20)
        return 1.0

    options = {"train.async_enable": True, "rollout.batch_size": 4, "train.max_steps": 2, "data.flush_timeout": 0.01}
    traffic.put_nowait("first")
    async with trainer_of(simulate(world, options), prompts=stream(), reward=reward) as trainer:
        assert [step.metrics["samples"] async for step in trainer.steps()] == [2, 2]


def test_the_heap_thaws_after_the_last_run_unless_the_host_froze_it():
    code = """
import gc
from async_rlhf.serving.collector import APPLICATIONS_OWN, frozen_heap
with frozen_heap:
    with frozen_heap:
        pass
    assert gc.get_freeze_count() > APPLICATIONS_OWN
assert gc.get_freeze_count() == 0
gc.freeze()
with frozen_heap:
    pass
assert gc.get_freeze_count() > APPLICATIONS_OWN
"""
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_full_collections_are_rare_only_while_the_queue_is_long(simulate):
    world, release, usual = World(), asyncio.Event(), gc.get_threshold()
    world.gates["generate"] = release.wait
    async with trainer_of(simulate(world, {}), prompts=["x"]) as trainer:
        calls = asyncio.gather(*(trainer.generate(["x"]) for _ in range(800)))
        await runs.eventually(lambda: "generate" in world.log)
        assert gc.get_threshold()[2] > usual[2]
        release.set()
        assert len(await calls) == 800 and gc.get_threshold() == usual
