"""Ranks that split a mixture's experts give one rank's results. The groups of processes serve every case."""

import functools
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from async_rlhf.checkpoints import tensors
from async_rlhf.errors import OptionsError
from async_rlhf.models.device import Device
from async_rlhf.models.parallel.ranks import local
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.critic import Critic
from async_rlhf.models.roles.pooled import AdapterActor, FrozenActor
from testkit import architectures
from testkit.training import train_step
from tests.models import matrix
from tests.models.parallel.support import LORA, SPLIT, assert_same_as_one_rank, score_frozen, train_and_report
from tests.models.support import (
    CPU,
    assert_close,
    first_gradients,
    make_config,
    make_experiences,
    save_value_model,
    trained_weights,
)

pytestmark = pytest.mark.slow

HALVES = {"ds.expert_parallel_size": 2}
SEQUENCES = {"ds.ring_attn_size": 2}
RECOMPUTING = {"actor.gradient_checkpointing_enable": True}
MUON = {"actor.optim": "muon", "actor.muon.lr": 1e-3}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    @functools.cache
    def build(kind, **changes):
        architectures.save(folder := tmp_path_factory.mktemp(kind), kind, **changes)
        return matrix.disturb(folder)

    return build


def update(actor):
    """AdamW's first moments add up the clipped gradients, so they show each update's."""
    metrics = train_step(actor, make_experiences(), 0.1)
    del metrics["actor_update_size"]  # an estimate, from a sample of each shard
    return {"metrics": metrics, "moments": first_gradients(actor), "weights": trained_weights(actor)}


def resume_and_update(config, folder, step):
    actor = Actor(config, CPU, 5)
    if step:
        tensors.load(state := actor.state_dict(), folder / str(step))
        actor.load_state_dict(state)
    report, saver = update(actor), tensors.Saver()
    saver.start(actor.state_dict(), folder / str(step + 1))
    saver.wait()
    saver.close()
    return report


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3_moe", {"num_experts": 2, "num_experts_per_tok": 1}),  # which leaves some of FSDP's shards empty
        ("deepseek_v3", {}),
        ("gpt_oss", {"num_local_experts": 6}),  # FSDP cannot halve a rank's three
    ],
)
def test_every_layout_has_one_ranks_gradient_and_resumes_from_another(
    two_ranks, four_ranks, mixture, tmp_path, kind, changes
):
    config = make_config(mixture(kind, **changes), {"actor.adam.lr": 1e-3, "actor.max_norm": 0.05})
    one_rank, unbroken = lambda function, *arguments: [function(*arguments)], Actor(config, CPU, 5)
    layouts = [
        (one_rank, {}),
        (four_ranks, HALVES | RECOMPUTING),
        (two_ranks, HALVES),
        (four_ranks, HALVES | SEQUENCES),
        (one_rank, {}),
    ]
    for step, (run, layout) in enumerate(layouts):
        expected = update(unbroken)
        assert expected["metrics"]["actor_grad_norm"] > config.actor.max_norm
        assert all(moment.any() for name, moment in expected["moments"].items() if "experts" in name)
        assert_close(run(resume_and_update, config.updated(layout), tmp_path, step)[-1], expected, atol=2e-6)


@pytest.mark.parametrize(
    ("role", "kind", "options"),
    [
        (Actor, "qwen3_moe", LORA | RECOMPUTING),
        (Actor, "gpt_oss", LORA),
        (Actor, "qwen3_moe", {"actor.aux_loss_coef": 0.1, "ds.zero_stage": 2, "train.max_tokens_per_gpu": 12}),
        (Critic, "deepseek_v3", {"ds.enable_sleep": True, "ds.adam_offload": True}),
    ],
)
def test_two_ranks_give_the_same_updates_scores_and_sync(two_ranks, mixture, role, kind, options):
    assert_same_as_one_rank(two_ranks, role, mixture(kind), options, HALVES)


@pytest.mark.parametrize(
    ("experts", "options", "layout"),
    [(2, MUON | {"train.enable_ema": True}, HALVES), (4, {}, HALVES | SPLIT), (4, LORA, HALVES | SEQUENCES)],
    ids=["muon", "tensor", "lora"],
)
def test_four_ranks_give_the_same_updates_scores_and_sync(four_ranks, mixture, experts, options, layout):
    assert_same_as_one_rank(four_ranks, Actor, mixture("qwen3_moe", num_experts=experts), options, layout)


@pytest.mark.parametrize(("kernel", "size"), [("eager", 2), ("grouped_mm", 4)])
def test_ranks_without_samples_and_experts_without_tokens_take_part(four_ranks, tmp_path, kernel, size):
    architectures.save(tmp_path, "gpt_oss")
    weights = matrix.weights_of(matrix.disturb(tmp_path))
    for name, bias in weights.items():
        if name.endswith("router.bias"):
            bias[2:] -= 100  # so half of the ranks get no token
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    options = RECOMPUTING | {"ds.experts_implementation": kernel}
    layout = {"ds.expert_parallel_size": size}
    assert_same_as_one_rank(four_ranks, Actor, str(tmp_path), options, layout, make_experiences()[:1])


def score_in_parts(config):
    with mock.patch("async_rlhf.models.parallel.experts.SCORED_ROWS", 25):
        return score_frozen(config)


def test_frozen_mixtures_and_a_dense_model_beside_them(two_ranks, model_of, tmp_path):
    for kind in ("moe", "llama"):
        (folder := tmp_path / kind).mkdir()
        config = make_config(model_of("moe"), {"reward.model_name_or_path": save_value_model(folder, kind)[0]})
        assert_close(two_ranks(score_in_parts, config.updated(HALVES))[-1], score_frozen(config), atol=5e-5)


def train_on_pool(config):
    actor = AdapterActor(FrozenActor(config, CPU), config.updated(LORA), 2)
    with actor.attached():
        return [train_step(actor, make_experiences()) for _ in range(2)], trained_weights(actor)


def test_a_pools_base(two_ranks, mixture):
    config = make_config(mixture("qwen3_moe"))
    assert_close(two_ranks(train_on_pool, config.updated(HALVES))[-1], train_on_pool(config), atol=5e-5)


def hold_and_export(config, folder):
    """Also gives how many experts the rank computes with, and how many it keeps."""
    actor, gathered = Actor(config, CPU, 1), set()
    experts = actor.network.model.model.layers[0].mlp.experts
    experts.register_forward_pre_hook(lambda module, _: gathered.add(len(local(module.down_proj))))
    train_step(actor, make_experiences())
    actor.export(folder)
    return gathered, len(local(experts.down_proj))


def test_a_rank_gathers_only_its_experts_and_the_export_has_all(four_ranks, mixture, tmp_path):
    config = make_config(mixture("qwen3_moe"), {"train.enable_ema": True, "train.ema_beta": 0.5})
    assert four_ranks(hold_and_export, config.updated(HALVES), tmp_path / "split") == [({2}, 1)] * 4
    assert hold_and_export(config, tmp_path / "one") == ({4}, 4)
    assert_close(matrix.weights_of(tmp_path / "split"), matrix.weights_of(tmp_path / "one"), atol=5e-5)


def test_bfloat16_is_as_with_fsdp_alone(two_ranks, mixture):
    config, half = make_config(mixture("deepseek_v3")), Device(CPU.torch, torch.bfloat16)
    split, whole = (
        two_ranks(train_and_report, Actor, each, make_experiences(), half)[-1]["gradients"]
        for each in (config.updated(HALVES), config)
    )
    for name, gradient in whole.items():
        assert (split[name] - gradient).norm() <= 0.02 * gradient.norm(), name


def test_a_mixture_on_ranks_that_the_size_does_not_divide_is_refused(two_ranks, mixture):
    with pytest.raises(OptionsError, match=r"--ds.expert_parallel_size 4 must divide the model's size of 2"):
        two_ranks(Actor, make_config(mixture("qwen3_moe"), {"ds.expert_parallel_size": 4}), CPU, 1)
