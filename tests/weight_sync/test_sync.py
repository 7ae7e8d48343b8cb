"""The weight sync from the real actor to the transformers engine, by each transport, and when things go wrong."""

import asyncio
import multiprocessing
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, Glm4MoeConfig

from async_rlhf.errors import WorkerError
from async_rlhf.models.device import Device
from async_rlhf.models.roles.actor import Actor
from async_rlhf.weight_sync import wires
from async_rlhf.weight_sync.checksum import WeightChecksum, confirm
from async_rlhf.weight_sync.sender import WeightSender
from async_rlhf.weight_sync.update import WeightUpdate
from testkit import tiny
from tests.engines.rig import LORA, Rig, make_config


@pytest.fixture
async def start():
    rigs = []

    async def start(*args, **kwargs):
        rigs.append(await Rig.start(*args, **kwargs))
        return rigs[-1]

    yield start
    for rig in rigs:
        await rig.close()


@pytest.fixture(scope="module")
def several_buckets(tiny_model):
    return make_config(tiny_model("llama", intermediate_size=2048), **{"rollout.sync_bucket_mb": 1})


@pytest.mark.parametrize("transport", ["shared", "local", "broadcast"])
@pytest.mark.parametrize(
    ("kind", "options"), [("gpt2", {}), ("qwen", {}), ("moe", {}), ("qwen", LORA)], ids=["gpt2", "tied", "moe", "lora"]
)
async def test_after_a_large_update_the_engine_equals_the_actor(start, tiny_model, transport, kind, options):
    rig = await start(make_config(tiny_model(kind), **options), transport)
    await rig.gap()
    rig.update()
    if transport != "shared":
        assert await rig.gap() > 0.05
    await rig.engine.vacate()
    sent = await rig.sync()
    assert (sent == WeightChecksum(1)) == (transport == "shared")
    assert rig.engine.version == 1
    assert await rig.gap() < 1e-4


async def test_a_changed_buffer_arrives(start, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 32, "num_hidden_layers": 1}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 1, "first_k_dense_replace": 0}
    model = Glm4MoeConfig(
        vocab_size=64, num_attention_heads=2, num_key_value_heads=2, initializer_range=0.2, **sizes, **experts
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(model).save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    rig = await start(make_config(str(tmp_path)))
    rig.actor.shared_model().get_buffer("model.layers.0.mlp.gate.e_score_correction_bias")[0] = 9
    assert await rig.gap() > 0.01
    await rig.sync()
    assert await rig.gap() < 1e-4


async def test_two_engines_get_several_buckets(start, several_buckets):
    rig = await start(several_buckets, engines=2)
    rig.update()
    await rig.sync()
    assert await rig.gap() < 1e-4


async def test_one_bit_that_flips_on_the_way_is_found(start, tiny_model, monkeypatch):
    rig = await start(make_config(tiny_model()))
    send = wires.BroadcastWire.send

    def flipping(wire, bucket):
        if bucket:
            bucket.data[1000] ^= 1
        send(wire, bucket)

    monkeypatch.setattr(wires.BroadcastWire, "send", flipping)
    with pytest.raises(WorkerError, match="engine 0 loaded other values"):
        await rig.sync()


async def test_a_local_engine_that_refuses_the_weights_does_not_strand_the_sender(start, tiny_model, monkeypatch):
    rig = await start(make_config(tiny_model()), "local")
    rig.tamper(monkeypatch, lambda weights: ((name.upper(), tensor) for name, tensor in weights))
    sent, error = await rig.transfer()
    assert isinstance(sent, WeightChecksum)
    assert isinstance(error, WorkerError)
    monkeypatch.undo()
    await rig.sync()


async def abort_until_done(sender, function, *args):
    pending = asyncio.create_task(asyncio.to_thread(function, *args))
    assert not (await asyncio.wait([pending], timeout=0.05))[0]
    while not (await asyncio.wait([pending], timeout=0.05))[0]:
        sender.abort()
    return pending.result()


@pytest.mark.parametrize("transport", ["local", "broadcast"])
async def test_abort_ends_a_send_that_nobody_reads(start, tiny_model, transport):
    rig = await start(make_config(tiny_model()), transport)
    assert (await abort_until_done(rig.sender, rig.sender.send, WeightUpdate(1))).error
    if transport == "broadcast":
        assert rig.sender.send(WeightUpdate(1)).error
        await rig.connect()
    await rig.sync()


async def test_abort_ends_a_connect_on_both_sides(start, tiny_model):
    rig = await start(make_config(tiny_model()))
    link = rig.sender.listen("127.0.0.1", 2)
    joining = asyncio.create_task(rig.receivers[0].connect(link, 0))
    assert await abort_until_done(rig.sender, rig.sender.connect, link) == "an engine was lost"
    assert await joining == "an engine was lost"


DOOMED_ENGINE = """
import os, signal, sys, torch
from async_rlhf.weight_sync.channel import Channel
from async_rlhf.weight_sync.connection import LinkEnd
from async_rlhf.weight_sync.link import Link
connection = LinkEnd(Channel.join({link!r}), 2, torch.device("cpu"))
connection.open()
next(connection.read())
os.kill(os.getpid(), signal.SIGKILL)
"""


async def test_an_engine_killed_mid_transfer_costs_neither_the_actor_nor_the_other_engine(
    start, several_buckets, monkeypatch
):
    rig = await start(several_buckets)
    link = rig.sender.listen("127.0.0.1", 2)
    gathered = []
    rig.tamper(monkeypatch, lambda weights: (gathered.append(name) or (name, tensor) for name, tensor in weights))
    with subprocess.Popen([sys.executable, "-c", DOOMED_ENGINE.format(link=link)]) as doomed:
        joined = await asyncio.gather(asyncio.to_thread(rig.sender.connect, link), rig.receivers[0].connect(link, 0))
        assert joined == [None, None]
        rig.update()
        sent, received = await asyncio.wait_for(rig.transfer(), 30)  # nobody calls abort, and no deadline is near
    assert doomed.returncode == -signal.SIGKILL
    assert sent.error and received.error
    everything = sorted(gathered)
    await rig.connect()
    assert list((await rig.sync()).names) == everything
    assert await rig.gap() < 1e-4


def second_rank(config, store, orders):
    dist.init_process_group("gloo", init_method=store, rank=1, world_size=2)
    device = Device.detect(config, gpu=False)
    actor = Actor(config, device, None)
    sender = WeightSender(config, device, actor, "broadcast")
    assert sender.listen("127.0.0.1", 1) is None
    for method, *args in iter(orders.get, None):
        getattr(sender, method)(*args)


@pytest.mark.slow
async def test_a_sharded_actor_stays_in_step_through_a_failed_sync(start, several_buckets, tmp_path):
    whole = await start(several_buckets)
    expected = await whole.sync()
    spawn, store = multiprocessing.get_context("spawn"), f"file://{tmp_path}/store"
    orders = spawn.Queue()
    peer = spawn.Process(target=second_rank, args=(several_buckets, store, orders), daemon=True)
    peer.start()
    dist.init_process_group("gloo", init_method=store, rank=0, world_size=2)
    try:
        rig = await start(several_buckets)
        for order in [("send", WeightUpdate(1)), ("send", WeightUpdate(1)), None]:
            orders.put(order)
        rig.sender.abort()
        assert rig.sender.send(WeightUpdate(1)).error
        await rig.connect()
        confirm(expected, [await rig.sync()])
        peer.join(60)
        assert peer.exitcode == 0
    finally:
        peer.kill()
        dist.destroy_process_group()
