"""Two ranks with CUDA's kernels. They share one GPU, which NCCL forbids, so gloo carries their collectives."""

from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from async_rlhf.models.device import Device
from async_rlhf.models.parallel.ranks import local, spread_like
from async_rlhf.models.roles.actor import Actor
from testkit import architectures
from testkit.training import train_step
from tests.models.parallel.rank_group import RankGroup
from tests.models.support import make_config, make_experiences

pytestmark = pytest.mark.gpu

EXPERTS = {"ds.expert_parallel_size": 2}


def join_on_one_gpu(store, rank, size):
    torch.cuda.set_device(0)
    dist.init_process_group(
        "cpu:gloo,cuda:gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=60)
    )


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    group = RankGroup(2, tmp_path_factory, join_on_one_gpu, "spawn")  # CUDA cannot start after a fork
    yield group
    group.close()


def moments(config):
    """AdamW's first moments after one update, which are a multiple of the gradient."""
    actor = Actor(config, Device.detect(config, gpu=True), 1)
    train_step(actor, [replace(experience, old_log_probs=None) for experience in make_experiences()])
    return {name: state["exp_avg"] for name, state in actor.state_dict()["optimizer"]["state"].items()}


def own_error(config, file):
    """The relative error of this rank's shards. gloo cannot gather a DTensor on a GPU."""
    found, expected = moments(config), torch.load(file)
    assert found.keys() == expected.keys()
    shards = torch.cat([local(spread_like(expected[name], moment)).flatten() for name, moment in found.items()])
    return float((torch.cat([local(moment).flatten() for moment in found.values()]) - shards).norm() / shards.norm())


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("llama", {}),
        ("llama", {"ds.ring_attn_size": 2}),
        ("llama", {"ds.tensor_parallel_size": 2, "actor.num_gpus_per_node": 2}),
        ("qwen3_moe", EXPERTS),
        ("deepseek_v3", EXPERTS | {"actor.gradient_checkpointing_enable": True}),
        ("gpt_oss", EXPERTS),
    ],
    ids=str,
)
def test_two_ranks_have_one_ranks_gradient(ranks, tmp_path, kind, layout):
    config = make_config(architectures.save(tmp_path, kind), {"actor.max_norm": 0})
    torch.save(moments(config), tmp_path / "expected")
    assert max(ranks(own_error, config.updated(layout), tmp_path / "expected")) < 0.03
