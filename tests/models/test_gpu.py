"""The paths that only a GPU takes: the flash kernel, half precision and offloading."""

from dataclasses import replace

import pytest
import torch

from async_rlhf.models.device import Device
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.critic import Critic
from async_rlhf.models.roles.reference import Reference
from async_rlhf.models.roles.reward import RewardModel
from testkit import tiny
from testkit.training import train_step
from tests.models.roles.support import BUDGET, make_episodes
from tests.models.support import (
    CPU,
    assert_close,
    first_gradients,
    make_config,
    make_experiences,
    make_trajectories,
    save_value_model,
    trained_weights,
)

pytestmark = pytest.mark.gpu


def assert_same_update(gpu, cpu, experiences):
    metrics = train_step(gpu, experiences)
    metrics.pop("mfu", None)  # which only a known GPU has
    assert metrics == pytest.approx(train_step(cpu, experiences), rel=0.05, abs=0.02)
    assert_close(first_gradients(gpu), first_gradients(cpu), atol=0.05)


@pytest.mark.parametrize("kind", tiny.KINDS)
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_gpu_agrees_with_the_cpu(model_of, kind, dtype):
    config = make_config(model_of(kind), {"ds.param_dtype": dtype, "actor.max_norm": 0})
    gpu, cpu = Actor(config, Device.detect(config, gpu=True), 1), Actor(config, CPU, 1)
    assert gpu.network.packs and gpu.network.slices_head
    assert_close(gpu.forward(make_trajectories()), cpu.forward(make_trajectories()), atol=0.1)
    experiences = [replace(experience, old_log_probs=None) for experience in make_experiences()]
    assert_same_update(gpu, cpu, experiences)


@pytest.mark.parametrize("loss", ["ppo", "gspo"])
@pytest.mark.parametrize("budget", [BUDGET, 1000])
def test_a_gpu_agrees_with_the_cpu_on_episodes_of_several_sequences(model_of, budget, loss):
    options = {"train.max_tokens_per_gpu": budget, "actor.policy_loss_type": loss, "actor.max_norm": 0}
    config = make_config(model_of("llama"), options)
    gpu, cpu = Actor(config, Device.detect(config, gpu=True), 1), Actor(config, CPU, 1)
    assert_close(gpu.forward(make_episodes()), cpu.forward(make_episodes()), atol=0.2)
    experiences = [replace(experience, old_log_probs=None) for experience in make_experiences(make_episodes())]
    assert_same_update(gpu, cpu, experiences)


def test_the_flash_kernel_honours_a_sliding_window(tiny_model):
    config = make_config(tiny_model("gemma2", attn_logit_softcapping=None, initializer_range=0.06))
    gpu, cpu = Reference(config, Device.detect(config, gpu=True)), Reference(config, CPU)
    assert gpu.network.packs
    assert_close(gpu.forward(make_trajectories()), cpu.forward(make_trajectories()), atol=0.1)


def test_idle_roles_leave_the_gpu_and_come_back(model_of, tmp_path):
    options = {"ds.enable_sleep": True, "reward.model_name_or_path": save_value_model(tmp_path)[0]}
    config = make_config(model_of("llama"), options)
    device = Device.detect(config, gpu=True)
    for role in (
        Actor(config, device, 1),
        Critic(config, device, 1),
        Reference(config, device),
        RewardModel(config, device),
    ):
        scores = role.forward(make_trajectories())
        role.vacate()
        assert not any(parameter.is_cuda for parameter in role.network.model.parameters())
        role.restore()
        assert_close(role.forward(make_trajectories()), scores, 0, 0)


def test_offloaded_optimizer_state_gives_the_same_updates(model_of):
    config = make_config(model_of("llama"), {"train.max_epochs": 2, "train.full_determinism_enable": True})
    device = Device.detect(config, gpu=True)
    resident, offloaded = Actor(config, device, 2), Actor(config.updated({"ds.adam_offload": True}), device, 2)
    for actor in resident, offloaded:
        train_step(actor, make_experiences())
    assert_close(trained_weights(offloaded), trained_weights(resident))
    assert offloaded.state_dict()["optimizer"]["state"]["lm_head.weight"]["exp_avg"].device == torch.device("cpu")
