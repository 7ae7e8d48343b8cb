"""Sharded over two ranks, the supported architectures give one rank's results."""

import pytest
import torch

from async_rlhf.models.device import Device
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.critic import Critic
from async_rlhf.models.roles.reference import Reference
from testkit.training import train_step
from tests import quantized
from tests.models import matrix
from tests.models.adapters.support import save_adapter
from tests.models.parallel.support import SPLIT, assert_same_as_one_rank
from tests.models.support import CPU, make_config, make_experiences, make_trajectories, plain_model

pytestmark = pytest.mark.slow

HALF = Device(CPU.torch, torch.bfloat16)


def train_and_export(config, folder, device):
    actor = Actor(config, device, 1)
    before = actor.forward(make_trajectories()), Reference(config, device).forward(make_trajectories())
    train_step(actor, make_experiences())
    actor.export(folder)
    return before, actor.forward(make_trajectories())


@pytest.mark.parametrize(
    ("role", "kind", "options", "sharded"),
    [
        (Actor, "gemma4_text", {}, {}),
        (Actor, "gemma4_text", {}, SPLIT),
        (Actor, "gemma4", matrix.LORA, {}),
        (Actor, "mistral3", {}, SPLIT),
        (Critic, "llama4", {}, {}),
        (Critic, "qwen3_5", matrix.LORA, {}),
    ],
)
def test_two_ranks_give_the_same_update(two_ranks, role, kind, options, sharded, tmp_path):
    options = options | {"actor.gradient_checkpointing_enable": True, "actor.adam.lr": 1e-4, "critic.adam.lr": 1e-4}
    assert_same_as_one_rank(two_ranks, role, matrix.save(tmp_path, kind), options, sharded)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama4", {}), ("qwen3_5_moe", matrix.LORA), ("gemma4", {}), ("deepseek_v3", matrix.LORA), ("gpt_oss", {})],
)
def test_in_bf16_they_start_as_their_reference_and_export_a_stand_in(two_ranks, kind, options, tmp_path):
    path = matrix.save(tmp_path / "model", kind)
    config = make_config(path, matrix.TRAINING | options | {"cluster.cpu_dtype": "bf16"})
    (actor, reference), _ = two_ranks(train_and_export, config, tmp_path / "export", HALF)[0]
    torch.testing.assert_close(actor, reference, atol=0, rtol=0)
    exported, original = matrix.weights_of(tmp_path / "export"), matrix.weights_of(path)
    assert exported.keys() == original.keys()
    torch.testing.assert_close(exported, original, atol=0.02, rtol=0.01, check_dtype=False)


def test_each_rank_dequantises_and_merges_its_own_blocks(two_ranks, tmp_path):
    path, plain = quantized.save(matrix.save(tmp_path / "model", "qwen3_moe"), tmp_path, "fp8")
    model = plain_model(plain)
    model.name_or_path = path
    tuned = save_adapter(model, tmp_path / "adapter")
    config = make_config(str(tmp_path / "adapter"), matrix.TRAINING)
    (actor, _), after = two_ranks(train_and_export, config, tmp_path / "export", CPU)[0]
    matrix.same(actor, matrix.own_scores(tuned))
    matrix.check_stands_in(tmp_path / "export", plain)
    matrix.same(matrix.own_scores(matrix.own_model(tmp_path / "export")), after)
