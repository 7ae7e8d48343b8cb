"""Binds what the package asks of vLLM to the installed release, GPU paths included. No engine is started."""

import ast
import importlib.util
import inspect
import logging
import re
import typing
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import async_rlhf.engines.vllm
from async_rlhf.engines.vllm.adapters import RANKS, WIDEST_HEAD, Loras
from async_rlhf.engines.vllm.launch import engine_arguments
from async_rlhf.engines.vllm.speculation import borrows_suffixes
from async_rlhf.weight_sync import wires
from tests.engines.rig import make_config

pytestmark = pytest.mark.vllm

FILES = sorted(Path(async_rlhf.engines.vllm.__file__).parent.glob("*.py"))
NODES = [node for file in FILES for node in ast.walk(ast.parse(file.read_text()))]
CALLS = [node for node in NODES if isinstance(node, ast.Call)]


def bind(function, call, *first):
    inspect.signature(function).bind(*first, *call.args, **{k.arg: k.value for k in call.keywords if k.arg})


def test_every_call_on_the_engine_binds():
    from vllm.v1.engine.async_llm import AsyncLLM

    bound = set()
    for call in CALLS:
        owner, _, method = ast.unparse(call.func).rpartition(".")
        if owner.rpartition(".")[2] == "llm":
            bind(getattr(AsyncLLM, method), call, "self")
            bound.add(method)
    assert bound >= {"generate", "abort", "sleep", "wake_up", "pause_generation", "update_weights", "shutdown"}


def test_every_import_exists_and_every_call_on_it_binds():
    imported = {
        alias.name: getattr(importlib.import_module(node.module), alias.name)
        for node in NODES
        if isinstance(node, ast.ImportFrom) and node.module.startswith("vllm")
        for alias in node.names
    }
    bound = set()
    for call in CALLS:
        name, _, method = ast.unparse(call.func).partition(".")
        if callable(imported.get(name)):
            bind(getattr(imported[name], method) if method else imported[name], call)
            bound.add(name)
    assert bound >= {"SamplingParams", "AsyncLLM", "WeightTransferEngineFactory", "unpinned_nccl_env"}


@pytest.mark.parametrize("gpu", [False, True])
def test_the_engine_arguments_bind(tiny_model, gpu):
    from vllm.engine.arg_utils import AsyncEngineArgs

    inspect.signature(AsyncEngineArgs).bind(**engine_arguments(make_config(tiny_model()), gpu, colocated=True))


def test_the_transfer_back_end_fits_its_base_and_the_sleep_tags_exist():
    from vllm.v1.executor.abstract import SLEEP_TAGS

    from async_rlhf.engines.vllm.engine import ALL_MEMORY
    from async_rlhf.engines.vllm.transfer import LinkTransfer

    assert not inspect.isabstract(LinkTransfer)
    for name in ("init_transfer_engine", "start_weight_update", "receive_weights", "finish_weight_update", "shutdown"):
        ours, theirs = (inspect.signature(getattr(cls, name)) for cls in LinkTransfer.__mro__[:2])
        assert list(ours.parameters) == list(theirs.parameters)
    assert set(SLEEP_TAGS) == ALL_MEMORY


def test_the_scheduler_strips_pixels_through_the_name_that_is_replaced():
    from vllm.v1.core.sched.output import NewRequestData

    assert "mm_features=strip_covered_mm_data(" in inspect.getsource(NewRequestData.from_request)


def test_the_scheduler_asks_for_grammars_through_the_names_that_are_replaced():
    from vllm import __version_tuple__ as release
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.request import Request
    from vllm.v1.structured_output import StructuredOutputManager

    assert "structured_output_request = StructuredOutputRequest.from_sampling_params(" in inspect.getsource(Request)
    source = inspect.getsource(Scheduler) + inspect.getsource(EngineCore)
    used = set(re.findall(r"structured_output_manager\.(\w+)", source))
    for_speculation = {"validate_tokens", "trim_spec_tokens"}
    assert used - for_speculation == {"grammar_init", "grammar_bitmask", "accept_tokens", "clear_backend"}
    assert used & for_speculation
    # Whether each request has as many rows of bits as the longest draft needs.
    assert ("mask_stride" in inspect.getsource(StructuredOutputManager)) == (release >= (0, 33))
    assert set(re.findall(r"struct_output_req\.(\w+)", source)) == {"grammar"}
    for name, count in (("grammar_init", 2), ("grammar_bitmask", 4), ("accept_tokens", 3)):
        assert len(inspect.signature(getattr(StructuredOutputManager, name)).parameters) == count


def test_the_releases_that_need_a_package_for_suffixes_are_recognised():
    import vllm.config.speculative

    needs = "arctic_inference" in inspect.getsource(vllm.config.speculative)
    assert needs == borrows_suffixes({"speculative_config": {"method": "suffix"}})
    assert needs == bool(importlib.util.find_spec("vllm.v1.sample.rejection_sampler")), "the older model runner's"


def test_the_cache_is_cleared_through_the_name_that_is_replaced():
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.worker.gpu_worker import Worker

    for reader in (Scheduler, Worker):
        assert "kv_cache_config.needs_kv_cache_zeroing" in inspect.getsource(reader)


def test_the_arguments_for_adapters_bind_and_their_limits_are_vllms(tiny_model):
    from vllm.config.lora import MaxLoRARanks
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.lora.layers import LogitsProcessorWithLoRA
    from vllm.v1.worker.gpu_worker import Worker

    inspect.signature(AsyncEngineArgs).bind(**Loras(make_config(tiny_model()), False, None).engine_arguments)
    inspect.signature(Worker.remove_lora).bind("self", 1)
    assert set(RANKS) <= set(typing.get_args(MaxLoRARanks))
    assert f"vocab_size > {WIDEST_HEAD}" in inspect.getsource(LogitsProcessorWithLoRA)


def test_vllms_advice_against_a_share_of_the_gpu_is_not_passed_on():
    cache = pytest.importorskip("vllm.v1.worker.extensible_kv_cache", reason="older releases give none")
    importlib.import_module("async_rlhf.engines.vllm.transfer")
    [advice] = [
        call.args[0].value
        for call in ast.walk(ast.parse(inspect.getsource(cache.measure_kv_cache_blocks)))
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "logger.warning_once"
    ]
    assert "weight transfer buffers" in advice, "it no longer makes an exception of our case"
    assert not cache.logger.filter(logging.makeLogRecord({"msg": advice}))
    assert cache.logger.filter(logging.makeLogRecord({"msg": "any other warning"}))


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs torch's build for CUDA")
def test_the_syncs_nccl_group_is_of_the_class_that_waits_without_a_watchdog():
    header = Path(torch.__file__).parent / "include/torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp"
    assert '"TORCH_NCCL_BLOCKING_WAIT"' in header.read_text()
    if not torch.cuda.is_available():  # the constructor takes the arguments, and then looks for a GPU
        with pytest.raises(ValueError, match="ProcessGroupNCCL is only supported with GPUs"):
            wires._nccl_group(dist.HashStore(), 0, 2, timedelta(seconds=1))


def test_the_releases_that_discard_parameters_alone_are_recognised():
    import vllm
    from vllm.v1.worker.gpu_worker import Worker

    from async_rlhf.engines.vllm.reload import discards_parameters_alone

    assert discards_parameters_alone(Worker) == (vllm.__version_tuple__ >= (0, 34))
