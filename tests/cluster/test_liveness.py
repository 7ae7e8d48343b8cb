"""Frozen workers, busy ones, and values that must not pass through the object store."""

import asyncio
import contextlib
import subprocess
import sys

import psutil
import pytest

from async_rlhf import Cluster
from async_rlhf.cluster import liveness, ray_process
from async_rlhf.cluster.calls import Call
from async_rlhf.cluster.cluster import Reservations
from async_rlhf.cluster.device_group import Member
from async_rlhf.cluster.remote_value import RemoteValue, fetch
from async_rlhf.cluster.workers import WorkerGroup
from async_rlhf.errors import WorkerLostError
from async_rlhf.placement.groups import GroupLayout
from async_rlhf.placement.layout import Layout
from async_rlhf.tasks import cancel
from testkit.runs import eventually, is_alive


@contextlib.asynccontextmanager
async def probe(address, timeout):
    layout = Layout((GroupLayout("one", ("actor",), (1,), True),), False, "transformers", 1)
    async with Cluster(address) as cluster, Reservations(cluster).reserve(layout, 60) as devices:
        group = WorkerGroup(devices["one"].placement, [[0]], threads=1, timeout=3600, liveness_timeout=timeout)
        try:
            await group.start("tests.probe:Probe")
            yield group, devices["one"].group
        finally:
            await group.close()


async def ask(group, method, *args, **options):
    return (await group.call({0: Call(method, args)}, label=method, **options))[0].value


@pytest.mark.parametrize("method", ["pid", "start_child"])
async def test_a_frozen_worker_or_child_is_killed_and_the_next_turn_begins(method, ray_address):
    async with probe(ray_address, 0.5) as (group, devices):
        (frozen := psutil.Process(await ask(group, method))).suspend()
        with pytest.raises(WorkerLostError, match=r"--cluster\.liveness_timeout"):
            async with devices.lease(Member("frozen")) as lease:
                await ask(group, "act", "hang", cover=lease.cover)
        async with devices.lease(Member("another run's")):
            assert not is_alive(frozen)


async def test_a_worker_that_holds_the_gil_lives_even_if_it_is_on_another_machine(ray_address, monkeypatch):
    monkeypatch.setattr(liveness, "_activity", lambda process: (0.0, False))
    async with probe(ray_address, 1) as (group, _):
        await ask(group, "hold_gil", 3)
        assert not group.lost


async def test_a_process_that_waits_for_a_core_is_not_frozen_even_if_it_greets_nobody(monkeypatch):
    looks = []

    async def never(address):
        looks.append(address)
        return False

    monkeypatch.setattr(liveness, "_is_greeted", never)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as child:
        watching = asyncio.create_task(liveness.until_silent(None, psutil.Process(child.pid), 0.1))
        try:
            await eventually(lambda: len(looks) > 3 * liveness.LOOKS or watching.done())
            assert not watching.done()
            psutil.Process(child.pid).suspend()
            await watching
        finally:
            child.kill()
            await cancel([watching])


async def test_large_arguments_and_replies_do_not_pass_through_the_object_store(ray_address, monkeypatch):
    import ray

    def is_stored(ref):
        return bool(ray.experimental.get_local_object_locations([ref])[ref]["node_ids"])

    stored, gather = [], ray_process.gather

    async def noting(*refs):
        pieces = await gather(*refs)
        stored.extend(map(is_stored, refs))
        return pieces

    monkeypatch.setattr(ray_process, "gather", noting)
    assert is_stored(ray.put(b"x" * 200_000)), "the check can tell"
    async with probe(ray_address, 15) as (group, _):
        for size in (ray_process.PIECE_BYTES, ray_process.PIECE_BYTES * ray_process.PIECES_PER_CALL):
            text = ("0123456" * size)[:size]
            assert await ask(group, "act", text) == text
    assert len(stored) == 2 + ray_process.PIECES_PER_CALL + 1 and not any(stored)


async def test_what_the_driver_stores_is_fetched_beside_what_workers_keep(ray_address):
    import ray

    async with Cluster(ray_address) as cluster:
        stored = await Reservations(cluster).backend.store({0: "episode"})
        assert stored.ref is None
        assert fetch([stored, RemoteValue(ref=ray.put("kept")), stored]) == [{0: "episode"}, "kept", {0: "episode"}]
