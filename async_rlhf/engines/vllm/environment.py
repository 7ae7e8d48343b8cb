"""The environment that vLLM's processes start with, which the process that starts them does not keep."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from async_rlhf.config import Config
from async_rlhf.models.io.formats import ModelFiles
from async_rlhf.weight_sync.allocator import plain_environment

_LOCK = threading.Lock()  # a process has one environment, however many engines start in it


def child_environment(config: Config, gpu: bool) -> dict[str, str]:
    defaults = {
        "VLLM_CONFIGURE_LOGGING": "0",  # it would close the application's log handlers; warnings still reach stderr
        "VLLM_HOST_IP": "127.0.0.1",  # an engine never spans nodes
        "GLOO_SOCKET_IFNAME": "lo",
    }
    # vLLM shares memory between its workers by CUDA IPC, and sleeps through an allocator of its own.
    required = {"VLLM_NO_USAGE_STATS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn", **plain_environment()}
    files = ModelFiles.read(config, "actor")
    stated = getattr(files.settings.get_text_config(), "max_position_embeddings", None)
    if stated and stated < (files.context_length or 0):
        required["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"  # it computes YaRN's whole table, but would refuse to use it
    if not gpu:
        defaults["VLLM_RELOAD_MODE"] = "layerwise"  # the only one that has run with the CPU's packed weights
        defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"  # or every engine pins itself to the same cores
        defaults["TORCHDYNAMO_DISABLE"] = "1"  # the sampler would compile itself, which needs time and a C++ compiler
        required["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # saves a process; the core still has its own
        required["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // config.vllm.tensor_parallel_size))
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | required


@contextmanager
def borrowed_environment(settings: dict[str, str]) -> Iterator[None]:
    """Apply the settings, for children to inherit. Afterwards, undo all that this thread has written, and no more.

    vLLM and the libraries that it imports write many variables. Other threads may write their own meanwhile.
    """
    thread = threading.get_ident()
    before: dict[str, str | None] = {}

    def note(name: str) -> None:
        if threading.get_ident() == thread:
            before.setdefault(name, os.environ.get(name))

    with _LOCK:
        plain: Any = type(os.environ)

        class Noting(plain):
            """`os.environ`, but it notes what this thread writes."""

            def __setitem__(self, name: str, value: str) -> None:
                note(name)
                super().__setitem__(name, value)

            def __delitem__(self, name: str) -> None:
                note(name)
                super().__delitem__(name)

        os.environ.__class__ = Noting  # the same object, since modules keep references to it
        try:
            os.environ.update(settings)
            yield
        finally:
            os.environ.__class__ = plain
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
