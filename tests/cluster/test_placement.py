"""Placement on two Ray nodes with four pretend GPUs each."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from async_rlhf import Cluster, Config, PlacementError
from async_rlhf.cluster.calls import Call
from async_rlhf.cluster.cluster import Reservations
from async_rlhf.placement.layout import plan_layout
from async_rlhf.roles.role import WorkerSettings
from async_rlhf.roles.role_set import RoleSet
from testkit.runs import eventually

PAIRS = {"colocate_actor_ref": True, "colocate_critic_reward": True}


def config_of(gpus=1, nodes=1, **sections):
    actor = {"model_name_or_path": "policy", "num_gpus_per_node": gpus, "num_nodes": nodes}
    return Config(actor=actor, reward={"model_name_or_path": "judge"}, **sections)


@pytest.fixture(scope="module")
def machine(ray_address):
    """The nodes' pretend GPUs can be placed on, though torch could not use them. `Probe` never tries."""

    async def survey():
        async with Cluster(ray_address) as cluster:
            return await Reservations(cluster).backend.machine(config_of())

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, survey()).result()


async def devices_of(config, address, machine):
    """For each role, the node and the visible GPUs of each of its processes."""
    async with Cluster(address) as cluster:
        reservations = Reservations(cluster)
        layout = plan_layout(config, machine)
        async with reservations.reserve(layout, 60) as devices:
            roles = RoleSet(WorkerSettings(config, layout, machine, devices))
            hosts = {role.name: [role.workers] for role in roles.models.values()}
            hosts["rollout"] = [engine.workers for engine in roles.pool.engines]
            groups = {group for each in hosts.values() for group in each}
            try:
                await asyncio.gather(*(group.start("tests.probe:Probe") for group in groups))
                found = {group: await group.call(group.each(Call("where")), label="where") for group in groups}
            finally:
                await roles.stop()
    return {role: [reply.value for group in each for reply in found[group]] for role, each in hosts.items()}


@pytest.mark.parametrize(
    ("flags", "sharing"),
    [
        ({}, ["actor", "ref", "critic", "reward", "rollout"]),
        ({"colocate_actor_ref": True}, ["actor ref", "critic", "reward", "rollout"]),
        ({"colocate_critic_reward": True}, ["actor", "ref", "critic reward", "rollout"]),
        (PAIRS, ["actor ref", "critic reward", "rollout"]),
        ({"colocate_all": True}, ["actor ref critic reward rollout"]),
    ],
)
async def test_every_worker_gets_its_own_groups_gpu(ray_address, machine, flags, sharing):
    by_device = {}
    for role, [(node, gpu)] in (await devices_of(config_of(train=flags), ray_address, machine)).items():
        assert gpu in "0123" and gpu
        by_device.setdefault((node, gpu), []).append(role)
    assert sorted(map(" ".join, by_device.values())) == sorted(sharing)


async def test_a_tensor_parallel_engine_sees_the_gpus_of_consecutive_actor_ranks(ray_address, machine):
    config = config_of(gpus=2, nodes=2, train={"colocate_all": True}, vllm={"tensor_parallel_size": 2})
    found = await devices_of(config, ray_address, machine)
    ranks = found["actor"]
    assert len(set(ranks)) == 4
    assert ranks[0][0] == ranks[1][0] != ranks[2][0] == ranks[3][0]
    assert found["rollout"] == [(ranks[i][0], f"{ranks[i][1]},{ranks[i + 1][1]}") for i in (0, 2)]


@pytest.mark.parametrize(
    ("gpus", "nodes", "asked"),
    [(5, 1, r"5 GPU\(s\) on one node"), (3, 3, r"3 GPU\(s\) on each of 3 nodes"), (3, 1, "asks for 9 devices")],
)
async def test_what_cannot_fit_shows_what_was_asked_and_what_exists(ray_address, machine, gpus, nodes, asked):
    import ray

    config = config_of(gpus, nodes, train=PAIRS)
    async with Cluster(ray_address) as cluster:
        reservations = Reservations(cluster)
        with pytest.raises(PlacementError, match=asked) as caught:
            async with reservations.reserve(plan_layout(config, machine), timeout=1):
                pass
    assert "2 node(s), with 4 GPU(s) and 2 core(s); 4 GPU(s)" in str(caught.value)
    assert "--cluster.placement_timeout (now 1 s)" in str(caught.value)
    await eventually(lambda: all(g["state"] == "REMOVED" for g in ray.util.placement_group_table().values()))


async def test_a_second_address_is_not_ignored(ray_address):
    with pytest.raises(PlacementError, match="already uses"):
        async with Cluster("127.0.0.1:9"):
            pass


def test_a_wrong_address_is_refused_at_once():
    from async_rlhf.cluster.connection import _check_reachable

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(PlacementError, match="Nothing answers"):
            _check_reachable(f"127.0.0.1:{unused.getsockname()[1]}")
    for address in ("ray://127.0.0.1:10001", "127.0.0.1", "127.0.0.1:port"):
        with pytest.raises(PlacementError, match="HOST:PORT"):
            _check_reachable(address)


async def test_the_address_may_name_a_variable(ray_address, monkeypatch):
    monkeypatch.setenv("HEAD", ray_address)
    async with Cluster("${HEAD}"):
        pass
    monkeypatch.setenv("HEAD", "ray://127.0.0.1:9/s3cret")
    with pytest.raises(PlacementError, match=r"cannot also join \$\{HEAD\}\."):
        async with Cluster("${HEAD}"):
            pass
