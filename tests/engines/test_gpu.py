"""The GPU paths, without Ray. NCCL needs two GPUs and the rest one. Those with vLLM need `-m "gpu and vllm"`."""

import asyncio
import multiprocessing
import os

import pytest
import torch

from async_rlhf.models.device import Device
from async_rlhf.models.roles.actor import Actor
from async_rlhf.weight_sync.checksum import confirm
from async_rlhf.weight_sync.update import WeightUpdate
from tests.engines.rig import LONG_PROMPT, LORA, PROMPT, Rig, make_config, receiver_for, request, start_engine
from tests.weight_sync.digests import digest

pytestmark = pytest.mark.gpu

BF16_GAP = 0.1


def test_a_checksum_is_the_same_on_both_devices():
    tensor = torch.randn(1001, 333).bfloat16()
    assert digest(tensor.cuda()) == digest(tensor)


@pytest.mark.parametrize("transport", ["shared", "local"])
async def test_the_transformers_engine_beside_the_actor(tiny_model, transport):
    rig = await Rig.start(make_config(tiny_model("qwen")), transport, gpu=True)
    try:
        rig.update()
        await rig.engine.vacate()
        await rig.sync()
        assert await rig.gap() < BF16_GAP
    finally:
        await rig.close()


@pytest.mark.vllm
@pytest.mark.parametrize(("kind", "options"), [("qwen", {}), ("llama", LORA)], ids=["tied", "lora"])
async def test_ipc_across_sleep_and_wake(tiny_model, kind, options):
    rig = await Rig.start(make_config(tiny_model(kind), "vllm", **options), "ipc", colocated=True, gpu=True)
    try:
        for make_room in (rig.engine.vacate, rig.engine.discard):
            assert await rig.gap(LONG_PROMPT) < BF16_GAP
            awake, total = torch.cuda.mem_get_info()
            await make_room()
            rig.update()
            await rig.sync()
            assert torch.cuda.mem_get_info()[0] - awake > 0.3 * total  # the sync has not woken the cache
        await rig.engine.vacate()
        assert await rig.gap(LONG_PROMPT) < BF16_GAP
    finally:
        await rig.close()


def host_engine(config, pipe):
    async def serve():
        device = Device.detect(config, gpu=True)
        engine = await start_engine(config, device)
        receiver = receiver_for(engine, config, device)
        pipe.send(None)
        for method, *args in iter(pipe.recv, None):
            pipe.send(await getattr(engine if method == "generate" else receiver, method)(*args))

    asyncio.run(serve())


@pytest.mark.parametrize(
    ("transport", "engine"),
    [("ipc", "transformers"), ("broadcast", "transformers"), pytest.param("broadcast", "vllm", marks=pytest.mark.vllm)],
)
async def test_a_sync_to_another_process_and_the_actor_survives_its_loss(tiny_model, monkeypatch, transport, engine):
    gpu = int(transport == "broadcast")  # NCCL takes one process on each GPU
    if torch.cuda.device_count() <= gpu:
        pytest.skip("needs two CUDA devices")
    config = make_config(tiny_model("qwen"), engine)
    device = Device.detect(config, gpu=True)
    rig = Rig(config, device, Actor(config, device, None), [], transport)
    spawn = multiprocessing.get_context("spawn")
    pipe, far_end = spawn.Pipe()
    host = spawn.Process(target=host_engine, args=(config, far_end))
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[gpu])
        host.start()
    far_end.close()
    try:
        pipe.recv()
        link = rig.sender.listen("127.0.0.1", 1)
        pipe.send(("connect", link, 0))
        assert (rig.sender.connect(link), pipe.recv()) == (None, None)
        rig.update()
        pipe.send(("receive", WeightUpdate(1)))
        confirm(rig.sender.send(WeightUpdate(1)), [pipe.recv()])
        pipe.send(("generate", request()))
        completions = pipe.recv()
        for completion, score in zip(completions, rig.score(PROMPT, completions), strict=True):
            assert abs(completion.log_probs - score).max() < BF16_GAP

        host.kill()
        asyncio.get_running_loop().call_later(2, rig.sender.abort)
        assert (await asyncio.wait_for(asyncio.to_thread(rig.sender.send, WeightUpdate(2)), 30)).error
        rig.update()
    finally:
        host.kill()
        host.join()
        await rig.close()
