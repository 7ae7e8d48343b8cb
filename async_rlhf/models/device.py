"""The one place where the device type picks the backend, the dtype, the kernels and the token budget."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from async_rlhf.config import Config


@dataclass(frozen=True, slots=True)
class Device:
    torch: torch.device
    compute_dtype: torch.dtype

    @classmethod
    def detect(cls, config: Config, gpu: bool) -> Device:
        """A GPU worker sees exactly one GPU. A CPU always computes in float32."""
        if not gpu:
            return cls(torch.device("cpu"), torch.float32)
        return cls(torch.device("cuda", 0), torch.float16 if config.ds.param_dtype == "fp16" else torch.bfloat16)

    @property
    def is_gpu(self) -> bool:
        return self.torch.type == "cuda"

    @property
    def backend(self) -> str:
        return "nccl" if self.is_gpu else "gloo"

    @property
    def token_budget(self) -> int:
        """Tokens per micro-batch, unless the options say otherwise."""
        return 16192 if self.is_gpu else 1024

    def autocast(self) -> AbstractContextManager[object]:
        """Compute in `compute_dtype`, whatever the dtype of the weights."""
        return torch.autocast(self.torch.type, self.compute_dtype, enabled=self.compute_dtype != torch.float32)

    def empty_cache(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
