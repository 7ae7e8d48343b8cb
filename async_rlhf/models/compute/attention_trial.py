"""Tries an attention kernel against the definition of attention, before a model is trusted to it."""

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from async_rlhf.models.compute.attention_kernels import Scoring, attend_at_once
from async_rlhf.models.compute.pack import Pack
from async_rlhf.models.compute.packing import ModelInput

logger = logging.getLogger(__name__)

KERNEL_TOLERANCE = 0.03  # of the norm; rounding to bf16 costs about 0.003, and a wrong mask or scale over 0.1
# Tokens of an image. torch picks a kernel by the longest segment's queries: on an H100, past 128, it may be cuDNN's.
SHORT_IMAGE, LONG_IMAGE = 60, 140


class Heads(NamedTuple):
    """The shape and the type of a layer's attention heads, which decide what code the flash kernel runs."""

    queries: int
    keys: int
    width: int
    dtype: torch.dtype
    device: torch.device
    sinks: bool = False
    two_way: bool = False


@functools.cache
def kernel_fault(heads: Heads) -> str | None:
    """Why the flash kernel must not be used. It is tried once, in the first forward that has such heads."""
    try:
        error = attention_error(attend_at_once, heads)
        fault = None if error < KERNEL_TOLERANCE else f"it is off by {error:.0%} in a trial"
    except torch.OutOfMemoryError:
        raise
    except (ImportError, RuntimeError, TypeError, ValueError, AttributeError) as refusal:
        fault = f"{type(refusal).__name__}: {refusal}"
    if fault:
        logger.warning("Attention does without torch's flash kernel for packs, which is slower: %s", fault)
    return fault


def attention_error(attention: Callable[..., Tensor], heads: Heads) -> float:
    """The largest relative error in the trial packs' outputs and gradients, against the definition in float32."""
    images = (SHORT_IMAGE, LONG_IMAGE) if heads.two_way else (SHORT_IMAGE,)
    return max(_error_in(_trial_pack(image, heads.device), attention, heads) for image in images)


def _trial_pack(image: int, device: torch.device) -> Pack:
    """A lone row, and a trunk that is longer than a kernel's block. Its branches fork again, and make several parts."""
    trunk = np.arange(image + 90)
    forks = range(len(trunk) - 20, len(trunk) + 1, 5)
    rows = [ModelInput.of_last_token(trunk[:fork], rest) for fork in forks for rest in ([0, 1, 1], [0, 2, 2])]
    pack = Pack([ModelInput.of_last_token(trunk[1:22]), *rows], device)
    pack.blocks = [(pack.indices[0][:15], 9), (pack.indices[1][: image + 40], image)]  # as if they were images
    return pack


def _error_in(pack: Pack, attention: Callable[..., Tensor], heads: Heads) -> float:
    random = torch.Generator().manual_seed(0)
    *states, weights = (
        torch.randn(1, count, pack.size, heads.width, generator=random).to(heads.dtype)
        for count in (heads.queries, heads.keys, heads.keys, heads.queries)
    )
    if heads.sinks:
        states.append(torch.linspace(2, 5, heads.queries).to(heads.dtype))
    scale = 1.5 * heads.width**-0.5  # not the default, which would hide a scale that is ignored

    def results(function: Callable[..., Tensor], window: int | None, where: Any) -> list[Tensor]:
        inputs = [state.to(where, copy=True).requires_grad_() for state in states]
        scoring = Scoring(scale, window, two_way=heads.two_way, sinks=inputs[3] if heads.sinks else None)
        output = function(*inputs[:3], pack, scoring)
        gradients = torch.autograd.grad(output, inputs, weights.transpose(1, 2).contiguous().to(output))
        return [result.detach().float().cpu() for result in (output, *gradients)]

    errors = []
    # A block that is recomputed around this must not count the trial's tensors among its own.
    apart = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with apart, torch.enable_grad(), torch.autocast(heads.device.type, enabled=False):
        for window in (None, 5):
            actual = results(attention, window, heads.device)
            expected = results(attend_by_definition, window, torch.float32)
            errors += [(ours - plain).norm() / plain.norm() for ours, plain in zip(actual, expected, strict=True)]
    return float(torch.stack(errors).nan_to_num(torch.inf).max())


def attend_by_definition(q: Tensor, k: Tensor, v: Tensor, pack: Pack, scoring: Scoring) -> Tensor:
    """Plain attention, with a mask over the whole pack."""
    visible, positions = torch.zeros(pack.size, pack.size, dtype=torch.bool), torch.zeros(pack.size, dtype=torch.long)
    for indices in map(torch.from_numpy, pack.indices):
        positions[indices] = torch.arange(len(indices))
        visible[indices[:, None], indices] = torch.ones(len(indices), len(indices), dtype=torch.bool).tril()
    for seen, own in pack.blocks if scoring.two_way else ():
        visible[np.ix_(seen[-own:], seen)] = True
    if scoring.window:
        visible &= positions[:, None] - positions < scoring.window
    if scoring.chunk:
        visible &= positions[:, None] // scoring.chunk == positions // scoring.chunk
    k, v = (states.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for states in (k, v))
    scores = (q @ k.mT * scoring.scale).masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if scoring.sinks is not None:
        total = total.logaddexp(scoring.sinks[:, None, None])
    return ((scores - total).exp() @ v).transpose(1, 2)
