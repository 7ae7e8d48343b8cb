"""reference-values.json holds the results of OpenRLHF 0.11.2's own functions, in float32, on padded inputs."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from async_rlhf.algorithms import targets
from async_rlhf.algorithms.actions import Totals
from async_rlhf.algorithms.advantages import advantages_and_returns
from async_rlhf.algorithms.kl_control import next_kl_coef
from async_rlhf.algorithms.objectives import critic_loss
from testkit.tiny import trajectory
from tests.algorithms.helpers import KL_LOSS, actor_step, build, experience, make_config

REFERENCE = json.loads(Path(__file__).with_name("reference-values.json").read_text())
INPUTS = REFERENCE["inputs"]
MASK = np.array(INPUTS["mask"], dtype=bool)


def cases(section):
    return pytest.mark.parametrize("case", REFERENCE[section], ids=lambda c: "-".join(map(str, c["options"].values())))


def flat(padded):
    return np.array(padded, dtype=np.float32)[MASK]


def rows(name):
    return np.split(flat(INPUTS[name]), MASK.sum(1).cumsum()[:-1])


def batch(**inputs):
    return [
        experience(advantages, **{field: rows(name)[i] for field, name in inputs.items()})
        for i, advantages in enumerate(rows("advantages"))
    ]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


@cases("advantages")
def test_advantages_and_returns(case, monkeypatch):
    returns = []  # an experience keeps them only for a critic

    def spy(*arguments):
        result = advantages_and_returns(*arguments)
        returns.append(result[1])
        return result

    monkeypatch.setattr(targets, "advantages_and_returns", spy)
    gae = case["options"]["algo.advantage.estimator"] == "gae"
    experiences, _ = build(
        case["options"] | {"rollout.max_new_tokens": INPUTS["max_new_tokens"], "reward.clip_range": (-10, 10)},
        INPUTS["rewards"],
        [trajectory([1], [5] * length) for length in MASK.sum(1)],
        groups=[0, 0, 0, 1, 1, 1],
        truncated=INPUTS["truncated"],
        log_probs=rows("old_log_probs"),
        ref_log_probs=rows("ref_log_probs"),
        values=rows("old_values") if gae else None,
    )
    assert_close(np.concatenate([e.advantages for e in experiences]), flat(case["advantages"]))
    assert_close(np.concatenate([e.returns for e in experiences] if gae else returns), flat(case["returns"]))


@cases("policy_loss")
def test_policy_loss(case):
    samples = batch(sampling="rollout_log_probs", old_log_probs="old_log_probs")
    loss, gradient, _ = actor_step(case["options"], samples, flat(INPUTS["log_probs"]))
    assert_close(loss, case["loss"])
    assert_close(gradient, flat(case["grad"]))


@cases("kl")
def test_kl(case):
    # Each token is an update of its own with no advantage, so the actor's loss is its KL.
    tokens = zip(*(flat(INPUTS[name]) for name in ("log_probs", "old_log_probs", "ref_log_probs")), strict=True)
    results = [
        actor_step(KL_LOSS | case["options"], [experience([0], old_log_probs=[old], ref_log_probs=[ref])], [new])
        for new, old, ref in tokens
    ]
    assert_close([loss for loss, _, _ in results], flat(case["per_token"]))
    assert_close([gradient[0] for _, gradient, _ in results], flat(case["grad_of_sum"]))


@cases("value_loss")
def test_value_loss(case):
    samples = batch(old_values="old_values", returns="returns")
    values = torch.tensor(flat(INPUTS["values"]), requires_grad=True)
    loss, metrics = critic_loss(make_config(case["options"]), samples, values, totals=Totals.of(samples))
    loss.backward()
    assert_close([loss.item(), metrics["critic_loss"].item()], case["loss"])
    assert_close(values.grad, flat(case["grad"]))
    assert_close(metrics["values"], flat(INPUTS["values"]).mean())


def test_adaptive_kl():
    case = REFERENCE["adaptive_kl"]
    options = make_config(case["options"]).algo.kl
    coef = options.init_coef
    for observed, expected in zip(case["observed"], case["coef"], strict=True):
        coef = next_kl_coef(options, coef, observed, case["samples_per_step"])
        assert coef == pytest.approx(expected, abs=1e-7)
