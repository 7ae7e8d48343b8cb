"""From the run's options to a started vLLM, without leaving a mark on the process that hosts it."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from async_rlhf.config import Config
from async_rlhf.config.budget import engine_share
from async_rlhf.errors import OptionsError, WorkerError
from async_rlhf.models.device import Device
from async_rlhf.models.formats import Source
from async_rlhf.rollout.vllm.lifeline import Lifeline

TRANSFER_BACKEND = "async_rlhf"
CPU_CACHE_BYTES = 1 << 30  # vLLM lets VLLM_CPU_KVCACHE_SPACE override it

# What vLLM writes into the environment for the sake of its children.
_WRITTEN_BY_VLLM = re.compile(
    r"VLLM_|TORCHINDUCTOR_|TRITON_|TILELANG_|PYTORCH_NVML_|NUMEXPR_|LD_PRELOAD|LOCAL_WORLD_SIZE|RAY_ADDRESS"
)
_ENVIRONMENT_LOCK = threading.Lock()  # a process has one environment, however many engines start in it


def launch(config: Config, gpu: bool, colocated: bool) -> Any:
    """A running `AsyncLLM`. Blocking."""
    arguments = engine_arguments(config, gpu, colocated)
    with _environment(child_environment(config, gpu)):
        try:
            from vllm.config import WeightTransferConfig
            from vllm.engine.arg_utils import AsyncEngineArgs
            from vllm.platforms import current_platform
            from vllm.v1.engine.async_llm import AsyncLLM
        except ImportError as error:
            raise OptionsError(
                f"vLLM cannot be imported ({error}). Install the vllm extra, or pass --rollout.engine transformers."
            ) from error
        if current_platform.is_cpu() == gpu or current_platform.is_unspecified():
            raise OptionsError(
                f"The installed vLLM cannot run on this machine's {'GPUs' if gpu else 'CPUs'}. "
                "Install a build for them, or pass --rollout.engine transformers."
            )
        transfer = WeightTransferConfig(backend=TRANSFER_BACKEND)
        vars(transfer)["lifeline"] = Lifeline()
        try:
            return AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments, weight_transfer_config=transfer))
        except Exception as error:
            raise WorkerError(
                f"vLLM did not start: {error}\nThe workers' log has the details. If memory ran short, change "
                "--vllm.gpu_memory_utilization, lower --data.max_len or raise --vllm.tensor_parallel_size."
            ) from error


def sleeps(config: Config, colocated: bool) -> bool:
    """An engine with devices of its own may still have to make room, for another run's."""
    return colocated or config.ds.enable_sleep


def engine_arguments(config: Config, gpu: bool, colocated: bool) -> dict[str, Any]:
    options = config.vllm
    arguments: dict[str, Any] = {
        "model": config.actor.model_name_or_path,
        "dtype": str(Device.detect(config, gpu).compute_dtype).removeprefix("torch."),
        "max_model_len": max_model_len(config),
        "max_num_seqs": config.rollout.max_sequences,
        "tensor_parallel_size": options.tensor_parallel_size,
        # Never Ray, also inside a Ray actor: the engine's GPUs are already placed.
        "distributed_executor_backend": "mp" if options.tensor_parallel_size > 1 else "uni",
        "worker_extension_cls": "async_rlhf.rollout.vllm.transfer.WorkerExtension",
        "enable_prefix_caching": options.enable_prefix_caching,
        "enforce_eager": options.enforce_eager or not gpu,  # compiling for a CPU takes minutes
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",  # a model's own sampling defaults must not leak in
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    if not gpu:
        return arguments | {"kv_cache_memory_bytes": CPU_CACHE_BYTES}
    share = engine_share(config, colocated)
    return arguments | {"gpu_memory_utilization": share, "enable_sleep_mode": sleeps(config, colocated)}


def child_environment(config: Config, gpu: bool) -> dict[str, str]:
    defaults = {
        "VLLM_CONFIGURE_LOGGING": "0",  # it would close the host's log handlers; warnings still reach stderr
        "VLLM_HOST_IP": "127.0.0.1",  # an engine never spans nodes
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_RELOAD_MODE": "layerwise",  # the only mode of 0.32, and the one that shows a half-loaded layer
    }
    required = {"VLLM_NO_USAGE_STATS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    if not gpu:
        defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"  # or every engine pins itself to the same cores
        defaults["TORCHDYNAMO_DISABLE"] = "1"  # the sampler would compile itself, which needs time and a C++ compiler
        required["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # saves a process; the core still has its own
        required["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // config.vllm.tensor_parallel_size))
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | required


def max_model_len(config: Config) -> int:
    return min(config.data.max_len, Source.read(config, "actor").context_length or config.data.max_len)


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    """Children inherit the environment as they start. Afterwards, undo our changes and vLLM's, and no others."""
    with _ENVIRONMENT_LOCK:
        before = dict(os.environ)
        os.environ.update(settings)
        try:
            yield
        finally:
            for name in {*settings, *filter(_WRITTEN_BY_VLLM.match, os.environ)}:
                if name in before:
                    os.environ[name] = before[name]
                else:
                    os.environ.pop(name, None)
