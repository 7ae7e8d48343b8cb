"""Sharded roles give one rank's results. The groups of processes are started once and serve every case."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from async_rlhf.checkpoints import tensors
from async_rlhf.models.device import Device
from async_rlhf.models.io.formats import ModelFiles
from async_rlhf.models.io.loading import load_policy, named_blocks
from async_rlhf.models.parallel.ranks import Ranks, local
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.critic import Critic
from async_rlhf.models.roles.reference import Reference
from testkit import tiny
from testkit.training import train_step
from tests.models.parallel.support import LORA, SPLIT, assert_same_as_one_rank, score_frozen, train_and_report
from tests.models.support import (
    CPU,
    GRPO,
    assert_close,
    make_config,
    make_experiences,
    make_trajectories,
    plain_model,
    save_encoder,
    save_value_model,
    trained_weights,
    without_advantage,
)


@pytest.mark.parametrize("sharded", [{}, SPLIT], ids=["fsdp", "tensor"])
@pytest.mark.parametrize(
    ("role", "kind", "options"),
    [
        (Actor, "qwen", {**GRPO, "actor.entropy_coef": 0.01, "train.max_tokens_per_gpu": 12, "ds.zero_stage": 2}),
        (Actor, "gemma2", {"actor.gradient_checkpointing_enable": True, "ds.enable_sleep": True}),
        (Actor, "moe", {"actor.aux_loss_coef": 0.1, "actor.gradient_checkpointing_enable": True}),
        (Actor, "llama", {"actor.optim": "muon", "actor.muon.lr": 1e-3, "train.enable_ema": True}),
        (Actor, "llama", LORA),
        (Actor, "moe", LORA),
        (Critic, "llama", {}),
    ],
)
def test_two_ranks_give_the_same_update(two_ranks, model_of, role, kind, options, sharded):
    assert_same_as_one_rank(two_ranks, role, model_of(kind), options, sharded)


@pytest.mark.parametrize("kind", ["gpt2", "bloom", "gpt_oss"])
def test_a_rank_without_a_sample_takes_part(two_ranks, model_of, kind):
    assert_same_as_one_rank(two_ranks, Actor, model_of(kind), {}, experiences=make_experiences()[:1])


def test_ranks_with_unequal_numbers_of_micro_batches_do_not_deadlock(two_ranks, model_of):
    trajectories = [tiny.trajectory([1, first], [5] * 6) for first in (6, 7, 8)] + [tiny.trajectory([1], [9])]
    options = {"train.max_tokens_per_gpu": 8, "rollout.max_tokens_per_gpu": 8}
    assert_same_as_one_rank(two_ranks, Actor, model_of("gpt2"), options, experiences=make_experiences(trajectories))
    config = make_config(model_of("gpt2"), options)
    first, second = two_ranks(score_shares, config, [trajectories[:3], trajectories[3:]])
    assert_close(first + second, Reference(config, CPU).forward(trajectories))


def count_gloo_threads():
    groups = dist.group.WORLD, *init_device_mesh("cpu", (2, 2)).get_all_groups()
    return [group._get_backend(CPU.torch).options._threads for group in groups]


def test_every_group_of_cpu_ranks_has_one_gloo_thread(four_ranks):
    """Two would corrupt the heap, but too rarely for a test to wait for it."""
    assert four_ranks(count_gloo_threads) == [[1, 1, 1]] * 4


def score_shares(config, shares):
    return Reference(config, CPU).forward(shares[dist.get_rank()])


def test_samples_without_a_gradient_are_skipped_in_step(two_ranks, model_of):
    experiences = make_experiences()
    experiences[1:] = map(without_advantage, experiences[1:])
    assert_same_as_one_rank(two_ranks, Actor, model_of("llama"), {"actor.entropy_coef": 0.0}, experiences=experiences)


@pytest.mark.parametrize(
    "options", [{}, LORA, {"actor.optim": "muon", "actor.muon.lr": 1e-3}], ids=["full", "lora", "muon"]
)
def test_tensor_parallelism_combines_with_fsdp(four_ranks, model_of, options):
    assert_same_as_one_rank(four_ranks, Actor, model_of("qwen"), options, SPLIT)


@pytest.mark.parametrize("options", [{}, {**LORA, **SPLIT}], ids=["full", "lora"])
def test_bfloat16_computes_on_sharded_float32_weights(two_ranks, model_of, options):
    config, half = make_config(model_of("qwen"), options), Device(CPU.torch, torch.bfloat16)
    report = two_ranks(train_and_report, Actor, config, make_experiences(), half)[-1]
    assert_close(report["gradients"], train_and_report(Actor, config, make_experiences())["gradients"], atol=0.03)
    assert {weight.dtype for weight in report["weights"].values()} == {torch.float32}


@pytest.mark.parametrize("sharded", [{}, SPLIT], ids=["fsdp", "tensor"])
@pytest.mark.parametrize("encoder", [False, True])
def test_frozen_roles_give_the_same_scores(two_ranks, model_of, tmp_path, sharded, encoder):
    path = save_encoder(tmp_path, labels=["quality"]) if encoder else save_value_model(tmp_path)[0]
    config = make_config(
        model_of("llama"), {"reward.model_name_or_path": path, "ref.offload": True, "reward.offload": True}
    )
    assert_close(two_ranks(score_frozen, config.updated(sharded))[-1], score_frozen(config), atol=5e-5)


def measure_holdings(config):
    model = load_policy(ModelFiles.read(config, "actor"), config, Ranks(CPU, config), torch.float32)
    loaded = [not next(block.parameters()).is_meta for _, block in named_blocks(model)]
    actor = Actor(config, CPU, 1)
    actor.forward(make_trajectories())
    block = actor.network.model.model.layers[0]
    return (
        loaded,
        local(block.mlp.up_proj.weight).shape,
        local(block.input_layernorm.weight).shape,
        actor.shared_model(),
    )


@pytest.mark.parametrize(("sharded", "norm"), [({}, 32), (SPLIT, 64)], ids=["fsdp", "tensor"])
def test_each_rank_loads_and_holds_only_its_share(two_ranks, model_of, sharded, norm):
    assert two_ranks(measure_holdings, make_config(model_of("llama"), sharded)) == [
        ([True, False], (48, 64), (norm,), None),
        ([False, True], (48, 64), (norm,), None),
    ]


def train_and_save(config, folder):
    actor, saver = Actor(config, CPU, 2), tensors.Saver()
    train_step(actor, make_experiences())
    saver.start(actor.state_dict(), folder / "state")
    saver.wait()
    train_step(actor, make_experiences())
    actor.export(folder / "model")
    return trained_weights(actor)


def resume_and_train(config, folder):
    actor = Actor(config, CPU, 2)
    tensors.load(state := actor.state_dict(), folder / "state")
    actor.load_state_dict(state)
    train_step(actor, make_experiences())
    actor.export(folder / "resumed")
    return trained_weights(actor)


@pytest.mark.parametrize("options", [{"train.enable_ema": True, "train.ema_beta": 0.5}, LORA], ids=["ema", "lora"])
def test_a_checkpoint_resumes_on_any_number_of_ranks(four_ranks, two_ranks, model_of, tmp_path, options):
    config = make_config(model_of("qwen"), {"actor.adam.lr": 1e-3, **options})
    expected = four_ranks(train_and_save, config.updated(SPLIT), tmp_path)[0]
    assert_close(four_ranks(resume_and_train, config.updated(SPLIT), tmp_path)[0], expected, 0, 0)
    assert_close(two_ranks(resume_and_train, config, tmp_path)[0], expected)
    assert_close(resume_and_train(config, tmp_path), expected)
    assert_close(plain_model(tmp_path / "model").state_dict(), plain_model(tmp_path / "resumed").state_dict())
