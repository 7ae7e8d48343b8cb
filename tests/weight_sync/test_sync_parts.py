"""Checksums, buckets, checksums and the link, without a model."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from async_rlhf.errors import WorkerError, WorkerLostError
from async_rlhf.weight_sync import hasher, wires
from async_rlhf.weight_sync.buckets import pack, unpack
from async_rlhf.weight_sync.channel import Channel
from async_rlhf.weight_sync.checksum import WeightChecksum, confirm
from async_rlhf.weight_sync.connection import LinkEnd
from async_rlhf.weight_sync.hasher import WeightHasher
from async_rlhf.weight_sync.link import LinkError
from tests.weight_sync.digests import digest

CPU = torch.device("cpu")


def assortment():
    torch.manual_seed(0)
    return {
        "odd": torch.randn(3, 7).bfloat16(),
        "scalar": torch.tensor(5),
        "large": torch.randn(40, 50),
        "transposed": torch.randn(6, 9).T,
        "empty": torch.empty(0, 4),
        "mask": torch.rand(11) > 0.5,
        "offset": torch.randn(100)[1:],
    }


def checksum_of(weights):
    counted = WeightHasher()
    for name, tensor in weights:
        counted.add(name, tensor)
    return counted.checksum(1)


def test_every_single_bit_and_every_swap_changes_the_checksum():
    tensor = torch.arange(1, 24, dtype=torch.float32)  # a square of 3 by 3 words, and a rest
    variants = []
    for index in range(23 * 32):
        variants.append(tensor.clone())
        variants[-1].view(torch.uint8)[index // 8] ^= 1 << index % 8
    for first, second in torch.combinations(torch.arange(23)).tolist():
        swapped, negated = tensor.clone(), tensor.clone()
        swapped[[first, second]] = tensor[[second, first]]
        negated[[first, second]] *= -1  # these cancel in a plain sum of words
        variants += [swapped, negated]
    variants += [tensor.view(1, 23), tensor.view(torch.int32)]
    assert digest(tensor) not in map(digest, variants)


def test_a_checksum_follows_names_and_values_but_not_order_or_memory_layout():
    weights = assortment()
    expected = checksum_of(weights.items())
    assert checksum_of((name, tensor.contiguous().clone()) for name, tensor in reversed(weights.items())) == expected
    a, b = torch.ones(4), torch.zeros(4)
    assert checksum_of([("a", a), ("b", b)]).digest != checksum_of([("a", b), ("b", a)]).digest


def test_the_host_fetches_many_tensors_sums_at_once_and_they_are_those_of_the_moment(monkeypatch):
    weights = [(str(number), torch.full([100], number)) for number in range(100)]  # 160 bytes of sums each
    expected = checksum_of(weights)
    fetches, cpu = [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: fetches.append(len(tensor)) or cpu(tensor))
    monkeypatch.setattr(hasher, "PENDING_BYTES", 7900)
    counted = WeightHasher()
    for _, tensor in counted.passing(weights):
        tensor.zero_()  # as some of vLLM's loaders do
    assert (counted.checksum(1), fetches) == (expected, [8000, 8000])


EXPANDABLE = """
import torch
from unittest import mock
from async_rlhf.weight_sync.buckets import pack

settings, empty = torch._C._accelerator_getAllocatorSettings, torch.empty
with mock.patch("torch.empty", lambda *args, **kwargs: print(settings()) or empty(*args, **kwargs)):
    list(pack([("a", torch.ones(3))], 100, torch.device("cpu")))
print(settings())
"""


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch cannot tell its allocator's settings")
def test_a_bucket_is_no_expandable_segment_and_the_users_settings_stay():
    given = "max_split_size_mb:64,expandable_segments:True"
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": given, "PYTORCH_ALLOC_CONF": "max_split_size_mb:32"}
    printed = subprocess.check_output([sys.executable, "-c", EXPANDABLE], env=environment, text=True)
    assert printed.split() == ["max_split_size_mb:64,expandable_segments:False", given]


def test_buckets_are_bounded_and_lose_nothing():
    weights = assortment()
    buckets = list(pack(weights.items(), 512, CPU))
    names = [[entry.name for entry in bucket.entries] for bucket in buckets]
    assert names == [["odd", "scalar"], ["large"], ["transposed", "empty", "mask"], ["offset"]]
    assert [len(bucket.data) for bucket in buckets] == [64, 8000, 240, 400]
    torch.testing.assert_close(dict(item for bucket in buckets for item in unpack(bucket)), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("loaded", "error", "message"),
    [
        (WeightChecksum(2, ("a", "b"), "x"), WorkerError, "engine 1 holds version 2"),
        (WeightChecksum(3, ("a",), "x"), WorkerError, "engine 1 did not load b"),
        (WeightChecksum(3, ("a", "b", "c"), "x"), WorkerError, "engine 1 loaded c"),
        (WeightChecksum(3, ("a", "b"), "y"), WorkerError, "engine 1 loaded other values"),
        (WeightChecksum(3, error="a peer left"), WorkerLostError, "broke off: a peer left"),
    ],
)
def test_confirm_names_the_engine_and_the_difference(loaded, error, message):
    sent = WeightChecksum(3, ("a", "b"), "x")
    confirm(sent, [sent, sent])
    with pytest.raises(WorkerError, match=message) as caught:
        confirm(sent, [sent, loaded])
    assert caught.type is error


def test_the_drivers_side_needs_no_torch():
    code = "import sys, async_rlhf.weight_sync.link, async_rlhf.weight_sync.checksum; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def open_all(channel):
    members = [LinkEnd(channel, 0, CPU)]
    members += [LinkEnd(Channel.join(channel.link), number, CPU) for number in range(1, channel.link.size)]
    with ThreadPoolExecutor(len(members)) as pool:
        list(pool.map(LinkEnd.open, members))
    return members


def test_a_link_listens_on_its_host_alone_and_leaves_torchs_own_group_alone():
    def listening():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}

    before = listening()
    members = open_all(Channel.listen("127.0.0.1", "broadcast", 1, 1, 30))
    opened = listening() - before
    assert members[0].channel.link.port in {address.port for address in opened}
    assert {address.ip for address in opened} == {"127.0.0.1"}
    assert not torch.distributed.is_initialized()


def test_a_silent_peer_ends_the_wait_at_the_deadline():
    with pytest.raises(LinkError, match=r"waited 0 s for all engines to connect.*--cluster.call_timeout"):
        LinkEnd(Channel.listen("127.0.0.1", "broadcast", 1, 1, 0.1), 0, CPU).open()


def test_a_reader_notices_when_the_actor_is_gone():
    sender, reader = open_all(Channel.listen("127.0.0.1", "broadcast", 1, 1, 30))
    del sender
    with pytest.raises(LinkError, match="the actor cannot be reached"):
        next(reader.read())


def test_ipc_pairs_each_reader_with_the_rank_on_its_gpu(monkeypatch):
    """Only the three CUDA calls are replaced. The engine lists its GPUs backwards, and one rank has no engine."""
    gpu, memory = threading.local(), {}
    monkeypatch.setattr(wires, "_gpu_id", lambda device: gpu.id)
    monkeypatch.setattr(wires, "_export", lambda data: memory.update({gpu.id: data}) or gpu.id)
    monkeypatch.setattr(wires, "_copy_from", lambda handle, device: memory.pop(handle).clone())
    channel = Channel.listen("127.0.0.1", "ipc", 3, 2, 30)

    def member(number):
        gpu.id = "abcba"[number]
        connection = LinkEnd(Channel.join(channel.link), number, CPU)
        connection.open()
        if number < 3:
            return connection.write(((name, torch.full([100], number)) for name in "xyz"), 1000)
        return [(name, tensor[0].item()) for name, tensor in connection.read()]

    with ThreadPoolExecutor(5) as pool:
        *_, on_b, on_a = pool.map(member, range(5))
    assert (on_a, on_b) == ([(name, 0) for name in "xyz"], [(name, 1) for name in "xyz"])
