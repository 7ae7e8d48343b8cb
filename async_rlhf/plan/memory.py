"""An estimate of the memory that each device needs, when every sample is as long as it may be.

A group's peak is that of its hungriest turn: one role at work, beside what the others leave on the device.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from async_rlhf.config import Config
from async_rlhf.config.budget import engine_share, token_budget
from async_rlhf.config.layout import GroupLayout, Layout
from async_rlhf.plan.shapes import Shape

GIB = 1 << 30
FLOAT32 = 4


@dataclass(frozen=True)
class Footprint:
    """Bytes that a role takes on each device of its group."""

    working: float
    idle: float


@dataclass(frozen=True)
class Peak:
    bytes: float
    role: str  # whose turn it is


@dataclass(frozen=True)
class MemoryModel:
    config: Config
    layout: Layout
    shapes: Mapping[str, Shape | None]
    gpu_memory: int | None

    def peak(self, group: GroupLayout) -> Peak | None:
        """None when the shape of one of the group's models is unknown."""
        footprints = {}
        for role in group.roles:
            if (shape := self.shapes[role]) is None:
                return None
            if role == "rollout":
                footprints[role] = self._engine(shape, group)
            elif role in ("actor", "critic"):
                footprints[role] = self._trained(role, shape, group)
            else:
                footprints[role] = self._frozen(role, shape, group)

        # A CUDA context with its NCCL buffers, or Python with torch and transformers.
        processes = 2 if self.layout.engine == "vllm" and "rollout" in group.roles and len(group.roles) > 1 else 1
        base = processes * (1.5 if self.layout.gpu else 0.6) * GIB + sum(each.idle for each in footprints.values())
        role = max(footprints, key=lambda role: footprints[role].working - footprints[role].idle)
        return Peak(base + footprints[role].working - footprints[role].idle, role)

    @property
    def _width(self) -> int:
        """Bytes per number in the compute type."""
        return 2 if self.layout.gpu else FLOAT32

    def _trained(self, role: str, shape: Shape, group: GroupLayout) -> Footprint:
        config, ds = self.config, self.config.ds
        parameters = shape.parameters if role == "actor" else shape.body_parameters
        trained = shape.adapter_parameters(ds.lora.rank) if config.uses_lora else parameters
        frozen = parameters if config.uses_lora else 0
        weights = (trained * FLOAT32 + frozen * self._width) / group.size
        gradients = trained * FLOAT32 / group.size
        moments = 1 if getattr(config, role).optim == "muon" else 2
        averages = 1 if role == "actor" and config.train.enable_ema else 0
        optimizer = 0 if self.layout.gpu and ds.adam_offload else gradients * (moments + averages)

        tokens = self._tokens(group, training=True)
        layer = tokens * self._layer_activations(shape)
        if config.actor.gradient_checkpointing_enable:
            activations = shape.layers * tokens * shape.hidden * self._width + 2 * layer
        else:
            activations = (shape.layers + 1) * layer
        # The logits are never whole, but the gradients of the embeddings and the head are, until they are reduced.
        tables = 0 if config.uses_lora else (parameters - shape.layers * shape.layer_parameters) * FLOAT32

        working = weights + gradients + optimizer + self._gathered(shape, group) + activations + tables
        return Footprint(working, 0 if self.layout.gpu and ds.enable_sleep else weights + optimizer)

    def _frozen(self, role: str, shape: Shape, group: GroupLayout) -> Footprint:
        config = self.config
        if role == "ref" and config.uses_lora:
            return Footprint(0, 0)
        weights = (shape.parameters if role == "ref" else shape.body_parameters) * self._width / group.size
        tokens = self._tokens(group, training=False)
        working = weights + self._gathered(shape, group) + tokens * self._layer_activations(shape)
        offloaded = self.layout.gpu and (config.ds.enable_sleep or getattr(config, role).offload)
        return Footprint(working, 0 if offloaded else weights)

    def _engine(self, shape: Shape, group: GroupLayout) -> Footprint:
        config = self.config
        weights = shape.parameters * self._width
        cache_per_sequence = 2 * shape.layers * shape.key_width * self._width * config.data.max_len
        if self.layout.engine == "vllm":
            # It needs room for one whole sequence, and fills the rest of its share with more cache.
            least = (weights + cache_per_sequence) / config.vllm.tensor_parallel_size + 2 * GIB
            share = (self.gpu_memory or 0) * engine_share(config, len(group.roles) > 1) if self.layout.gpu else 0
            return Footprint(max(least, share), 0 if self.layout.gpu else least)

        if group.size == 1 and "actor" in group.roles and (config.uses_lora or not self.layout.gpu):
            weights = 0  # it decodes with the actor's own
        samples = config.rollout.batch_size * config.rollout.n_samples_per_prompt
        sequences = min(math.ceil(samples / self.layout.engines), config.rollout.max_sequences)
        cache = min(sequences * cache_per_sequence, 4 * GIB)
        return Footprint(weights + cache, 0 if self.layout.gpu and config.ds.enable_sleep else weights)

    def engine_fits(self) -> bool:
        """Whether vLLM's share of a GPU holds the weights and one sequence."""
        shape, group = self.shapes["rollout"], self.layout.group_of("rollout")
        if not (shape and self.gpu_memory and self.layout.gpu and self.layout.engine == "vllm"):
            return True
        return self._engine(shape, group).working <= self.gpu_memory * engine_share(self.config, len(group.roles) > 1)

    def _tokens(self, group: GroupLayout, *, training: bool) -> int:
        """In the largest micro-batch."""
        config = self.config
        options = config.train if training else config.rollout
        samples = config.rollout.batch_size * config.rollout.n_samples_per_prompt
        if training:
            samples = min(samples, config.train.batch_size)
        samples = math.ceil(samples * config.ds.tensor_parallel_size / group.size)
        if options.micro_batch_size and not config.train.dynamic_batch_enable:
            samples = min(samples, options.micro_batch_size)
        budget = token_budget(config, self.layout.gpu, scoring=not training)
        return min(max(budget, config.data.max_len), samples * config.data.max_len)

    def _layer_activations(self, shape: Shape) -> float:
        """Bytes per token that one layer keeps for the backward pass."""
        split = 2 * shape.query_width + 2 * shape.key_width + 3 * shape.inner_width
        return self._width * (8 * shape.hidden + split / self.config.ds.tensor_parallel_size)

    def _gathered(self, shape: Shape, group: GroupLayout) -> float:
        """Bytes of parameters that are gathered from the shards: the embeddings, and a few layers or all."""
        if group.size == 1:  # nothing is gathered, but autocast keeps a narrow copy
            return self._width * shape.parameters if self.layout.gpu and not self.config.uses_lora else 0
        ds = self.config.ds
        layers = min(shape.layers, 3) if ds.zero_stage in (None, 3) else shape.layers
        tables = shape.parameters - shape.layers * shape.layer_parameters
        return self._width * (tables + layers * shape.layer_parameters / ds.tensor_parallel_size)
