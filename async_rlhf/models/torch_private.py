"""Every use of torch's private names."""

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias by oneDNN, outside autograd."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def onednn_packed_linear(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor]:
    """The same as a function of x, on a copy of the weight in the layout that suits about `rows` rows."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    linear = torch.ops.mkldnn._linear_pointwise.default.op
    return lambda x: linear(x, packed, bias, "none", [], "")


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    key_lengths: Tensor,
    *,
    longest: tuple[int, int],
    scale: float,
    window: int | None = None,
) -> Tensor:
    """`varlen_attn` outside autograd, on keys with gaps between their sequences, which torch 2.11's does not take.

    With `window` it is causal, and a sequence's queries are its last tokens.
    """
    sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    return torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        query_starts,
        key_starts,
        *longest,
        0.0,
        bool(sides),
        False,
        scale=scale,
        seqused_k=key_lengths,
        **sides,
    )[0]


def varlen_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: Tensor,
    log_sum: Tensor,
    bounds: tuple[Tensor, Tensor, int, int],
    scale: float,
    window: tuple[int, int],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `varlen_attn` in q, k and v, from its output and the logarithm of its softmax's denominator."""
    seeds = torch.zeros(2, dtype=torch.uint64, device=q.device)  # for dropout, of which there is none
    backward = torch.ops.torch_attn._varlen_attn_backward
    return backward(grad, q, k, v, output, log_sum, *bounds, window == (-1, 0), seeds, scale, list(window))


@functools.cache
def cuda_elementwise(code: str, outputs: int) -> Callable[..., Any]:
    """A kernel from a C++ template for one element. The compiler for it comes with torch, and needs no other."""
    from torch.cuda import jiterator

    return jiterator._create_jit_fn(code) if outputs == 1 else jiterator._create_multi_output_jit_fn(code, outputs)


def is_view_of(tensor: Tensor, address: int) -> bool:
    """Whether it is the tensor that has this `id`, or a view of it."""
    return id(tensor if tensor._base is None else tensor._base) == address


def replace_tensors(module: nn.Module, replace: Callable[[Tensor], Tensor]) -> None:
    """Pass every parameter, gradient and buffer through `replace`, as `to` does. FSDP then finds its shards again."""
    module._apply(replace)


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than its `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def compile_error() -> type[Exception]:
    """The base class of what `torch.compile` raises. The compiler is slow to import."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


def set_allocator_settings(settings: str) -> None:
    """Takes what PYTORCH_ALLOC_CONF does, and resets every setting that is left out."""
    torch._C._accelerator_setAllocatorSettings(settings)


def stop_allocating_to_pool(device: torch.device, pool: tuple[int, int]) -> None:
    """Tell the allocator that a CUDA graph's capture has failed. Newer releases of torch have done so, and raise."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index or 0, pool)


def gloo_group(store: dist.Store, rank: int, size: int, timeout: timedelta, address: str) -> Any:
    """A group that listens on `address`, and that torch.distributed does not know of."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = timeout
    options._devices = [gloo.create_device(hostname=address)]
    return gloo(store, rank, size, options)


def serial_gloo_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """The group that torch.distributed would make for gloo, but with one worker thread where that has two.

    Each thread stores the name of its last operation in one shared string, without a lock. DTensor's gathers have a
    name that is long enough to lie on the heap, so two threads can free it twice, and the process crashes later.
    """
    gloo: Any = dist.ProcessGroupGloo
    interfaces = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
    options = gloo._Options()
    options._timeout, options._threads = timeout, 1
    options._devices = [gloo.create_device(interface=name) for name in interfaces] or [gloo.create_default_device()]
    return gloo(store, rank, size, options)


def nccl_options(timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return options
