"""The tensors in a model's files. Each is read when it is wanted, and a quantised one is then dequantised."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from async_rlhf.model_files import open_tensors, weight_files

if TYPE_CHECKING:
    from async_rlhf.models.io.formats import ModelFiles


@dataclass(frozen=True, slots=True)
class _Computed:
    """A tensor that is computed when it is indexed, which is how transformers reads a slice of safetensors."""

    compute: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        return self.compute()[index]


@dataclass(frozen=True, slots=True)
class StoredFloat32:
    """The tensors that a model's files hold in float32."""

    names: frozenset[str]
    mostly: bool  # they are most of the model, and not exceptions such as routers and decay rates

    @classmethod
    def of(cls, tensors: Mapping[str, Any]) -> StoredFloat32:
        plain = {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, _Computed)}
        sizes = {name: math.prod(t.shape if isinstance(t, Tensor) else t.get_shape()) for name, t in plain.items()}
        names = frozenset(
            name
            for name, tensor in plain.items()
            if (tensor.dtype == torch.float32 if isinstance(tensor, Tensor) else tensor.get_dtype() == "F32")
        )
        return cls(names, len(plain) == len(tensors) and 2 * sum(map(sizes.__getitem__, names)) > sum(sizes.values()))


def stored_tensors(files: ModelFiles, dtype: torch.dtype) -> dict[str, Any]:
    """The tensors of the base model, as an unquantised checkpoint would hold them. Quantised ones become `dtype`."""
    tensors = open_tensors(weight_files(files.base_path))
    if files.quantization == "fp8":
        for name in list(tensors):
            if name.endswith("activation_scale"):
                del tensors[name]
            elif (weight := name.removesuffix("_scale_inv")) != name and weight in tensors:
                tensors[weight] = _Computed(partial(_fp8, tensors[weight], tensors.pop(name), files.fp8_block, dtype))
    elif files.quantization == "mxfp4":
        for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
            if f"{name}_scales" in tensors:
                packed = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
                tensors[name] = _Computed(partial(_mxfp4, *packed, dtype))
    if unscaled := next((name for name, tensor in tensors.items() if _is_quantised(name, tensor)), None):
        raise files.refuse(
            f"stores {unscaled} in 8 bits, with a scale that is missing or in a layout that is not dequantised here. "
            "Name the model's unquantised release."
        )
    return tensors


def _is_quantised(name: str, tensor: Any) -> bool:
    """Whether a weight is in 8 bits. transformers would take it as it is, if the config describes no scheme."""
    dtype = tensor.get_dtype() if hasattr(tensor, "get_dtype") else ""
    return dtype.startswith("F8") or (dtype in ("I8", "U8") and name.endswith(".weight"))


def _fp8(weight: Any, scales: Any, block: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Dequantise an fp8 weight. transformers takes the blocks' size from their number, which fails for short ones."""
    weight, scales = weight[...].float(), scales[...]
    scales = (scales - 127.0).exp2() if scales.dtype == torch.uint8 else scales.float()  # bytes are exponents
    if scales.dim() == weight.dim():
        for axis, size in zip((-2, -1), block, strict=False):
            scales = scales.repeat_interleave(size, axis).narrow(axis, 0, weight.shape[axis])
    return weight.mul_(scales).to(dtype)


def _mxfp4(blocks: Any, scales: Any, dtype: torch.dtype) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(blocks[...], scales[...], dtype=dtype)
