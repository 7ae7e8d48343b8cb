"""A role whose training has gone wrong says so, and is never written out as if it were trained."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from async_rlhf import WorkerError
from async_rlhf.models.device import Device
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.critic import Critic
from testkit.training import train_step
from tests.models.support import CPU, make_config, make_experiences

FLOAT16 = Device(CPU.torch, torch.float16)


def scaled(factor):
    return [replace(e, advantages=e.advantages * factor, returns=e.returns * factor) for e in make_experiences()]


@pytest.mark.parametrize(("kind", "device"), [(Actor, CPU), (Critic, CPU), (Actor, FLOAT16)])
def test_three_failed_updates_in_a_row_end_training(model_of, kind, device):
    role = kind(make_config(model_of("llama")), device, 10)
    for factor in (np.nan, np.nan, 0.01, np.nan, np.nan):
        assert train_step(role, scaled(factor))[f"{role.name}_skipped_updates"] == np.isnan(factor)
    with pytest.raises(WorkerError, match=rf"diverged: the {role.name}.* 3 updates in a row.*--{role.name}.adam.lr"):
        train_step(role, scaled(np.nan))


def test_float16_may_overflow_while_it_looks_for_its_loss_scale(model_of):
    actor = Actor(make_config(model_of("llama")), FLOAT16, 20)
    skipped = [train_step(actor, scaled(1e3))["actor_skipped_updates"] for _ in range(14)]
    assert skipped[:4] == [1] * 4 and 0 in skipped


def test_a_model_that_never_had_a_finite_gradient_is_not_exported(model_of, tmp_path):
    actor = Actor(make_config(model_of("llama")), CPU, 10)
    train_step(actor, scaled(np.nan))
    with pytest.raises(WorkerError, match="never had a finite gradient"):
        actor.export(tmp_path / "model")
    assert not (tmp_path / "model").exists()
    train_step(actor, scaled(1))
    actor.export(tmp_path / "model")


def test_updates_without_a_gradient_do_not_hide_the_failures_between_them(model_of, tmp_path):
    actor = Actor(make_config(model_of("llama")), CPU, 10)
    for factor in (np.nan, 0, np.nan, 0):
        train_step(actor, scaled(factor))
    with pytest.raises(WorkerError, match="never had a finite gradient"):
        actor.export(tmp_path / "model")
    with pytest.raises(WorkerError, match="3 updates in a row"):
        train_step(actor, scaled(np.nan))


def test_finite_weights_that_give_no_finite_outputs_are_not_exported(model_of, tmp_path):
    actor = Actor(make_config(model_of("gpt2"), {"actor.adam.lr": 1e30}), CPU, 10)
    assert train_step(actor, scaled(1))["actor_skipped_updates"] == 0
    assert all(parameter.isfinite().all() for parameter in actor.network.model.parameters())
    with pytest.raises(WorkerError, match="outputs that are not finite"):
        actor.export(tmp_path)


def test_a_ruined_weight_that_the_samples_do_not_reach_is_found(model_of):
    actor = Actor(make_config(model_of("llama")), CPU, 10)
    train_step(actor, scaled(1))
    actor.check_finite()
    actor.network.model.get_input_embeddings().weight.data[3] = np.inf
    with pytest.raises(WorkerError, match="not finite"):
        actor.check_finite()
