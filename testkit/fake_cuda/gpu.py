"""One GPU of a job, without a GPU: tensors have a shape and a device but no values, and collectives do nothing.

torch's fake tensors refuse mixed devices as CUDA does. This adds a meter, and stands in for what needs a driver or
weights. Only this module, collectives.py and replay.py use private names of torch and transformers.
"""

import contextlib
import functools
import gc
import sys
import types
import weakref
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import bitsandbytes  # noqa: F401 - while there is no CUDA, or it would look for the driver
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes

from async_rlhf.models.parallel import sharding
from testkit.fake_cuda import collectives
from testkit.fake_cuda.replay import ReplayingMode

aten = torch.ops.aten
DEVICE = torch.ops.prim.device.default
READS = {aten._local_scalar_dense.default, aten.allclose.default, aten.equal.default}
BLOCK = 512  # CUDA's allocator rounds up to this


@dataclass
class Usage:
    """What happened during one call, in bytes unless it says otherwise."""

    peak: int = 0  # of tensors on the GPU
    reserved_peak: int = 0  # with what the allocator still caches from before
    host_peak: int = 0
    to_host: int = 0
    to_gpu: int = 0
    sent: Counter = field(default_factory=Counter)  # to other ranks, by kind of collective
    syncs: Counter = field(default_factory=Counter)  # how often the host waited for the GPU, by place in the code


class FakeGpu(ReplayingMode):
    """Every value that is read from it is 1."""

    def __init__(self):
        super().__init__()
        self.live = Counter()  # bytes, by device type
        self.reserved = 0  # the allocator keeps what is freed, until its cache is emptied
        self.usage = Usage()
        self._storages = {}
        self._depth = 0

    def begin(self):
        self.usage = Usage(self.live["cuda"], self.reserved, self.live["cpu"])
        return self.usage

    def empty_cache(self):
        self.reserved = self.live["cuda"]

    @contextlib.contextmanager
    def unmetered(self):
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the wrapper is slow

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is DEVICE:
            return torch.device("meta") if self.in_kernel_invocation else args[0].fake_device
        if self._depth:  # inside an operator, whose decomposition no real kernel goes through
            return self.dispatch(func, types, args, kwargs)
        if func in READS:
            if not isinstance(args[0], FakeTensor) and type(args[0]) is not torch.Tensor:
                return NotImplemented
            return self._read(func, *args)
        self._depth += 1
        try:
            result = self.dispatch(func, types, args, kwargs)
        finally:
            self._depth -= 1
        if func.namespace in collectives.NAMESPACES and result is not NotImplemented:
            self.usage.sent.update(dict(filter(None, [collectives.sent(func, args)])))
        elif func is aten._to_copy.default and result is not NotImplemented:
            self._copied(args[0], result, (kwargs or {}).get("non_blocking"))
        elif func is aten.copy_.default and result is not NotImplemented:
            self._copied(args[1], args[0], args[2:] == (True,))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, FakeTensor):
                self.track(tensor.untyped_storage(), tensor.fake_device.type)
        return result

    def track(self, storage, device=None):
        """Count a storage at its present size. Without `device`, only if it is counted already."""
        key = storage._cdata
        if key in self._storages:
            device, before = self._storages[key]
        elif device:
            before = 0
            weakref.finalize(storage, self._free, key)
        else:
            return
        size = -(-storage.nbytes() // BLOCK) * BLOCK
        self._storages[key] = device, size
        self.live[device] += size - before
        self.reserved = max(self.reserved, self.live["cuda"])
        self.usage.peak = max(self.usage.peak, self.live["cuda"])
        self.usage.reserved_peak = max(self.usage.reserved_peak, self.reserved)
        self.usage.host_peak = max(self.usage.host_peak, self.live["cpu"])

    def _free(self, key):
        device, size = self._storages.pop(key)
        self.live[device] -= size

    def _read(self, func, tensor, *_):
        if tensor.is_cuda:
            self.usage.syncs[_place()] += 1
        if func is not aten._local_scalar_dense.default:
            return True
        if not isinstance(tensor, FakeTensor) or tensor.constant is not None:
            with _disable_current_modes():
                return getattr(tensor, "constant", tensor).item()
        return _ones(tensor).item()

    def _copied(self, source, target, non_blocking):
        if source.is_cuda == target.is_cuda or source.is_meta:
            return
        if source.is_cuda:
            self.usage.to_host += target.nbytes
        else:
            self.usage.to_gpu += target.nbytes
        if not non_blocking:  # in both directions, such a copy waits for all work before it
            self.usage.syncs[_place()] += 1


def _place():
    frame = sys._getframe()
    while "/torch/" in frame.f_code.co_filename or frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_code.co_name}"


def _ones(tensor):
    return np.ones(tensor.shape, np.float32 if tensor.dtype == torch.bfloat16 else str(tensor.dtype).split(".")[1])


def _numpy(tensor, force=False):
    if tensor.is_cuda and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    return _ones(tensor.cpu())


def _set_data(tensor, value):
    """A fake tensor keeps its device beside its data."""
    torch.Tensor.data.__set__(tensor, value)
    tensor.fake_device = value.device


def _swap(tensor, other, swap=torch.utils.swap_tensors):
    """A module moves its plain parameters by setting their data, but would swap fake ones."""
    if not isinstance(tensor, FakeTensor):
        swap(tensor, other)
    elif tensor.is_meta or other.is_meta:
        tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__
        torch._C._swap_tensor_impl(tensor, other)
    else:
        _set_data(tensor, other)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Choose the kernel as a CUDA build does without cuDNN. A build for CPUs would always take the quadratic one."""
    narrow = query.dtype != torch.float32
    if attn_mask is None and narrow and query.shape[-1] == value.shape[-1] <= 256:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    if query.shape[1] != key.shape[1]:
        arguments = (query, key, value, attn_mask, dropout_p, is_causal)
        return aten._scaled_dot_product_attention_math(*arguments, scale=scale, enable_gqa=enable_gqa)[0]
    mask = None if attn_mask is None else attn_mask.expand(*query.shape[:-1], key.shape[-2])
    arguments = (query, key, value, mask, torch.is_grad_enabled(), dropout_p, is_causal)
    return aten._scaled_dot_product_efficient_attention(*arguments, scale=scale)[0]


def _from_pretrained(cls, path, *, config, dtype, output_loading_info=False, **options):
    """Build the model without reading its weights."""
    kernels = {name: value for name, value in options.items() if name.endswith("_implementation")}
    with _disable_current_modes(), torch.device("meta"):
        model = cls._from_config(config, dtype=dtype, **kernels)
    made = weakref.WeakValueDictionary()  # tied weights stay tied
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            for name, meta in table.items():
                if meta is None:
                    continue
                if (data := made.get(id(meta))) is None:
                    data = torch.empty(meta.shape, dtype=meta.dtype)
                    made[id(meta)] = data = torch.nn.Parameter(data) if table is module._parameters else data
                setattr(module, name, data)  # as transformers does, which lets a weight be packed as it comes
    return (model, {"missing_keys": [], "mismatched_keys": [], "unexpected_keys": []}) if output_loading_info else model


@functools.cache
def _declare_kernels():
    """These have one kernel on CUDA. A build that lacks it would take them apart, with many temporary tensors."""
    library = torch.library.Library("aten", "IMPL")
    for name in ("silu_backward", "mish_backward", "_fused_rms_norm"):
        library.impl(name, _giving(None), "CUDA")
    return library


class _Inert:
    """A stream or an event."""

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return _Inert


def _within(context, function):
    def wrapped(*args, **kwargs):
        with context():
            return function(*args, **kwargs)

    return wrapped


def _giving(value):
    return lambda *args, **kwargs: value


@contextlib.contextmanager
def fake_gpu(memory):
    """Inside, this process is the first rank of any process group that it joins, on an H100 of `memory` bytes."""
    _declare_kernels()
    gpu = FakeGpu()
    resize, join = torch.UntypedStorage.resize_, dist.init_process_group

    def resize_(storage, size):  # FSDP frees and allocates this way, which is no operator
        resize(storage, size)
        gpu.track(storage)
        return storage

    def synchronize(device=None):
        gpu.usage.syncs[_place()] += 1

    card = {"name": "NVIDIA H100 80GB HBM3", "major": 9, "minor": 0, "total_memory": memory, "uuid": "GPU-0"}
    card |= {"multi_processor_count": 132, "memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
    cuda = {
        **dict.fromkeys(("Stream", "Event", "current_stream"), _Inert),
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), _giving(True)),
        **dict.fromkeys(("init", "set_device", "manual_seed", "get_rng_state", "set_rng_state"), _giving(None)),
        "is_current_stream_capturing": _giving(False),
        "stream": _giving(contextlib.nullcontext()),
        "current_device": _giving(0),
        "device_count": _giving(1),
        "get_device_capability": _giving((9, 0)),
        "get_device_name": _giving(card["name"]),
        "get_device_properties": _giving(types.SimpleNamespace(**card)),
        "empty_cache": gpu.empty_cache,
        "synchronize": synchronize,
    }
    propagate = ShardingPropagator._propagate_tensor_meta_non_cached
    replacements = [
        *((torch.cuda, name, value) for name, value in cuda.items()),
        (torch.accelerator, "current_stream", _Inert),
        (torch.utils.checkpoint, "get_device_states", _giving(([], []))),
        (torch.utils.checkpoint, "set_device_states", _giving(None)),
        (torch.utils, "swap_tensors", _swap),
        (torch, "Generator", _giving(torch.Generator())),
        (torch.UntypedStorage, "resize_", resize_),
        (F, "scaled_dot_product_attention", _attention),
        (FakeTensor, "numpy", _numpy),
        (FakeTensor, "tolist", lambda tensor: _ones(tensor.cpu()).tolist()),
        (FakeTensor, "pin_memory", lambda tensor: tensor.clone()),
        (FakeTensor, "data", property(torch.Tensor.data.__get__, _set_data)),
        (dist, "init_process_group", lambda *_, world_size, **__: join("fake", None, None, world_size, 0, FakeStore())),
        (dist, "broadcast_object_list", _giving(None)),
        (dist, "all_gather_object", _giving(None)),
        # A mesh is a real tensor of ranks. DTensor tries each operator on whole tensors, to learn their shapes.
        (sharding, "init_device_mesh", _within(_disable_current_modes, sharding.init_device_mesh)),
        (DeviceMesh, "__getitem__", _within(_disable_current_modes, DeviceMesh.__getitem__)),
        (DeviceMesh, "_concatenate", staticmethod(_within(_disable_current_modes, DeviceMesh._concatenate))),
        (ShardingPropagator, "_propagate_tensor_meta_non_cached", _within(gpu.unmetered, propagate)),
        (transformers.PreTrainedModel, "from_pretrained", classmethod(_from_pretrained)),
        (transformers.utils.import_utils, "is_fake_tensor", _giving(False)),  # or it takes its paths for tracing
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # a mode belongs to its thread
        gc.disable()  # so that peaks do not depend on when it runs
        stack.callback(gc.enable)
        for owner, name, value in replacements:
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
        yield gpu
