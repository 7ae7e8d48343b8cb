from decimal import Decimal

import numpy as np
import pytest
import torch

from async_rlhf.environments.failures import FailureWatch
from async_rlhf.environments.rewards import as_outcome, check_weights, combine
from async_rlhf.environments.rewards.outcomes import from_openrlhf
from async_rlhf.errors import OptionsError, RewardError
from async_rlhf.types import Failure, Reward

GOOD = Reward(1.0, 1.0)


@pytest.mark.parametrize(
    ("value", "reward"),
    [
        (0.0, 0.0),
        (-3, -3.0),
        (True, 1.0),
        (np.bool_(False), 0.0),
        (np.float32(0.5), 0.5),
        (np.array([[2]]), 2.0),
        (Decimal("0.25"), 0.25),
        (torch.tensor(1.5, requires_grad=True), 1.5),
        (torch.tensor([0.5], dtype=torch.bfloat16), 0.5),
        ([torch.tensor([4])], 4.0),
    ],
)
def test_numbers_of_every_kind_become_floats(value, reward):
    outcome = as_outcome(value)
    assert outcome == Reward(reward, reward)
    assert type(outcome.reward) is float


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (None, "could not be judged"),
        (float("nan"), "nan"),
        (torch.tensor(float("-inf")), "-inf"),
        (1e39, "float32"),
        (10**400, "one number"),
        ("1.0", "'1.0'"),
        (np.str_("1"), "one number"),
        ([1.0, 0.0], "[1.0, 0.0]"),
        (1j, "one number"),
        ({}, "empty dict"),
        ({"style": 1, "facts": None}, "'facts'"),
    ],
)
def test_anything_else_is_a_failure_with_its_cause(value, cause):
    assert cause in as_outcome(value).cause


def test_parts_add_up_and_are_logged():
    assert as_outcome({"a": 1, "b": np.float32(-0.25)}) == Reward(0.75, 0.75, {"reward/a": 1.0, "reward/b": -0.25})


def test_openrlhf_results_take_tensors_lists_and_scalars():
    logs = {"accuracy": torch.tensor(1.0), "length": [7], "note": "text", "empty": float("nan")}
    result = {"rewards": torch.tensor([2.0]), "scores": 0, "extra_logs": logs}
    assert from_openrlhf(result) == Reward(2.0, 0.0, {"accuracy": 1.0, "length": 7.0})
    assert from_openrlhf({"rewards": [3], "scores": None, "extra_logs": None}) == Reward(3.0, 3.0)


@pytest.mark.parametrize(
    "result",
    [1.0, {"reward": 1}, {"rewards": []}, {"rewards": [1, 2]}, {"rewards": [None]}, {"rewards": 1, "scores": "x"}],
)
def test_malformed_openrlhf_results_fail(result):
    assert isinstance(from_openrlhf(result), Failure)


def test_sources_are_weighted_and_logged_apart():
    outcomes = {"model": Reward(2.0, 1.0, {"length": 5.0}), "math": Reward(1.0, 1.0, {"length": 7.0})}
    logs = {"reward/model": 2.0, "reward/math": 1.0, "length": 5.0, "math/length": 7.0}
    assert combine(outcomes, {"math": 0.5}) == Reward(2.5, 1.5, logs)
    assert combine({"math": GOOD}, {}) == GOOD
    assert combine({"math": GOOD}, {"math": -2}) == Reward(-2.0, -2.0)


def test_one_failed_source_fails_the_sample_unless_it_has_no_weight():
    outcomes = {"math": GOOD, "http": Failure("down")}
    assert combine(outcomes, {}) == Failure("Grader 'http': down")
    assert combine(outcomes, {"http": 0}) == Reward(1.0, 1.0, {"reward/math": 1.0})


def test_no_reward_at_all_is_not_a_zero():
    assert "Nothing gave" in combine({}, {}).cause
    assert "Nothing gave" in combine({"math": GOOD}, {"math": 0}).cause


def test_weights_must_name_sources_and_leave_a_reward():
    check_weights({"math": 0}, ["math", "model"])
    with pytest.raises(OptionsError, match=r"'maths'.*math, model"):
        check_weights({"maths": 1}, ["math", "model"])
    with pytest.raises(OptionsError, match="weight 0"):
        check_weights({"math": 0}, ["math"])


def test_failures_at_the_allowed_rate_never_stop_the_run():
    watch = FailureWatch(0.25, 8)
    for _ in range(50):
        watch.record([Failure("early"), GOOD, GOOD, GOOD])
    watch.record([GOOD] * 8)
    with pytest.raises(RewardError, match=r"(?s)3 of the last 8.*max_failure_rate.*first$"):
        watch.record([Failure("first"), Failure("second"), Failure("third")])
