"""With each pack's tokens split over ranks, every role gives one rank's scores and gradient."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from async_rlhf import Config
from async_rlhf.models.device import Device
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.critic import Critic
from async_rlhf.models.roles.trained_reward import TrainedRewardModel
from async_rlhf.placement.parallelism import Parallelism
from testkit import tiny
from testkit.training import train_step
from tests.models import matrix
from tests.models.parallel.support import LORA, assert_same_as_one_rank, score_frozen, train_and_report
from tests.models.support import (
    CPU,
    GRPO,
    assert_close,
    first_gradients,
    make_config,
    make_experiences,
    make_trajectories,
    save_encoder,
    save_value_model,
)

HALVES = {"ds.ring_attn_size": 2}
RECOMPUTING = {"actor.gradient_checkpointing_enable": True}


@pytest.mark.parametrize(
    ("ranks", "tensor", "asked", "grid"),
    [(8, 1, 4, (2, 4, 1)), (8, 2, 2, (2, 2, 2)), (8, 4, 4, (1, 2, 4)), (6, 1, 4, (3, 2, 1)), (1, 2, 2, (1, 1, 1))],
)
def test_a_role_takes_as_much_of_the_split_as_divides_its_ranks(ranks, tensor, asked, grid):
    config = make_config("model", {"ds.tensor_parallel_size": tensor, "ds.ring_attn_size": asked})
    assert Parallelism.of(config, ranks) == Parallelism(*grid)


@pytest.mark.parametrize(
    ("role", "kind", "options"),
    [
        (Actor, "qwen", {**GRPO, "actor.entropy_coef": 0.01, "train.max_tokens_per_gpu": 6, "ds.zero_stage": 2}),
        (Actor, "gpt2", {}),
        (Actor, "gemma2", RECOMPUTING),
        (Actor, "moe", {"actor.aux_loss_coef": 0.1, **RECOMPUTING}),
        (Actor, "llama", LORA | RECOMPUTING),
        (Actor, "gpt_oss", {}),
        (Actor, "lfm2", RECOMPUTING),
        (Actor, "bert", {}),  # its head is not sliced
        (Actor, "bloom", {}),  # it cannot be packed, so both ranks compute everything
        (Critic, "llama", {}),
    ],
)
def test_two_ranks_give_the_update_of_one(two_ranks, model_of, role, kind, options):
    assert_same_as_one_rank(two_ranks, role, model_of(kind), options, HALVES)


@pytest.mark.parametrize(
    ("options", "sharded"),
    [
        pytest.param(RECOMPUTING, HALVES, id="with data parallelism"),
        pytest.param({}, HALVES | {"ds.tensor_parallel_size": 2}, id="with tensor parallelism"),
        pytest.param(LORA | RECOMPUTING, HALVES | {"ds.tensor_parallel_size": 2}, id="with that and LoRA"),
        pytest.param({}, {"ds.ring_attn_size": 4}, id="alone"),
    ],
)
def test_four_ranks_give_the_update_of_one(four_ranks, model_of, options, sharded):
    assert_same_as_one_rank(four_ranks, Actor, model_of("qwen"), options, sharded)


@pytest.mark.parametrize(("heads", "key_heads"), [(4, 1), (1, 1), (6, 3), (3, 3), (9, 3)])
def test_heads_that_do_not_divide(two_ranks, tiny_model, heads, key_heads):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "hidden_size": 36}
    assert_same_as_one_rank(two_ranks, Actor, tiny_model("llama", initializer_range=0.1, **sizes), {}, HALVES)


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
@pytest.mark.parametrize(
    "sample",
    [
        pytest.param(([1, 5, 6], range(10, 21)), id="13 tokens"),
        pytest.param((range(10, 30), [7, 8]), id="the first rank has no action"),
        pytest.param(([1], [7]), id="the second has only padding"),
    ],
)
def test_parts_that_are_uneven(two_ranks, model_of, sample, kind):
    experiences = make_experiences([tiny.trajectory(*map(list, sample))])
    assert_same_as_one_rank(two_ranks, Actor, model_of(kind), {"actor.entropy_coef": 0.01}, HALVES, experiences)


def test_an_episode_that_spans_packs_under_a_loss_that_couples_it(two_ranks, model_of):
    sequences = [([1, first], [5, 6, 7, 8, 9]) for first in (10, 11, 12)]
    episode = tiny.episode(*sequences, temperatures=np.linspace(0.5, 1.5, 15))
    options = {"actor.policy_loss_type": "gspo", "train.max_tokens_per_gpu": 4}
    experiences = make_experiences([episode, *make_trajectories()[:2]])
    assert_same_as_one_rank(two_ranks, Actor, model_of("llama"), options, HALVES, experiences)


def gradients_of_pairs(role, config):
    samples = make_trajectories()[:6]
    if role is TrainedRewardModel:  # it has one output per sample
        lasts = [each.last for each in samples]
        samples = [tiny.trajectory(s.prompt_ids, s.response_ids, np.arange(len(s.response_ids)) == 0) for s in lasts]
    experiences = [replace(each, pair=n // 2, offset=n / 10) for n, each in enumerate(make_experiences(samples))]
    trained = role(config, CPU, 1)
    return train_step(trained, experiences), first_gradients(trained)


@pytest.mark.parametrize(("role", "name"), [(Actor, "sft"), (Actor, "dpo"), (TrainedRewardModel, "rm")])
def test_the_offline_algorithms(two_ranks, model_of, role, name):
    config = Config(algo={"name": name}, actor={"model_name_or_path": model_of("llama")})
    expected = gradients_of_pairs(role, config)
    assert any(gradient.any() for gradient in expected[1].values())
    assert_close(two_ranks(gradients_of_pairs, role, config.updated(HALVES))[0], expected, atol=5e-5)


@pytest.mark.parametrize("encoder", [False, True])
def test_frozen_roles_give_the_same_scores(two_ranks, model_of, tmp_path, encoder):
    path = save_encoder(tmp_path, labels=["quality"]) if encoder else save_value_model(tmp_path)[0]
    config = make_config(model_of("llama"), {"reward.model_name_or_path": path})
    assert_close(two_ranks(score_frozen, config.updated(HALVES)), [score_frozen(config)] * 2, atol=5e-5)


def tokens_of_an_update(config):
    actor, fed = Actor(config, CPU, 1), []
    actor.network.model.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: fed.append(args[0].shape[1]))
    train_step(actor, make_experiences([tiny.trajectory([1, 5, 6], list(range(10, 21)))]))
    return actor.network.computed, fed


def test_each_rank_computes_and_counts_only_its_own_tokens(two_ranks, model_of):
    assert two_ranks(tokens_of_an_update, make_config(model_of("llama"), HALVES)) == [(7, [7]), (6, [7])]


def test_in_bfloat16(two_ranks, model_of):
    config, half = make_config(model_of("qwen"), HALVES), Device(CPU.torch, torch.bfloat16)
    report = two_ranks(train_and_report, Actor, config, make_experiences(), half)[-1]
    assert_close(report["gradients"], train_and_report(Actor, config, make_experiences())["gradients"], atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama4", "qwen3_5", "qwen3_next", "deepseek_v3", "gpt_oss", "gemma4_text"])
def test_todays_architectures(two_ranks, kind, tmp_path):
    options = RECOMPUTING | {"actor.adam.lr": 1e-4}
    assert_same_as_one_rank(two_ranks, Actor, matrix.save(tmp_path, kind), options, HALVES)
