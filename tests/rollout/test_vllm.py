"""What only the vLLM engine has: other model families, tensor parallelism, and processes that can die."""

import asyncio
import os
import subprocess
import sys

import psutil
import pytest

from async_rlhf.errors import OptionsError, WorkerError, WorkerLostError
from async_rlhf.rollout.vllm.engine import VllmEngine
from async_rlhf.rollout.vllm.launch import engine_arguments
from tests.rollout.rig import LONG_PROMPT, Rig, make_config, request
from tests.runs import is_alive


def vllm_processes(parent):
    """The standard library's resource tracker serves the whole host, and stays until that ends."""
    return [child for child in parent.children(recursive=True) if "resource_tracker" not in " ".join(child.cmdline())]


async def all_end(processes):
    def running():
        return [process for process in processes if is_alive(process)]

    async with asyncio.timeout(20):
        while running():
            await asyncio.sleep(0.05)


async def in_flight(rig):
    flight = asyncio.create_task(rig.engine.generate(request(max_new_tokens=240, min_new_tokens=240)))
    await asyncio.sleep(0)
    await rig.engine.generate(request(max_new_tokens=2))
    return flight


async def check_updates(rig):
    for _ in range(2):
        assert await rig.gap(LONG_PROMPT) < 1e-3
        rig.update()
        assert await rig.gap(LONG_PROMPT) > 0.05
        await rig.sync()
    assert await rig.gap(LONG_PROMPT) < 1e-3


def test_options_become_arguments(tiny_model):
    config = make_config(tiny_model(), "vllm")
    alone, colocated = (engine_arguments(config, gpu=True, colocated=shared) for shared in (False, True))
    assert (alone["gpu_memory_utilization"], alone["enable_sleep_mode"]) == (0.85, False)
    assert (colocated["gpu_memory_utilization"], colocated["enable_sleep_mode"]) == (0.5, True)
    assert (alone["max_model_len"], alone["max_num_seqs"], alone["dtype"]) == (256, 16, "bfloat16")
    assert (alone["enforce_eager"], alone["enable_prefix_caching"]) == (False, True)
    given = {"data.max_len": 100, "vllm.gpu_memory_utilization": 0.7, "vllm.tensor_parallel_size": 2}
    chosen = engine_arguments(config.updated(given), gpu=True, colocated=True)
    assert (chosen["max_model_len"], chosen["gpu_memory_utilization"]) == (100, 0.7)
    assert chosen["distributed_executor_backend"] == "mp"


async def test_a_missing_vllm_names_both_remedies(tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm.config", None)
    environment = dict(os.environ)
    with pytest.raises(OptionsError, match=r"the vllm extra.*--rollout.engine transformers"):
        await VllmEngine.start(make_config(tiny_model(), "vllm"), gpu=False, colocated=False)
    assert os.environ == environment


@pytest.mark.vllm
async def test_tied_weights_on_two_tensor_parallel_workers(tiny_model, monkeypatch):
    environment = dict(os.environ)
    rig = await Rig.start(make_config(tiny_model("qwen"), "vllm", **{"vllm.tensor_parallel_size": 2}), colocated=True)
    processes = vllm_processes(psutil.Process())
    try:
        assert {name for name, _ in os.environ.items() ^ environment.items()} <= {"TORCHINDUCTOR_CACHE_DIR"}
        assert len(processes) == 3
        await check_updates(rig)
        # A failure on both workers must leave their replies in step for what follows.
        rig.tamper(monkeypatch, lambda weights: ((f"x.{name}", tensor) for name, tensor in weights))
        with pytest.raises(WorkerError, match="could not take the actor's weights"):
            await rig.sync()
        monkeypatch.undo()
        await rig.connect()
        await rig.engine.vacate()
        rig.update()
        await rig.sync()
        assert await rig.gap() < 1e-3
        flight = await in_flight(rig)
    finally:
        await rig.close()
    assert not any(map(is_alive, processes))
    for call in (flight, rig.engine.generate(request())):
        with pytest.raises(WorkerError, match="closed"):
            await asyncio.wait_for(call, 20)


@pytest.mark.vllm
async def test_a_mixture_of_experts_then_a_cancellation_then_a_dead_core(tiny_model):
    rig = await Rig.start(make_config(tiny_model("moe"), "vllm"))
    try:
        await check_updates(rig)
        cancelled = await in_flight(rig)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        assert await rig.engine.llm.reset_prefix_cache()  # refused while any sequence holds a block

        flight = await in_flight(rig)
        (core,) = vllm_processes(psutil.Process())
        core.kill()
        for call in (flight, rig.engine.generate(request()), rig.receivers[0].receive(9)):
            with pytest.raises(WorkerLostError, match="core process has died"):
                await asyncio.wait_for(call, 20)
    finally:
        await rig.close()


@pytest.mark.vllm
async def test_gpt2_and_then_its_core_dies_mid_transfer(tiny_model, monkeypatch):
    rig = await Rig.start(make_config(tiny_model("gpt2", n_inner=2048), "vllm", **{"rollout.sync_bucket_mb": 1}))
    gathered = []

    def killing(weights):
        for name, tensor in weights:
            gathered.append(name)
            if name.endswith("h.1.mlp.c_fc.weight"):
                vllm_processes(psutil.Process())[0].kill()
            yield name, tensor

    try:
        await check_updates(rig)
        names = (await rig.sync()).names
        rig.tamper(monkeypatch, killing)
        sent, lost = await asyncio.wait_for(rig.transfer(), 20)
        assert isinstance(lost, WorkerLostError)
        assert sent.error
        assert tuple(sorted(gathered)) == names
    finally:
        await rig.close()


HOST = """
import asyncio, sys
from async_rlhf.config import Config
from async_rlhf.rollout.vllm.engine import VllmEngine

async def main():
    engine = await VllmEngine.start(Config(actor={"model_name_or_path": sys.argv[1]}), gpu=False, colocated=False)
    open(sys.argv[2], "w").close()
    await asyncio.sleep(300)

asyncio.run(main())
"""


@pytest.mark.vllm
@pytest.mark.parametrize("when", ["starting", "running"])
async def test_no_process_outlives_a_killed_host(tiny_model, tmp_path, when):
    ready = tmp_path / "ready"
    host = psutil.Popen([sys.executable, "-c", HOST, tiny_model(), ready], stdin=subprocess.DEVNULL)

    def core_is_spawned():
        return any("spawn_main" in " ".join(child.cmdline()) for child in host.children())

    try:
        while not (ready.exists() if when == "running" else core_is_spawned()):
            assert host.poll() is None
            await asyncio.sleep(0.1)
        processes = host.children(recursive=True)
    finally:
        host.kill()
        host.wait()
    assert processes
    await all_end(processes)
