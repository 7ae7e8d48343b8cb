"""Fake tensors at the speed that a model of 80 layers needs.

Layers repeat the same operators on the same shapes. torch works out each such call once, with all of its checks, and
later ones only get outputs like the first one's.
"""

import gc

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

META = torch.device("meta")
PLAIN = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class Unusual(Exception):
    """A call that torch must see every time."""


class ReplayingMode(FakeTensorMode):
    avoid_device_init = True

    def __init__(self):
        super().__init__(allow_non_fake_inputs=True)
        self._known = {}

    def dispatch(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        try:
            key = func, _signature(args), *kwargs, _signature(list(kwargs.values()))
        except Unusual:
            return super().dispatch(func, types, args, kwargs)
        if replay := self._known.get(key):
            return replay(args)
        result = super().dispatch(func, types, args, kwargs)
        if key not in self._known:
            gc.collect(0)  # working it out leaves cycles, which would keep the arguments alive
            try:
                self._known[key] = None if torch.Tag.inplace_view in func.tags else _replay_of(result, func, args)
            except Unusual:
                self._known[key] = None
        return result


def _signature(value):
    kind = type(value)
    if kind is FakeTensor and value.constant is None:
        return value.shape, value.stride(), value.storage_offset(), value.dtype, value.fake_device
    if kind is tuple or kind is list:
        return tuple(map(_signature, value))
    if kind in PLAIN:
        return kind, value
    raise Unusual


def _replay_of(result, func, args):
    """A function that makes the same output from other arguments of the same signature."""
    if result is None:
        return lambda args: None
    if isinstance(result, tuple | list):
        kind, parts = type(result), [_replay_of(part, func, args) for part in result]
        return lambda args: kind([part(args) for part in parts])
    if type(result) is not FakeTensor or result.constant is not None:
        raise Unusual
    if args and result is args[0]:
        return lambda args: args[0]
    shape, stride, offset, dtype, device = _signature(result)
    is_view = bool(args) and type(args[0]) is FakeTensor and result.untyped_storage() is args[0].untyped_storage()
    if not is_view and (offset or func._schema.is_mutable):
        raise Unusual
    attributes = dict(vars(result))

    def replay(args):
        data = torch.empty_strided(shape, stride, dtype=dtype, device=META)
        if is_view:
            data.set_(args[0].untyped_storage(), offset, shape, stride)
        tensor = torch.Tensor._make_subclass(FakeTensor, data, dispatch_device=True, device_for_backend_keys=device)
        vars(tensor).update(attributes)
        return tensor

    return replay
