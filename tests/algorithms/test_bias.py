"""The update has no bias that the options did not ask for."""

import math

import pytest

from async_rlhf import train
from async_rlhf.algorithms.schedules import update_sizes
from async_rlhf.models.roles.trained import TrainedRole
from testkit import runs
from tests.algorithms.helpers import ASYNC, actor_step, experience

CORRECTED = {"algo.advantage.is_correction_level": "token"}


@pytest.mark.parametrize(
    "options",
    [ASYNC, ASYNC | {"actor.policy_loss_type": "gspo"}, CORRECTED, CORRECTED | {"actor.policy_loss_type": "gspo"}],
)
async def test_with_top_p_a_fresh_sample_has_the_gradient_that_it_has_in_synchronous_mode(configure, options):
    common = {"rollout.top_p": 0.4, "algo.kl.init_coef": 0, "train.max_steps": 1}
    plain = {"actor.policy_loss_type": options.get("actor.policy_loss_type", "ppo")}
    results = [
        await train(configure(common | changes, folder), prompts=runs.prompts(4), reward=runs.letters)
        for folder, changes in (("plain", plain), ("other", options))
    ]
    expected, metrics = (result.metrics for result in results)
    assert metrics["ppo_clip_ratio"] == 0 and abs(metrics["ppo_kl"]) < 1e-5 and metrics["logprob_gap"] < 1e-5
    assert metrics["actor_grad_norm"] == pytest.approx(expected["actor_grad_norm"], rel=1e-3)


@pytest.mark.parametrize(("now", "ratio"), [(-0.9, math.exp(0.1)), (-1.05, 1), (-1.2, math.exp(-0.2) / 0.9)])
def test_with_top_p_drift_beyond_what_it_explains_is_still_corrected(now, ratio):
    _, gradient, _ = actor_step(ASYNC | {"rollout.top_p": 0.9}, [experience([1], sampling=[-1.0])], [now])
    assert gradient == pytest.approx([-ratio], rel=1e-5)


async def test_with_top_p_later_updates_of_a_step_are_still_clipped(configure):
    options = ASYNC | {"rollout.top_p": 0.1, "algo.kl.init_coef": 0, "train.max_epochs": 3, "actor.eps_clip": 0.001}
    config = configure(options)
    await train(config, prompts=runs.prompts(4), reward=runs.letters)
    assert "actor.forward" in {event["name"] for event in runs.work(config)}


def test_updates_are_as_few_as_before_and_differ_by_a_sample_at_most():
    assert update_sizes(129, 128) == [65, 64]
    for samples in range(1, 70):
        for batch in (1, 3, 16, 128):
            sizes = update_sizes(samples, batch)
            assert (sum(sizes), len(sizes)) == (samples, math.ceil(samples / batch))
            assert max(sizes) <= min(batch, min(sizes) + 1)


async def test_a_step_trains_in_updates_of_even_size(configure, monkeypatch):
    sizes, accumulate = [], TrainedRole._accumulate

    def watched(self, update, *args, **kwargs):
        sizes.append(len(update))
        return accumulate(self, update, *args, **kwargs)

    monkeypatch.setattr(TrainedRole, "_accumulate", watched)
    await train(configure({"train.batch_size": 15}), prompts=runs.prompts(4), reward=runs.letters)
    assert sizes == [8, 8]
