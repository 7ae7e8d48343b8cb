"""Ranks that fail, hang or are abandoned. A test that hung would meet the suite's timeout long before gloo's."""

import asyncio

import psutil
import pytest

from async_rlhf import Cluster, WorkerError
from async_rlhf.cluster import workers as workers_module
from async_rlhf.cluster.calls import Call
from async_rlhf.cluster.cluster import Reservations
from async_rlhf.cluster.device_group import Member
from async_rlhf.cluster.worker import CallResult, portable
from async_rlhf.cluster.workers import WorkerGroup
from async_rlhf.errors import WorkerLostError
from async_rlhf.placement.groups import GroupLayout
from async_rlhf.placement.layout import Layout
from testkit.runs import is_alive


@pytest.fixture
async def ranks(ray_address):
    layout = Layout((GroupLayout("pair", ("actor",), (2,), True),), False, "transformers", 1)
    async with Cluster(ray_address) as cluster, Reservations(cluster).reserve(layout, 60) as devices:
        group = WorkerGroup(devices["pair"].placement, [[0], [1]], threads=1, timeout=3600)
        await group.start("tests.probe:Probe")
        group.pids = [psutil.Process(reply.value) for reply in await group.call(group.each(Call("pid")), label="pid")]
        group.devices = devices["pair"].group
        yield group
        await group.close()


async def act(ranks, *what, **options):
    return await ranks.call({rank: Call("act", (each,)) for rank, each in enumerate(what)}, label="test.act", **options)


async def test_a_rank_that_raises_while_its_peer_is_in_a_collective(ranks, tmp_path):
    args = {rank: Call("reduce", (str(tmp_path / "store"), rank, rank == 1)) for rank in range(2)}
    with pytest.raises(WorkerError, match=r"on rank 1\. ValueError: before the collective") as caught:
        await ranks.call(args, label="actor.train")
    assert not isinstance(caught.value, WorkerLostError), "a restart would only meet the same exception"
    assert not any(map(is_alive, ranks.pids))


async def test_ranks_that_all_end_survive_an_error_and_a_death_takes_them_all(ranks):
    with pytest.raises(WorkerError, match="on purpose"):
        await act(ranks, "raise", "fine")
    assert [reply.value for reply in await act(ranks, "a", "b")] == ["a", "b"]
    with pytest.raises(WorkerLostError, match=r"rank 1\. Its process died"):
        await act(ranks, "hang", "die")
    assert not any(map(is_alive, ranks.pids))
    with pytest.raises(WorkerLostError, match="Its process died"):
        await act(ranks, "a", "b")


async def test_a_worker_that_does_not_answer_is_found_by_the_deadline(ranks):
    ranks._timeout = 0.5
    ranks.pids[0].suspend()
    with pytest.raises(WorkerLostError, match=r"--cluster\.call_timeout"):
        await act(ranks, "a", "b")
    assert not any(map(is_alive, ranks.pids))


async def test_a_cancelled_call_is_killed_after_its_grace_and_only_then_the_turn_ends(ranks, monkeypatch):
    monkeypatch.setattr(workers_module, "CANCEL_GRACE", 0.2)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.2), ranks.devices.lease(Member("a")) as lease:
            await act(ranks, "hang", "hang", cover=lease.cover)
    async with ranks.devices.lease(Member("b")):
        assert not any(map(is_alive, ranks.pids))


class LateProcess:
    """Its own placement. Answers a call so many turns of the loop after it was killed."""

    ray_lost = None

    def __init__(self, turns):
        self.turns = turns
        self.reply = asyncio.get_running_loop().create_future()

    async def spawn(self, devices, threads):
        return self

    def call(self, method, args, keep):
        return self.reply if method == "act" else asyncio.ensure_future(asyncio.sleep(0, CallResult(0, 0)))

    async def until_unresponsive(self, timeout):
        await asyncio.Event().wait()

    async def kill(self):
        def answer(turns):
            if turns:
                asyncio.get_running_loop().call_soon(answer, turns - 1)
            else:
                self.reply.set_result(CallResult(0, 0, "late"))

        answer(self.turns)


async def test_stopping_waits_for_a_call_whenever_it_ends():
    for turns in range(16):
        group = WorkerGroup(LateProcess(turns), [[0]], threads=1, timeout=3600)
        await group.start("nothing")
        calling = asyncio.create_task(act(group, "a"))
        await asyncio.sleep(0)
        await group.close()
        assert group._processes[0].reply.done()
        assert [reply.value for reply in await calling] == ["late"]


def test_an_out_of_memory_error_does_not_recommend_expandable_segments():
    said = (
        "CUDA out of memory. Tried to allocate 2.00 GiB. If reserved but unallocated memory is large try setting "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation."
    )
    assert str(portable(RuntimeError(said))) == "CUDA out of memory. Tried to allocate 2.00 GiB."
