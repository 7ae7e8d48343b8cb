"""Rewards keep their differences on any scale, in every estimator, and rounding is no difference."""

import numpy as np
import pytest
import torch

from async_rlhf.algorithms.actions import Totals
from async_rlhf.algorithms.advantages import ESTIMATORS
from async_rlhf.algorithms.objectives import critic_loss
from async_rlhf.algorithms.running_baseline import RunningBaseline
from tests.algorithms.helpers import ESTIMATOR, build, floats, make_config

NAMES = [*ESTIMATORS, "running", "custom"]
GROUPS = [0] * 4 + [1] * 4 + [2] * 4
# As (offset, scale).
SCALES = [(0, 1e-30), (0, 1e-8), (0.5, 1e-8), (20, 60), (74, 6), (0, 1e6), (1e9, 1), (-1e9, 0.1), (0, 1e37)]


def experiences_of(name, rewards, options=(), **given):
    if name == "running":
        given["baseline"] = [RunningBaseline().after(rewards, len(rewards))] * len(rewards)
    chosen = {ESTIMATOR: name, "live.enable": name == "running", **dict(options)}
    return build(chosen, rewards, groups=GROUPS, advantage=lambda group: group - np.median(group), **given)[0]


def advantages(name, rewards, options=(), **given):
    return np.array([each.advantages[0] for each in experiences_of(name, rewards, options, **given)], dtype=np.float64)


def shape(values):
    """Without their mean and their size."""
    return (values - values.mean()) / values.std()


@pytest.mark.parametrize("name", NAMES)
def test_advantages_have_the_same_shape_on_any_scale(name):
    rng = np.random.default_rng(0)
    drawn = [(rng.choice([0, 1, -1]) * 10 ** rng.uniform(0, 9), 10 ** rng.uniform(-20, 25)) for _ in range(40)]
    for offset, scale in [*SCALES, *((ranges * scale, scale) for ranges, scale in drawn)]:
        plain = rng.random(12)
        got = advantages(name, offset + scale * plain)
        np.testing.assert_allclose(shape(got), shape(advantages(name, plain)), atol=1e-4, err_msg=f"{offset} {scale}")
        assert got.std() > 1e-3 and np.abs(got).max() <= 1.01e9, (offset, scale)
        if name != "running" or not 0.01 < scale < 10 - abs(offset):  # there it still remembers its made-up 0 and 1
            assert got.min() < 0 < got.max(), (offset, scale)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("offset", "scale"), SCALES)
def test_neither_the_kl_penalty_nor_the_critic_nor_a_discount_drowns_them(name, offset, scale):
    rng = np.random.default_rng(1)
    plain = np.tile([0.0, 1.0, 1.0, 0.0], 3)
    errors = {"ref_log_probs": [floats(rng.normal(0, 0.01, 2)) for _ in plain]}
    if name == "gae":
        errors["values"] = [floats(rng.normal(0, 1e-3, 2)) for _ in plain]
    options = {"algo.kl.init_coef": 0.01, "algo.advantage.gamma": 0.99, "algo.advantage.lambd": 0.95}
    experiences = experiences_of(name, offset + scale * plain, options, **errors)
    better, worse = (np.array([each.advantages for each in experiences])[plain == level] for level in (1, 0))
    assert worse.max() < 0 < better.min()

    if name == "gae":
        values = torch.zeros(24, requires_grad=True)
        loss, _ = critic_loss(make_config(), experiences, values, totals=Totals.of(experiences))
        loss.backward()
        assert loss.isfinite() and 1e-3 < values.grad.norm() < 1e10


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "pair",
    [(1e-8, 1e-8), (0.7, 0.7), (1e9 + 0.1,) * 2, (3e38, 3e38), (0.3, 0.1 + 0.2), (0.75, 0.75 + 2**-24)],
    ids=str,
)
def test_equal_rewards_and_their_rounding_give_exactly_0(name, pair):
    assert not advantages(name, list(pair) * 6).any()


def test_terms_that_cancel_leave_no_difference():
    got = advantages("group_norm", [0, 0.1 + 0.2 - 0.3] * 4 + [0, 1] * 2)
    assert not got[:8].any() and got[8:].all()


def test_rewards_that_have_converged_are_not_widened():
    rewards = [0.999, 1.0] * 6
    assert advantages("dr_grpo", rewards)[1] == pytest.approx(0.5)
    assert advantages("dr_grpo", rewards, reward_range=1.0)[1] == pytest.approx(0.0005)


def test_a_clip_range_is_in_the_rewards_own_units():
    clipped = {"reward.clip_range": (-10, 10)}
    assert advantages("dr_grpo", [0, 100] * 6, clipped)[:2].tolist() == [-10, 10]
    assert advantages("dr_grpo", [0, 2e-8] * 6, clipped)[1] == pytest.approx(1e-8)
    assert not advantages("gae", [74, 80] * 6, clipped).any()


@pytest.mark.parametrize(("first", "second"), [(0, 1e-8), (1e9, 1e9 + 1), (74, 80)])
def test_a_running_baseline_finds_a_scale_that_its_first_batches_did_not_show(first, second):
    baseline = RunningBaseline()
    for reward in (first, first, first, second):
        baseline = baseline.after([reward], 1)
    assert [baseline.relative(first), baseline.relative(second)] == pytest.approx([-(3**-0.5), 3**0.5], rel=0.05)


def test_a_running_baseline_settles_on_a_reward_that_repeats():
    baseline = RunningBaseline().after([0, 1], 32)
    for _ in range(300):
        baseline = baseline.after([0.7] * 32, 32)
    assert baseline.relative(0.7) == 0
    assert -13 < baseline.relative(0.6) < -1  # as after a length penalty
