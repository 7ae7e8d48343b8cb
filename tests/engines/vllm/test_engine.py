"""What only the vLLM engine has: other model families, tensor parallelism, and processes that can die."""

import asyncio
import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

from async_rlhf.engines.vllm import launch
from async_rlhf.engines.vllm.engine import VllmEngine
from async_rlhf.engines.vllm.launch import engine_arguments
from async_rlhf.errors import OptionsError, WorkerError, WorkerLostError
from async_rlhf.processes.ending import kill_all
from async_rlhf.weight_sync.update import WeightUpdate
from testkit import architectures
from testkit.runs import is_alive
from tests.engines.rig import LONG_PROMPT, Rig, make_config, request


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


def test_images_become_arguments_only_in_a_run_that_has_them(vision_model):
    path = vision_model("qwen3_vl")
    blind = engine_arguments(make_config(path, "vllm"), gpu=True, colocated=False)
    assert blind["language_model_only"] and "limit_mm_per_prompt" not in blind
    options = {"data.max_images_per_prompt": 2, "data.processor_kwargs": {"max_pixels": 4096}}
    sighted = engine_arguments(make_config(path, "vllm", **options), gpu=True, colocated=False)
    assert not sighted["language_model_only"] and sighted["mm_processor_kwargs"] == {"max_pixels": 4096}
    assert sighted["limit_mm_per_prompt"] == {"image": 2, "video": 0, "audio": 0}
    assert sighted["mm_device_do_normalize"] is False


async def test_a_missing_vllm_names_both_remedies(tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm.config", None)
    environment = dict(os.environ)
    with pytest.raises(OptionsError, match=r"the vllm extra.*--rollout.engine transformers"):
        await VllmEngine.start(make_config(tiny_model(), "vllm"), gpu=False, colocated=False)
    assert os.environ == environment


@pytest.mark.vllm
async def test_tied_weights_on_two_tensor_parallel_workers(tiny_model, monkeypatch):
    options = {"vllm.tensor_parallel_size": 2, "rollout.temperature": 2.5}  # each worker checks a request again
    rig = await Rig.start(make_config(tiny_model("qwen"), "vllm", **options), colocated=True)
    processes = vllm_processes(psutil.Process())
    try:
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
async def test_a_cancelled_start_ends_a_stuck_core_and_its_workers(tiny_model, monkeypatch):
    loop, processes = asyncio.get_running_loop(), []

    def launching(*args):
        llm = launch.launch(*args)
        processes.extend(vllm_processes(psutil.Process()))
        shutdown = llm.shutdown

        def stuck(timeout):
            processes[0].suspend()
            # vLLM kills a stuck core and does not wait for it. Here that kill never takes effect.
            with mock.patch("vllm.v1.utils.kill_process_tree"):
                shutdown(timeout=0.1)

        llm.shutdown = stuck
        loop.call_soon_threadsafe(starting.cancel)
        return llm

    monkeypatch.setattr("async_rlhf.engines.vllm.engine.launch", launching)
    config = make_config(tiny_model("qwen"), "vllm", **{"vllm.tensor_parallel_size": 2})
    starting = asyncio.create_task(VllmEngine.start(config, gpu=False, colocated=False))
    try:
        with pytest.raises(asyncio.CancelledError):
            await starting
        assert [is_alive(process) for process in processes] == [False] * 3
    finally:
        kill_all(processes, 5)


@pytest.mark.vllm
async def test_a_mixture_of_experts_then_a_cancellation_then_a_dead_core(tiny_model, caplog):
    rig = await Rig.start(make_config(tiny_model("moe"), "vllm"))
    try:
        assert caplog.text.count('no routing replay, since vLLM cannot report its experts here: it says "Aux') == 1
        assert "experts" not in (await rig.engine.generate(request(routed=True)))[0].arrays
        await check_updates(rig)
        cancelled = await in_flight(rig)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        assert await rig.engine.llm.reset_prefix_cache()  # refused while any sequence holds a block

        flight = await in_flight(rig)
        (core,) = vllm_processes(psutil.Process())
        core.kill()
        for call in (flight, rig.engine.generate(request()), rig.receivers[0].receive(WeightUpdate(9))):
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


async def cached_tokens(engine, prompt, episode=None):
    """For each sequence of a group, how many of the prompt's tokens vLLM did not compute."""
    counts, generate = [], engine.llm.generate

    async def counting(*args, **kwargs):
        async for output in generate(*args, **kwargs):
            counts.append(output.num_cached_tokens)
            yield output

    with mock.patch.object(engine.llm, "generate", counting):
        await engine.generate(replace(request(prompt, seeds=range(4), max_new_tokens=2), episode=episode))
    return sorted(counts)


@pytest.mark.vllm
async def test_a_groups_prompt_is_computed_once_and_discarded_weights_never_sample(tiny_model, monkeypatch):
    arguments = launch.engine_arguments
    forgetful = {"worker_cls": "tests.engines.vllm.forgetful.ForgetfulWorker"}
    monkeypatch.setattr(launch, "engine_arguments", lambda *args: arguments(*args) | forgetful)
    options = {"vllm.enable_prefix_caching": False, "vllm.engine_kwargs": {"block_size": 32}}
    rig = await Rig.start(make_config(tiny_model(), "vllm", **options), colocated=True)
    try:
        # 16 sequences of 256 tokens. vLLM's default context would give 2,048.
        assert rig.engine.llm.vllm_config.scheduler_config.max_num_batched_tokens == 4096
        assert await cached_tokens(rig.engine, LONG_PROMPT[:100]) == [0, 96, 96, 96]
        assert await cached_tokens(rig.engine, LONG_PROMPT[:101]) == [0, 96, 96, 96]  # another prompt shares nothing
        assert await cached_tokens(rig.engine, LONG_PROMPT[:100]) == [96] * 4
        assert await cached_tokens(rig.engine, LONG_PROMPT[:70], episode=0) == [0, 64, 64, 64]
        assert await cached_tokens(rig.engine, LONG_PROMPT[:100], episode=0) == [64, 96, 96, 96]  # its next turn
        await rig.sync()
        for episode in (None, 0):
            assert await cached_tokens(rig.engine, LONG_PROMPT[:100], episode) == [0, 96, 96, 96]

        await rig.engine.vacate()
        assert await rig.gap() < 1e-3
        await rig.engine.discard()
        assert await rig.engine.llm.collective_rpc("has_forgotten") == [True]
        with pytest.raises(WorkerLostError, match="It discarded its weights"):
            await rig.engine.generate(request())
        rig.update()
        await rig.sync()
        await rig.engine.vacate()
        assert await rig.gap(LONG_PROMPT) < 1e-3
    finally:
        await rig.close()


@pytest.mark.vllm
async def test_gpt_oss_in_bf16_with_prefixes_shared_by_all_prompts(tmp_path):
    model = architectures.save(tmp_path, "gpt_oss", initializer_range=0.05)
    rig = await Rig.start(make_config(model, "vllm", **{"cluster.cpu_dtype": "bf16"}))
    try:
        assert rig.engine.llm.model_config.dtype == torch.bfloat16
        assert await cached_tokens(rig.engine, LONG_PROMPT) == [0, 128, 128, 128]
        assert await cached_tokens(rig.engine, LONG_PROMPT[:-1]) == [128] * 4
        # The mean, since in bf16 a router's near tie sends the odd token to another expert.
        at_the_start = await rig.gap(summary=np.mean)
        assert at_the_start < 0.02
        for _ in range(2):
            with torch.no_grad():
                for name, parameter in rig.actor.network.model.named_parameters():
                    if "experts" in name:
                        parameter.neg_()
            assert await rig.gap(summary=np.mean) > 0.2
            await rig.sync()
            assert await rig.gap(summary=np.mean) < 0.02
        assert await rig.gap(summary=np.mean) == pytest.approx(at_the_start)
    finally:
        await rig.close()


HOST = """
import asyncio, os, sys
import numpy
from async_rlhf.config import Config
from async_rlhf.engines.engine import Request, Sampling
from async_rlhf.engines.vllm.engine import VllmEngine

async def main():
    environment = dict(os.environ)
    engine = await VllmEngine.start(Config(actor={"model_name_or_path": sys.argv[1]}), gpu=False, colocated=False)
    await engine.generate(Request(numpy.array([1, 9]), (1,), Sampling(2)))
    assert os.environ == environment, os.environ.items() ^ environment.items()
    open(sys.argv[2], "w").close()
    await asyncio.sleep(300)

asyncio.run(main())
"""


@pytest.mark.vllm
@pytest.mark.parametrize("when", ["starting", "running"])
async def test_a_host_keeps_its_environment_and_no_process_outlives_it(tiny_model, tmp_path, when):
    """In a new process, since most of what vLLM writes into the environment it writes as it is first imported."""
    ready = tmp_path / "ready"
    clean = {name: os.environ[name] for name in ("PATH", "HOME", "PYTHONPATH", "OMP_NUM_THREADS") if name in os.environ}
    host = psutil.Popen([sys.executable, "-c", HOST, tiny_model(), ready], stdin=subprocess.DEVNULL, env=clean)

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
