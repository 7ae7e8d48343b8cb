"""The steps of a softmax over a slice of logits. They compute in float32, whatever type the logits have.

A slice is large and each step is simple, so the time goes into passes over memory. On a GPU each step is one kernel.
"""

import math

import torch
from torch import Tensor

from async_rlhf.models.device import takes_own_kernels
from async_rlhf.models.torch_private import cuda_elementwise

_MASS = "template <typename T> T logit_mass(T z, T top) { return ::exp(z - top); }"
_BOTH = "template <typename T> void logit_masses(T z, T top, T& mass, T& by) { mass = ::exp(z - top); by = mass * z; }"
_SHARE = "template <typename T> T scaled_share(T z, T log_sum, T factor) { return ::exp(z - log_sum) * factor; }"


def masses(logits: Tensor, *, weighted: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """Three columns: the top logit, the sum of exp(logit - top), and if `weighted` the sum of that times the logit."""
    if not takes_own_kernels(logits):
        logits = logits.float()
        top = logits.amax(1, keepdim=True)
        mass = _exp_(logits - top)
        return top, _sum(mass), _sum(mass.mul_(logits)) if weighted else None
    top = logits.amax(1, keepdim=True).float()
    if not weighted:
        return top, _sum(cuda_elementwise(_MASS, 1)(logits, top)), None
    mass, by_logit = cuda_elementwise(_BOTH, 2)(logits, top)
    return top, _sum(mass), _sum(by_logit)


def scaled_shares(logits: Tensor, log_sum: Tensor, factor: Tensor) -> Tensor:
    """exp(logits - log_sum) * factor. It may overwrite the logits."""
    if takes_own_kernels(logits):
        return cuda_elementwise(_SHARE, 1)(logits, log_sum, factor)
    return _exp_(logits.float().sub_(log_sum)).mul_(factor)


def _sum(x: Tensor) -> Tensor:
    return torch.sum(x, 1, keepdim=True)


def _exp_(x: Tensor) -> Tensor:
    """On a CPU torch leaves `exp` to MKL, which can take three times as long as torch's own power of 2."""
    return x.mul_(1 / math.log(2)).exp2_() if x.is_cpu else x.exp_()
