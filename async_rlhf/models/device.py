"""The device of a worker. Only here does its type pick the backend, the dtype and the kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, dtype

from async_rlhf.models.openmp import release_team

if TYPE_CHECKING:
    from async_rlhf.config import Config

_PLAIN = (Tensor, torch.nn.Parameter)  # as opposed to a DTensor


@dataclass(frozen=True, slots=True)
class Device:
    """A CPU or a GPU, with the type that models compute in there."""

    torch: torch.device
    compute_dtype: dtype

    @classmethod
    def detect(cls, config: Config, gpu: bool) -> Device:
        """This process's device. A GPU worker sees exactly one GPU."""
        if not gpu:
            return cls(torch.device("cpu"), torch.bfloat16 if config.cluster.cpu_dtype == "bf16" else torch.float32)
        # cuDNN's attention plans anew for every shape, and ours change with every token.
        torch.backends.cuda.enable_cudnn_sdp(False)
        return cls(torch.device("cuda", 0), torch.float16 if config.ds.param_dtype == "fp16" else torch.bfloat16)

    @property
    def is_gpu(self) -> bool:
        return self.torch.type == "cuda"

    @property
    def backend(self) -> str:
        return "nccl" if self.is_gpu else "gloo"

    @property
    def logit_slice(self) -> int:
        """How many logits the output head computes at a time. On a CPU they should stay in its cache."""
        return 2**26 if self.is_gpu else 2**21

    def autocast(self) -> AbstractContextManager[object]:
        """Compute in `compute_dtype`, whatever the dtype of the weights."""
        return torch.autocast(self.torch.type, self.compute_dtype, enabled=self.compute_dtype != torch.float32)

    def empty_cache(self) -> None:
        """Give back what the calling thread keeps between computations, for another role's lease."""
        if self.is_gpu:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        else:
            release_team()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A host's tensor on the device. Unlike a plain copy, this does not wait for the work that a GPU has queued."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def takes_own_kernels(x: Tensor) -> bool:
    """Whether this package's elementwise kernels can read it: it is on a GPU, and neither fake nor a DTensor."""
    return x.is_cuda and type(x) is Tensor


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Start a copy to the host. The function waits for it, and not for the work that a GPU is given after it."""
    if not tensor.is_cuda:
        return lambda: tensor
    copy = tensor.to("cpu", non_blocking=True)
    done = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> Tensor:
        done.synchronize()
        return copy

    return wait


def has_flash_attention(query: Tensor) -> bool:
    """Whether torch's variable-length flash kernel takes states like these."""
    width = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype != torch.float32
        and width <= 256
        and width % 8 == 0
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Whether the cores have instructions that multiply in bfloat16."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def emulates_bfloat16(weight: Tensor) -> bool:
    """Whether to multiply in float32 and round the result, which gives what bf16 instructions give.

    On cores without them, torch's own products in bfloat16 take many times as long.
    """
    return weight.is_cpu and weight.dtype == torch.bfloat16 and type(weight) in _PLAIN and not cpu_has_bfloat16()


def prefers_onednn(x: Tensor, weight: Tensor) -> bool:
    """Whether to multiply with oneDNN instead of torch's default, MKL, which uses AVX-512 on Intel's cores alone.

    So oneDNN is twice as fast on AMD's AVX-512 cores. On Intel's, MKL is a quarter faster.
    """
    return (
        suits_onednn(x, weight)
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "Intel" not in torch.cpu.get_capabilities().get("cpu_name", "")
    )


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    """Whether oneDNN takes this product. On few rows and a packed weight it beats MKL on all of these cores."""
    return (
        x.is_cpu
        and x.dim() > 1
        and type(x) is Tensor  # not a DTensor
        and x.dtype == weight.dtype == torch.float32
        and weight.numel() * x.shape[:-1].numel() >= 2**22  # preparing a small product costs more than it saves
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    )
