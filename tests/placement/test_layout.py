import os

import pytest

from async_rlhf.errors import OptionsError, PlacementError
from async_rlhf.placement import machine
from async_rlhf.placement.layout import plan_layout
from async_rlhf.placement.machine import Machine, local_machine
from tests.config.helpers import parse

PAIRS = "--train.colocate_actor_ref --train.colocate_critic_reward"


def layout_of(flags, gpus=(), inline=False):
    return plan_layout(parse(f"--reward.model_name_or_path judge {flags}"), Machine(gpus, cores=4, inline=inline))


def bundles(flags, gpus=(), inline=False):
    return {group.name: group.bundles for group in layout_of(flags, gpus, inline).groups}


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--actor.num_gpus_per_node 1", "actor ref critic reward rollout"),
        ("--train.colocate_actor_ref", "actor+ref critic reward rollout"),
        ("--train.colocate_critic_reward", "actor ref critic+reward rollout"),
        (PAIRS, "actor+ref critic+reward rollout"),
        ("--train.colocate_all", "all"),
        ("--train.colocate_all --train.async_enable", "actor+ref+critic+reward rollout"),
        ("", "all"),
        ("--train.async_enable", "actor+ref+critic+reward rollout"),
        ("--vllm.num_engines 1 --ds.lora.rank 4 --ref.num_gpus_per_node 3", "actor+ref critic reward rollout"),
        (f"{PAIRS} --algo.advantage.estimator reinforce --algo.kl.init_coef 0", "actor reward rollout"),
        ("--reward.checker math --reward.num_gpus_per_node 8", "all"),
    ],
)
def test_groups_on_cpu(flags, names):
    assert bundles(flags) == dict.fromkeys(names.split(), (1,))


def test_a_size_that_is_left_out_is_the_group_mates_or_the_actors():
    flags = "--actor.num_nodes 2 --actor.num_gpus_per_node 4 --reward.num_gpus_per_node 1 --vllm.tensor_parallel_size 4"
    layout = layout_of(f"{flags} --train.colocate_critic_reward", (1,))
    assert [(group.name, group.bundles, group.spread) for group in layout.groups] == [
        ("actor", (4, 4), True),
        ("ref", (4, 4), True),
        ("critic+reward", (1, 1), True),
        ("rollout", (4, 4), False),
    ]
    assert (layout.gpu, layout.engine, layout.engines, layout.group_of("reward").size) == (True, "vllm", 2, 2)


@pytest.mark.parametrize(
    ("flags", "gpus", "expected"),
    [
        ("", (8,), [(8,)]),
        ("", (0, 4, 8), [(8, 4)]),
        ("--ds.tensor_parallel_size 2", (7,), [(6,)]),
        ("--train.colocate_all --actor.num_nodes 1", (4, 8), [(8,)]),
        ("--train.colocate_all --vllm.num_engines 2 --vllm.tensor_parallel_size 2", (8,), [(4,)]),
        ("--train.colocate_all --vllm.num_engines 16", (8, 8, 8), [(8, 8)]),
        (PAIRS, (8,), [(2,), (2,), (1, 1)]),
        (f"{PAIRS} --vllm.tensor_parallel_size 8", (8, 8, 8), [(8,), (8,), (8,)]),
        (f"{PAIRS} --critic.num_gpus_per_node 1 --vllm.num_engines 2", (8,), [(5,), (1,), (1, 1)]),
        ("--train.async_enable --vllm.tensor_parallel_size 8", (8, 8, 8, 8), [(8, 8), (8, 8)]),
        ("--ds.expert_parallel_size 4", (7,), [(4,)]),
        ("--ds.expert_parallel_size 16", (8, 8, 8), [(8, 8)]),
        ("--train.colocate_all --ds.expert_parallel_size 16 --actor.num_nodes 2", (), [(8, 8)]),
        ("--train.colocate_all --ds.expert_parallel_size 2 --vllm.num_engines 3", (8,), [(3,)]),
        ("--cluster.device cpu", (8,), [(1,)]),
        ("--ds.tensor_parallel_size 2", (), [(2,)]),
    ],
)
def test_fitting_to_the_machine(flags, gpus, expected):
    assert list(bundles(flags, gpus).values()) == expected


def test_too_few_gpus():
    with pytest.raises(PlacementError, match=r"at least 3 GPUs \(1 for actor\+ref, .* are 2\..*--train.colocate_all"):
        layout_of(PAIRS, (2,))
    with pytest.raises(PlacementError, match=r"leave out --train\.async_enable"):
        layout_of("--train.async_enable", (1,))
    with pytest.raises(PlacementError, match="no GPU is visible"):
        layout_of("--cluster.device cuda")


def test_a_script_for_vllm_gets_a_transformers_engine_on_each_cpu_worker():
    flags = "--actor.num_gpus_per_node 1 --vllm.num_engines 2 --vllm.tensor_parallel_size 2"
    layout = layout_of(flags)
    assert (layout.engine, layout.engines, layout.group_of("rollout").bundles) == ("transformers", 4, (1, 1, 1, 1))
    layout = layout_of(f"{flags} --rollout.engine vllm")
    assert (layout.engine, layout.engines, layout.group_of("rollout").bundles) == ("vllm", 2, (2, 2))


def test_inline_is_one_device():
    assert bundles(PAIRS, (8,), inline=True) == {"all": (1,)}
    assert bundles("--train.async_enable", inline=True) == {"actor+ref+critic+reward": (1,), "rollout": (1,)}
    with pytest.raises(OptionsError, match=r"--vllm\.num_engines 2"):
        layout_of("--vllm.num_engines 2", inline=True)


@pytest.mark.parametrize(
    ("visible", "gpus", "mib"),
    [(None, (3,), 100), ("2,1", (2,), 200), ("GPU-c", (1,), 300), ("1,-1,2", (1,), 200), ("", (), None)],
)
def test_local_gpus(tmp_path, monkeypatch, visible, gpus, mib):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho '0, GPU-aa, 100\n1, GPU-bb, 200\n2, GPU-cc, 300'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = local_machine(parse())
    assert (found.gpus_per_node, found.gpu_memory) == (gpus, mib and mib << 20)


def test_a_container_limits_cores_and_memory(tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    (tmp_path / "memory.max").write_text("1048576\n")
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    found = local_machine(parse("--cluster.address inline --cluster.device cpu"))
    assert found == Machine((), cores=1, inline=True, memory=1 << 20)
