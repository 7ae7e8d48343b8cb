"""Which versions users get: the gate, pinning, and both across a restart."""

import asyncio
import shutil
from pathlib import Path

import numpy as np
import pytest

from async_rlhf import CheckpointError, OptionsError, Trainer
from async_rlhf.checkpoints import disk
from async_rlhf.checkpoints.versions import VersionStore
from async_rlhf.live.service import LiveService
from async_rlhf.live.verdict import GateState, judge
from async_rlhf.roles.model_role import ModelRole
from async_rlhf.tracking.report import write_report
from testkit import runs
from tests.live.support import fingerprint, rated, step, train_on, trained

GATED = {"eval.steps": 1, "eval.n_samples_per_prompt": 1, "live.gate_patience": 2, "ckpt.max_num": 1}


class Judge:
    """A reward that gives whatever it is told to, and remembers what it saw."""

    def __init__(self):
        self.score, self.seen = 0.5, []

    async def __call__(self, sample):
        self.seen.append(sample.response)
        return self.score


def gated(config, reward):
    return Trainer(config, eval_prompts=runs.prompts(8), reward=reward)


def test_a_version_fails_only_if_it_is_worse_by_more_than_the_noise_of_paired_scores():
    rng = np.random.default_rng(0)
    difficulty = rng.normal(0, 5, 400)  # unpaired, it would hide every change

    def scores(shift):
        return dict(enumerate((difficulty + shift + rng.normal(0, 0.2, 400))[:, None].tolist()))

    assert np.mean([judge(scores(0), scores(0)).passed for _ in range(100)]) > 0.93
    assert not any(judge(scores(-0.08), scores(0)).passed for _ in range(100))
    best = {row: [row % 2] for row in range(40)}
    assert judge(best, best).passed and not judge({row: [score - 0.01] for row, [score] in best.items()}, best).passed


@pytest.mark.parametrize(("bad", "good"), [(0, 1), (-9, -1), (48, 91)])
def test_a_failed_reward_never_helps_a_version_through_the_gate(bad, good):
    def every(*rewards):
        return dict.fromkeys(range(20), rewards)

    best = every(bad, good, good)
    assert not judge(every(None, None, good), best).passed
    assert judge(every(None, good, good), best).change <= 0
    assert not judge({0: best[0]}, best).passed and not judge({}, best).passed
    assert not judge(every(bad, good, good), every(None, None, good)).passed, "the reward was down for the best"
    assert judge(every(None, bad, good), every(None, bad, good)) == (0, 0)


async def test_the_gate_judges_the_served_weights_and_the_records_their_average(configure):
    options = GATED | {"eval.temperature": 0, "actor.adam.lr": 0.05, "train.enable_ema": True, "train.ema_beta": 0.9}
    config, seen = configure(options), []

    async def reward(sample):
        seen.append(sample.response)
        return (len(seen) - 1) // 8  # the number of the evaluation

    async with gated(config, reward) as trainer:
        _, metrics = await train_on(trainer, seed=0)
        served = sorted(reply.text for reply in await trainer.generate(runs.prompts(8), temperature=0, store=False))
    assert (metrics["eval_default_pass1"], metrics["gate/change"]) == (1, 2)
    assert sorted(seen[8:16]) != served == sorted(seen[16:])


def test_steps_that_a_return_has_undone_do_not_age_a_version():
    gate = GateState(passed=10)
    gate.note_return(40)
    assert [gate.age(version, 42) for version in (5, 10, 41)] == [7, 2, 1]
    gate.note_return(70)
    assert gate.age(10, 70) == 0


async def test_users_get_only_versions_that_pass_and_training_returns_after_failures(configure, tmp_path, caplog):
    config, reward = configure(GATED), Judge()
    async with gated(config, reward) as trainer:
        await train_on(trainer)
        good, weights = await fingerprint(trainer), await trainer.save(tmp_path / "good")
        assert trainer.served_version == 1

        reward.score = 0.4
        _, failed = await train_on(trainer)
        assert runs.distance(weights, await trainer.save(tmp_path / "failed")) == 0
        replies, returned = await train_on(trainer)
        assert {reply.policy_version for reply in replies} == {1} and await fingerprint(trainer) == good
        assert runs.distance(weights, await trainer.save(tmp_path / "returned")) == 0

        reward.score = 0.6
        _, passed = await train_on(trainer)
        assert trainer.served_version == 4 and await fingerprint(trainer) != good
    assert (failed["gate/passed"], failed["gate/change"], failed["live/served_version"]) == (0, pytest.approx(-0.1), 1)
    assert "gate/returned" not in failed and returned["gate/returned"] and passed["gate/passed"]
    assert passed["staleness"] == 0 and passed["logprob_gap"] < 1e-4  # the weights are those that answered
    assert len(set(trained(config))) == len(trained(config)) == 16 and "no gate" not in caplog.text
    page = write_report(config.ckpt.output_dir).read_text()
    assert "failed, and training returned" in page and "Mean rating" in page and "seconds for a reply" in page


async def test_training_returns_before_the_served_replies_would_be_too_stale(configure):
    reward = Judge()
    async with gated(configure(GATED | {"live.gate_patience": 9, "train.max_staleness": 1}), reward) as trainer:
        await train_on(trainer)
        reward.score = 0
        assert ["gate/returned" in (await train_on(trainer))[1] for _ in range(4)] == [False, True, False, True]


async def test_a_restart_serves_at_once_and_holds_new_versions_against_the_best_served(configure, monkeypatch):
    config, reward = configure(GATED | {"eval.temperature": 0, "actor.adam.lr": 0.05}), Judge()
    async with gated(config, reward) as trainer:
        stepping = asyncio.create_task(step(trainer))
        await runs.eventually(lambda: len(reward.seen) == 8)
        reward.score = 0.6
        await rated(trainer, [0, 1, 0, 1])
        await stepping
        good, replies_of_the_best = await fingerprint(trainer), sorted(reward.seen[8:])
        reward.score = 0.1
        await train_on(trainer)
        assert sorted(reward.seen[16:]) != replies_of_the_best
        await trainer.checkpoint()

    release, load = asyncio.Event(), ModelRole.load

    async def slow_load(self):
        await release.wait()
        await load(self)

    monkeypatch.setattr(ModelRole, "load", slow_load)
    reward.score, reward.seen = 60, []  # another scale, so the earlier scores would let anything through
    async with gated(config, reward) as trainer:
        assert trainer.served_version == 1 and await fingerprint(trainer) == good
        await rated(trainer, [0, 1, 0])
        release.set()
        stepping = asyncio.create_task(step(trainer))
        await runs.eventually(lambda: len(reward.seen) == 8 or stepping.done())
        assert sorted(reward.seen) == replies_of_the_best
        reward.score = 50
        await rated(trainer, [1])
        metrics = (await stepping).metrics
    assert (metrics["gate/change"], metrics["gate/returned"], metrics["live/served_version"]) == (-10, 1, 1)
    assert metrics["logprob_gap"] > 1e-3  # it trained the failed weights, and not the best that it had evaluated


async def test_a_reward_that_was_down_for_the_best_version_lets_no_worse_one_through(configure):
    config, reward = configure(GATED | {"eval.temperature": 0, "actor.adam.lr": 0.05}), Judge()
    reward.score = float("nan")
    async with gated(config, reward) as trainer:
        stepping = asyncio.create_task(step(trainer))
        await runs.eventually(lambda: trainer._service.best_scores)
        reward.score, first = 0.1, sorted(reward.seen[:8])
        await rated(trainer, [0, 1, 0, 1])
        await stepping
        assert trainer.served_version == 0

        reward.score, reward.seen = 0.5, []
        stepping = asyncio.create_task(step(trainer))
        await runs.eventually(lambda: trainer._service.best_scores)
        assert sorted(reward.seen) == first
        reward.score = 0.1
        await rated(trainer, [0, 1, 0, 1])
        metrics = (await stepping).metrics
    assert (metrics["gate/change"], metrics["live/served_version"]) == (pytest.approx(-0.4), 0)
    assert metrics["logprob_gap"] > 1e-3  # training went on from step 1


async def test_a_run_serves_no_versions_that_its_checkpoints_do_not_lead_to(configure):
    config = configure()
    output = Path(config.ckpt.output_dir)
    async with Trainer(config) as trainer:
        await train_on(trainer)
    shutil.rmtree(output / "checkpoints")
    with pytest.raises(CheckpointError, match="holds the versions of a live run"):
        await Trainer(config).__aenter__()
    (output / "journal.sqlite").unlink()
    async with Trainer(configure({"ckpt.overwrite": True})) as trainer:
        assert trainer.served_version == 0


def test_a_pin_survives_a_version_that_is_begun_meanwhile(tmp_path, monkeypatch):
    store = VersionStore(tmp_path, "transformers")
    store.begin()
    monkeypatch.setattr(disk, "sync", lambda _: store.begin())
    store.pin(0)
    assert (tmp_path / "served/pinned.json").exists()


async def test_a_version_that_passed_just_before_a_crash_is_served_after_it(configure, monkeypatch):
    config = configure(GATED)
    async with gated(config, Judge()) as trainer:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(LiveService, "publish", lambda *_: 1 / 0)
            await train_on(trainer)
        assert trainer.served_version == 0 and await trainer.generate(["q"])
    async with gated(config, Judge()) as trainer:
        await runs.eventually(lambda: trainer.served_version == 1)


async def test_a_pinned_version_is_served_and_kept_also_across_a_restart(configure):
    config = configure({"live.kept_versions": 2})
    served = Path(config.ckpt.output_dir, "served")
    async with Trainer(config) as trainer:
        first = await fingerprint(trainer)
        await train_on(trainer)
        await trainer.pin(0)
        for _ in range(3):
            replies, metrics = await train_on(trainer)
        assert replies[0].policy_version == metrics["live/served_version"] == trainer.served_version == 0
        for missing in (1, "3", True):
            with pytest.raises(OptionsError, match="kept versions are 0, 3, 4"):
                await trainer.pin(missing)
    async with Trainer(config) as trainer:
        assert trainer.served_version == 0 and await fingerprint(trainer) == first
        with (served / "version3/weights-00000.safetensors").open("r+b") as file:
            file.seek(-8, 2)
            file.write(b"\x01" * 8)
        with pytest.raises(CheckpointError, match="damaged"):
            await trainer.pin(3)
        assert await fingerprint(trainer) == first
        await trainer.pin(None)
        assert (await trainer.generate(["q"]))[0].policy_version == 4

    shutil.rmtree(served / "version4")
    with pytest.raises(CheckpointError, match=r"version3 are damaged"):
        await Trainer(config).__aenter__()
