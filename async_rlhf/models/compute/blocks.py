"""How a model's repeated layers run: compiled or not, and with their activations kept or recomputed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from async_rlhf.config import Config
from async_rlhf.errors import OptionsError
from async_rlhf.models.compute.fused import use_fused_layers
from async_rlhf.models.compute.recurrence import prepare_recurrence, recurrent_layers
from async_rlhf.models.io.loading import named_blocks
from async_rlhf.models.io.nf4 import packed_weights, unpack_in_forward
from async_rlhf.models.torch_private import compile_error
from async_rlhf.text.tokenizer import first_line

Forward = Callable[..., Any]

# All models of a process share the code of their blocks. Each needs a graph with gradients and one without, for every
# kind of layer that it has. Past its limit, which is 8, torch would stop compiling.
MOST_GRAPHS = 64


def prepare_blocks(model: PreTrainedModel, config: Config) -> None:
    """Have the blocks compiled or fused, and recomputed, as the options say. Call this before the model is sharded."""
    mixers = {block: mixer for _, block, mixer in recurrent_layers(model) if mixer is not None}
    for _, block in named_blocks(model):
        recomputed = bool(config.actor.gradient_checkpointing_enable or packed_weights(block))
        if config.train.compile:
            block.forward = partial(_compiled_for_packs, block.forward, _compile(block.forward))
        else:
            use_fused_layers(block, recomputed=recomputed)
        if block in mixers:
            prepare_recurrence(block, mixers[block])
        unpack_in_forward(block)
        # transformers' own switch needs training mode, which would turn dropout on.
        if recomputed:
            block.forward = partial(_checkpointed, block.forward)


@contextmanager
def compiling() -> Iterator[None]:
    """Surrounds the forwards and backwards of compiled blocks."""
    try:
        with torch.compiler.config.patch(recompile_limit=MOST_GRAPHS):  # type: ignore[attr-defined]
            yield
    except compile_error() as error:
        raise OptionsError(
            f"torch cannot compile this model here: {first_line(error)} It needs a C++ compiler, and on GPUs Triton. "
            "Install those, or leave out --train.compile."
        ) from error


def _compile(forward: Forward) -> Forward:
    """One graph serves packs of every length. It rounds where eager code does, so that all roles still agree."""
    return torch.compile(forward, dynamic=True, options={"emulate_precision_casts": True})


def _compiled_for_packs(eager: Forward, compiled: Forward, *args: Any, **kwargs: Any) -> Any:
    """Use the compiled forward for packs alone.

    Any other has masks and loops that would need a graph for each length.
    """
    return (compiled if "pack" in kwargs else eager)(*args, **kwargs)


def _checkpointed(forward: Forward, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The recomputation needs this forward's context, which says what experts its tokens take.
    return checkpoint(partial(copy_context().run, forward, **kwargs), *args, use_reentrant=False)
