"""An estimate of the memory that each device needs, when every sample is as long as it may be.

A group's peak is that of its largest lease: one role at work, beside what the others leave on the device.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from async_rlhf.config import Config
from async_rlhf.placement.budget import engine_share
from async_rlhf.placement.groups import GroupLayout, sized_roles
from async_rlhf.placement.layout import Layout
from async_rlhf.placement.plan.roles import RoleMemory, compute_width
from async_rlhf.placement.plan.shapes import Shape

GIB = 1 << 30
# Allowances per process. Without NCCL or vLLM, a process on an H100 takes 0.9 GiB beside its tensors.
CUDA_PROCESS = 1.5 * GIB  # a CUDA context with NCCL's buffers and, for a sleeping vLLM, its graphs
CPU_PROCESS = 0.6 * GIB  # Python with torch and transformers
VLLM_WORK = 2 * GIB  # its activations, at the least
LOCAL_CACHE = 4 * GIB  # the transformers engine's, which takes less if it finds less
LOCAL_GRAPH = GIB // 4  # its CUDA graphs' activations and workspace
MARGIN = 1.02  # on a model's tensors, for the small ones that are not counted


@dataclass(frozen=True)
class LeaseMemory:
    """The bytes on one device while `role` does `work`: scoring, update, generation or sync."""

    role: str
    work: str
    tensors: float  # of the models and the engine
    allowance: float  # for processes, and for an engine that is loading weights

    @property
    def bytes(self) -> float:
        return self.tensors + self.allowance


@dataclass(frozen=True)
class MemoryModel:
    """The memory estimate for one run on one layout."""

    config: Config
    layout: Layout
    shapes: Mapping[str, Shape | None]
    gpu_memory: int | None

    def peak(self, group: GroupLayout) -> LeaseMemory | None:
        """The largest lease, or None when the shape of one of the group's models is unknown."""
        return max(self.leases(group), key=lambda lease: lease.bytes, default=None)

    def leases(self, group: GroupLayout) -> Iterator[LeaseMemory]:
        if not all(self.shapes[role] for role in group.roles):
            return
        models, engines = self.models(group), group.engine_roles
        generates = bool(engines)
        processes = bool(models) + sum(
            role == "serve" or not models or self.layout.engine == "vllm" for role in engines
        )
        base = processes * (CUDA_PROCESS if self.layout.gpu else CPU_PROCESS)
        idle_models = MARGIN * sum(model.idle for model in models)
        idle = idle_models + sum(self.idle_engine(group, role) for role in engines)

        def optimizer(model: RoleMemory) -> float:
            """Its state on the device between updates. Only a colocated engine is sure to have offloaded it."""
            return 0 if model.offloads and generates else model.optimizer_on_device

        for model in models:
            others = idle - MARGIN * model.idle
            yield LeaseMemory(model.role, "scoring", others + MARGIN * (model.scoring() + optimizer(model)), base)
            if model.trains:
                yield LeaseMemory(model.role, "update", others + MARGIN * model.update(), base)
        for role in engines:
            others = idle - self.idle_engine(group, role)
            yield LeaseMemory(role, "generation", others + self._working_engine(group, role), base)

        if not self.layout.serving_engines and (self._shares_model(group) or not self.layout.engines):
            return
        loading = self._loading(group) if generates else 0
        if "actor" in group.roles:
            actor = models[0]
            sending = MARGIN * (actor.sending() + optimizer(actor) - actor.idle)
            # An engine that sleeps wakes with its weights, and without its cache.
            woken = sum(max(self.engine_weights(group, role), self.idle_engine(group, role)) for role in engines)
            yield LeaseMemory("actor", "sync", idle_models + sending + woken, base + loading)
        elif generates:
            yield LeaseMemory(engines[0], "sync", self._working_engine(group, engines[0]), base + loading)

    def models(self, group: GroupLayout) -> list[RoleMemory]:
        """The group's roles that have a model of their own, the actor first."""
        return [
            RoleMemory(self.config, role, shape, group.size, self.layout.gpu)
            for role in group.roles
            if role in sized_roles(self.config) and (shape := self.shapes[role])
        ]

    def engine_fits(self) -> bool:
        """Whether vLLM's share of a GPU holds the weights and one sequence."""
        if not (self.shapes["rollout"] and self.gpu_memory and self.layout.gpu and self.layout.engine == "vllm"):
            return True
        group = self.engine_group
        share = engine_share(self.config, len(group.roles) > 1)
        return self._working_engine(group, group.engine_roles[0]) <= self.gpu_memory * share

    @property
    def engine_group(self) -> GroupLayout:
        """Of two groups with engines, the one that leaves them less room."""
        return next(group for group in self.layout.groups if group.engine_roles)

    def engine_weights(self, group: GroupLayout, role: str = "rollout") -> float:
        if role == "rollout" and self._shares_model(group):
            return 0
        if self.layout.engine == "vllm":
            tower = self._policy.vision.parameters if self.config.data.max_images_per_prompt else 0
            return self._width * (self._policy.text_parameters + tower) / self.config.vllm.tensor_parallel_size
        return self._width * self._policy.parameters

    def idle_engine(self, group: GroupLayout, role: str = "rollout") -> float:
        """What the engine keeps on its device during another role's lease."""
        if self.layout.engine == "vllm":
            return 0 if self.layout.gpu else self._working_engine(group, role)
        return 0 if self.layout.gpu and self.config.ds.enable_sleep else self.engine_weights(group, role)

    def _working_engine(self, group: GroupLayout, role: str) -> float:
        config, shape = self.config, self._policy
        length = self._width * min(config.data.max_len, shape.context or config.data.max_len)
        if self.layout.engine == "vllm":
            # It needs room for one whole sequence, and fills the rest of its share with more cache.
            cache = length * sum(block.cache_width for block in shape.blocks) / config.vllm.tensor_parallel_size
            share = (self.gpu_memory or 0) * engine_share(config, len(group.roles) > 1) if self.layout.gpu else 0
            return max(self.engine_weights(group, role) + cache + VLLM_WORK, share)
        sequences = config.rollout.max_sequences
        if role == "rollout":
            sequences = min(math.ceil(config.kind.samples_per_step / self.layout.engines), sequences)
        cache = length * sum(block.key_value_width for block in shape.blocks)
        cache *= 1 if self.layout.gpu else (4 / self._width + 1) / 2  # a CPU keeps keys in float32
        shared = role == "rollout" and self._shares_model(group)
        weights = self.models(group)[0].unpacked if shared else self.engine_weights(group, role)
        # On a GPU, a step's logits are the graph's, a copy, and probabilities in float32.
        step = LOCAL_GRAPH + sequences * shape.vocabulary * (2 * self._width + 4) if self.layout.gpu else 0
        return weights + min(sequences * cache, max(LOCAL_CACHE, cache)) + step

    def _loading(self, group: GroupLayout) -> float:
        """What an engine needs to take weights: a bucket, and in vLLM a layer, both whole and as its own part."""
        if self.layout.engine != "vllm" and "actor" in group.roles and "serve" not in group.roles:
            return 0  # it reads the actor's tensors where they are
        shape = self._policy
        layer = self._width * max(shape.largest_tensor, *(block.expert_parameters for block in shape.blocks))
        bucket = min(self.config.rollout.sync_bucket_mb * 2**20, self._width * shape.parameters)
        if self.layout.engine != "vllm":
            return max(bucket, layer)
        return bucket + layer * (1 + 1 / self.config.vllm.tensor_parallel_size)

    def _shares_model(self, group: GroupLayout) -> bool:
        """Whether the engine decodes with the actor's own weights."""
        together = group.size == 1 and {"actor", "rollout"} <= set(group.roles)
        return together and self.layout.engine != "vllm" and (self.config.uses_lora or self._width == 4)

    @property
    def _policy(self) -> Shape:
        assert self.shapes["rollout"]
        return self.shapes["rollout"]

    @property
    def _width(self) -> int:
        return compute_width(self.config, self.layout.gpu)
