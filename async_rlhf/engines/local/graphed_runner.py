"""The runner for a GPU, where launching a step's kernels one by one takes several times as long as running them.

Invariants:
- A graph is replayed only on the caches and the adapters that it was captured with.
- It goes when the last row leaves. Weights change or move only while the batch is empty, so it never sees that.
- Padding is token 0 at position 0 of a free slot. The next row in that slot overwrites it.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from transformers import PreTrainedModel

from async_rlhf.engines.local.adapters import AdapterMix
from async_rlhf.engines.local.cuda_graphs import CudaGraphs
from async_rlhf.engines.local.flash import FlashDecode
from async_rlhf.engines.local.runners import PackedRunner, Prefixes, PromptRows
from async_rlhf.engines.partial_completion import PartialCompletion
from async_rlhf.models.device import upload
from async_rlhf.models.vision.images import Vision

logger = logging.getLogger(__name__)

EAGER_STEPS = 2  # before a capture, which costs about as much as they do
PADDED_STEPS = 64  # that a graph runs with too much padding, before a smaller one is captured
LEAST_ROWS = 16

_Outputs = tuple[Tensor, Tensor | None]  # the logits and the routing, with their padding


@dataclass(frozen=True, slots=True)
class _StepShape:
    """What a graph is captured for."""

    mix: AdapterMix
    caches: tuple[object, ...]  # the `memory` of each
    rows: tuple[int, ...]  # in each cache, with the padding

    def holds(self, other: "_StepShape") -> bool:
        same = self.mix is other.mix and self.caches == other.caches
        return same and all(own >= needed for own, needed in zip(self.rows, other.rows, strict=True))


@dataclass(frozen=True, slots=True)
class _Graph:
    """A captured step, with the tensor that it reads its inputs from."""

    shape: _StepShape
    inputs: Tensor
    replay: Callable[[], _Outputs]


@dataclass(frozen=True, slots=True)
class _StepOutputs:
    """A step's outputs, and each row's index in them."""

    outputs: _Outputs
    indices: dict[PartialCompletion, int]


class GraphedRunner(PackedRunner):
    """A `PackedRunner` that pads the steps which admit nothing to fixed shapes, and replays them as a CUDA graph."""

    def __init__(self, model: PreTrainedModel, device: torch.device, vision: Vision | None, graphs: CudaGraphs) -> None:
        super().__init__(model, device, vision)
        self.on_trial = False  # then a step that cannot be captured raises
        self._graphs = graphs
        self._graph: _Graph | None = None
        self._wanted: _StepShape | None = None
        self._waited = 0  # steps of that shape
        self._failed = False  # a capture, since the batch was last empty
        self._ahead: _StepOutputs | None = None

    def step(self, admitted: Sequence[PromptRows], cache_tokens: int, prefixes: Prefixes) -> Tensor:
        ahead, self._ahead = self._ahead, None
        if admitted or self._failed:
            return super().step(admitted, cache_tokens, prefixes)
        self._reserve(cache_tokens)
        computed = ahead or self._compute(self._upload([row.tokens[-1] for row in self.rows]), -1)
        indices = self._upload([computed.indices[row] for row in self.rows])
        logits, experts = computed.outputs
        self.experts = None if experts is None else experts.index_select(0, indices)
        return logits.index_select(0, indices)

    def look_ahead(self, tokens: Tensor) -> None:
        # With adapters, a row's last token could leave a NaN in its slot that nobody would notice.
        if not (self._graph and self._graph.shape.holds(self._shape()) and self._mix.numbers.keys() == {None}):
            return
        if all(len(row.tokens) < slots.cache.positions for slots in self._classes.values() for row in slots.rows):
            self._ahead = self._compute(tokens, 0)

    def drop(self, rows: set[PartialCompletion]) -> None:
        super().drop(rows)
        if self._graph and self._graph.shape.mix is not self._mix:
            self._graph = None  # or it would keep an idle adapter on the device
        if self._wanted and self._wanted.mix is not self._mix:
            self._wanted = None
        if not self.rows:
            self._graph, self._ahead, self._failed = None, None, False
            self._graphs.release()

    def _upload(self, numbers: ArrayLike) -> Tensor:
        return upload(torch.from_numpy(np.asarray(numbers, np.int64)), self._device)

    def _shape(self) -> _StepShape:
        classes = self._classes.values()
        return _StepShape(
            self._mix,
            tuple(slots.cache.memory for slots in classes),
            tuple(min(_padded(len(slots.rows)), slots.cache.slots) for slots in classes),
        )

    def _compute(self, tokens: Tensor, offset: int) -> _StepOutputs:
        """Compute a token for each row, whose position is the row's length plus `offset`."""
        if self._mix.numbers.keys() != (owners := {row.adapter for row in self.rows}):
            self._mix = AdapterMix(owners)
        shape = self._shape()
        graph = self._graph_for(shape)
        shape = graph.shape if graph else shape
        starts = accumulate(shape.rows, initial=0)
        indices = [
            index
            for slots, start in zip(self._classes.values(), starts, strict=False)
            for index in range(start, start + len(slots.rows))
        ]
        host = np.zeros((4, sum(shape.rows)), np.int64)
        host[1:, indices] = (
            [len(row.tokens) + offset for row in self.rows],
            [row.position_shift for row in self.rows],
            [self._mix.numbers[row.adapter] for row in self.rows],
        )
        inputs = self._upload(host)
        inputs[0].index_copy_(0, self._upload(indices), tokens)
        if graph:
            graph.inputs.copy_(inputs)
            outputs = graph.replay()
        else:
            step = partial(self._fixed_step, shape, inputs)
            outputs = self._graphs.check(step) if self.on_trial and self._waited == EAGER_STEPS else step()
        return _StepOutputs(outputs, dict(zip(self.rows, indices, strict=True)))

    def _graph_for(self, shape: _StepShape) -> _Graph | None:
        """The graph to replay for this shape. A new one is captured once the shape has lasted."""
        if self._graph and not self._graph.shape.holds(shape):
            self._graph = None
        self._wanted, self._waited = shape, self._waited + 1 if shape == self._wanted else 1
        if self._graph and self._graph.shape != shape and self._waited > PADDED_STEPS:
            self._graph = None
        if not self._graph and self._waited > EAGER_STEPS:
            self._graph = self._capture(shape)
        return self._graph

    def _capture(self, shape: _StepShape) -> _Graph | None:
        inputs = torch.zeros(4, sum(shape.rows), dtype=torch.int64, device=self._device)
        try:
            return _Graph(shape, inputs, self._graphs.capture(partial(self._fixed_step, shape, inputs)))
        except RuntimeError as error:  # memory ran out, or another thread waited for the whole device
            if self.on_trial:
                raise
            logger.warning("This batch decodes slowly, because its CUDA graph could not be captured: %s", error)
            self._failed = True
            return None

    def _fixed_step(self, shape: _StepShape, inputs: Tensor) -> _Outputs:
        """A forward of the rows and their padding. All that differs between steps of one shape is in `inputs`."""
        tokens, positions, shifts, owners = inputs
        spans = [slice(*span) for span in pairwise(accumulate(shape.rows, initial=0))]
        parts = [
            FlashDecode(span, slots.cache, positions[span], slots.cache.positions)
            for slots, span in zip(self._classes.values(), spans, strict=True)
        ]
        kept = torch.arange(len(tokens), device=self._device)
        adapted = shape.mix.applied(owners, kept)
        logits = self._forward(tokens[None], (positions + shifts)[None], kept, parts, [], adapted)
        experts, self._recorder.last = self._recorder.last, None  # which would keep the graph's memory
        return logits, experts


def _padded(rows: int) -> int:
    """Up to about 128 rows a step's time goes into reading the weights, so padding costs little."""
    return max(1 << (rows - 1).bit_length(), LEAST_ROWS) if rows <= 128 else -(-rows // 64) * 64
