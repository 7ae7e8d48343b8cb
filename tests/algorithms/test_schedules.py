import itertools
import math
from typing import get_args

import pytest
import torch
from transformers.optimization import get_scheduler

from async_rlhf.algorithms.kl_control import next_kl_coef
from async_rlhf.algorithms.schedules import learning_rate_factor, planned_steps, planned_updates
from async_rlhf.errors import OptionsError
from async_rlhf.options.roles import TrainedOptions
from tests.algorithms.helpers import make_config

SCHEDULES = get_args(TrainedOptions.model_fields["lr_scheduler"].annotation)


def sized(prompts, samples, batch, epochs, episodes, max_steps=None):
    rollout = {"rollout.batch_size": prompts, "rollout.n_samples_per_prompt": samples}
    train = {"batch_size": batch, "max_epochs": epochs, "num_episodes": episodes, "max_steps": max_steps}
    return make_config(rollout | {f"train.{name}": value for name, value in train.items()})


@pytest.mark.parametrize(("total", "ratio"), [(1, 0.03), (24, 0), (24, 0.03), (50, 0.25), (5, 1)])
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules_equal_those_of_transformers_but_for_its_first_rate_of_0(name, total, ratio):
    options = make_config({"actor.lr_scheduler": name, "actor.lr_warmup_ratio": ratio, "actor.min_lr_ratio": 0.2}).actor
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=options.adam.lr)
    extra = {"min_lr_rate": 0.2} if name == "cosine_with_min_lr" else None
    (theirs,) = get_scheduler(name, optimizer, math.ceil(total * ratio), total, extra).lr_lambdas
    ours = [learning_rate_factor(options, update, total) for update in range(total)]
    expected = [theirs(update) for update in range(total)]
    expected[0] = expected[0] or 1 / math.ceil(total * ratio)
    assert ours == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("name", SCHEDULES)
def test_no_update_has_a_rate_of_0_even_past_the_plan(name):
    for total, ratio in itertools.product([1, 2, 3, 100], [0, 0.03, 0.5, 1]):
        options = make_config({"actor.lr_scheduler": name, "actor.lr_warmup_ratio": ratio, "actor.min_lr_ratio": 0})
        rates = [learning_rate_factor(options.actor, update, total) for update in range(2 * total + 2)]
        assert min(rates) > 1e-4 and max(rates) <= 1
        assert rates[total:] == sorted(rates[total:], reverse=True)


def test_24_updates_on_a_schedule_of_24():
    config = sized(8, 4, 8, 2, 3).updated({"actor.lr_warmup_ratio": 0, "actor.lr_scheduler": "linear"})
    assert (planned_steps(config, 8), planned_updates(config, 8)) == (3, 24)
    assert [learning_rate_factor(config.actor, update, 24) for update in (0, 23)] == pytest.approx([1, 1 / 24])


def test_the_rate_does_not_rise_again_past_the_end():
    assert [learning_rate_factor(make_config().actor, update, 10) for update in (10, 19)] == [0.1, 0.1]


@pytest.mark.parametrize("rate", [0, 1e-8])
def test_polynomial_with_a_peak_below_its_final_rate(rate):
    options = make_config({"actor.lr_scheduler": "polynomial", "actor.adam.lr": rate}).actor
    assert learning_rate_factor(options, 5, 10) == 1


def test_the_plan_equals_a_count():
    for prompts, batch, max_steps in itertools.product([0, 3, 8, 10], [5, 12, 100], [None, 1, 3, 4, 100]):
        episode = [min(4, prompts - start) for start in range(0, prompts, 4)]
        steps = (episode * 3)[:max_steps]
        updates = sum(2 * len(range(0, 3 * size, batch)) for size in steps)
        config = sized(4, 3, batch, 2, 3, max_steps)
        assert (planned_steps(config, prompts), planned_updates(config, prompts)) == (len(steps), updates)


def test_streams():
    endless, bounded = sized(4, 3, 5, 2, 1), sized(4, 3, 5, 2, 1, max_steps=7)
    assert (planned_steps(endless, None), planned_updates(endless, None)) == (None, None)
    assert (planned_steps(bounded, None), planned_updates(bounded, None)) == (7, 42)
    for name in ("constant", "constant_with_warmup", "inverse_sqrt"):
        assert learning_rate_factor(make_config({"actor.lr_scheduler": name}).actor, 0, None) == 1
    with pytest.raises(OptionsError, match=r"--train\.max_steps"):
        learning_rate_factor(endless.actor, 0, None)


def test_the_kl_coefficient_stays_positive_and_finite():
    adaptive = make_config({"algo.kl.target": 1, "algo.kl.horizon": 10}).algo.kl
    assert next_kl_coef(adaptive, 0.5, 0.0, samples=1000) == pytest.approx(0.05)
    assert next_kl_coef(adaptive, 0.5, math.nan, samples=8) == 0.5
    assert next_kl_coef(make_config().algo.kl, 0.5, 9.0, samples=8) == 0.5
