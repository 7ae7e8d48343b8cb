"""The bytes that a model role's tensors take on one device of its group."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from async_rlhf.algorithms import RoleSpec, algorithm_of
from async_rlhf.config import Config
from async_rlhf.config.environments import own_options
from async_rlhf.placement.budget import token_budget
from async_rlhf.placement.parallelism import Parallelism
from async_rlhf.placement.plan.activations import FLOAT32, MicroBatch
from async_rlhf.placement.plan.shapes import Block, Shape

# As in models/compute/head.py, models/device.py and models/compute/pack.py, which import torch.
KEPT_LOGITS = GPU_LOGIT_SLICE = 2**26
CPU_LOGIT_SLICE = 2**21
MAX_EXPANSION = 4
NF4 = 4.5 / 8  # bytes for a weight, with its share of a scale


def compute_width(config: Config, gpu: bool) -> int:
    """Bytes per number in the compute type."""
    return 2 if gpu or config.cluster.cpu_dtype == "bf16" else FLOAT32


def _has_agent(config: Config) -> bool:
    """As far as the options show. An agent that is passed from Python is not among them."""
    listed = (
        own_options(entry).get("train.agent_func_path") or entry.get("verifiers") for entry in config.environments
    )
    return bool(config.train.agent_func_path) or any(listed)


@dataclass(frozen=True)
class RoleMemory:
    """The memory of one model role on one of its devices, in bytes."""

    config: Config
    role: str
    shape: Shape
    devices: int
    gpu: bool

    # What it holds for the whole run

    @cached_property
    def _spec(self) -> RoleSpec:
        return algorithm_of(self.config).roles[self.role]

    @property
    def trains(self) -> bool:
        return self._spec.trained

    @cached_property
    def trained_weights(self) -> float:
        """The trained weights in float32. Their gradients are as large."""
        if not self.trains:
            return 0
        if self.config.uses_lora:
            return FLOAT32 * sum(map(self._adapter, self.shape.blocks)) / self._shards
        return FLOAT32 * (self._own_parameters + self._trained_tower / self._shards)

    @cached_property
    def frozen_weights(self) -> float:
        tower = (self.shape.tower_parameters - self._trained_tower) / self._shards
        if not self._frozen:
            return FLOAT32 * tower
        return (
            self.width * tower + (self.width * self._tables + sum(map(self._stored, self.shape.blocks))) / self._shards
        )

    @property
    def weights(self) -> float:
        return self.trained_weights + self.frozen_weights

    @property
    def optimizer(self) -> float:
        """The optimizer's moments, and the moving average."""
        if not self.trains:
            return 0
        states = 2 * self.trained_weights
        if getattr(self.config, self.role).optim == "muon" and not self.config.uses_lora:
            states = self.trained_weights + FLOAT32 * self._tables / self._shards  # the tables stay with AdamW
        return states + (self.trained_weights if self.role == "actor" and self.config.train.enable_ema else 0)

    @property
    def checkpoint(self) -> float:
        """The size of its checkpoint on disk, for all of its devices together."""
        whole = replace(self, devices=1)
        return whole.trained_weights + whole.optimizer

    @property
    def optimizer_on_device(self) -> float:
        return 0 if self.gpu and self.config.ds.adam_offload else self.optimizer

    @property
    def offloads(self) -> bool:
        own = not self.trains and getattr(self.config, self.role).offload
        return self.gpu and (self.config.ds.enable_sleep or own)

    @property
    def idle(self) -> float:
        """What stays on the device during another role's lease."""
        return 0 if self.offloads else self.weights + self.optimizer_on_device

    @property
    def loading(self) -> float:
        """The host memory that loading takes. A rank reads the tables, and every so many blocks."""
        width, own = self.width if self._frozen else FLOAT32, math.ceil(len(self.shape.blocks) / self.devices)
        blocks = own * self._largest(lambda block: width * block.parameters - self._saved * block.packable_parameters)
        # A matrix is read in float32 before it is packed, and fusing experts copies it.
        packing = 2 * FLOAT32 * self._largest(lambda block: block.largest_tensor) if self._packs else 0
        return width * (self._tables + self.shape.tower_parameters) + blocks + packing

    # The peak of each of its leases

    def scoring(self) -> float:
        """The peak while it scores, without the optimizer's state."""
        batch = self._micro_batch(training=False)
        in_block = self._largest(batch.forward) + self.unpacked
        work = max(in_block, 3 * batch.stream + max(self._logits(batch, 4), self._gathering))
        return self.weights + self._compute_weights + max(work, self._encoding(batch))

    def update(self) -> float:
        """The peak of an update, which may come at the head, in a block, at the embedding or in the optimizer."""
        batch, shape, sharded = self._micro_batch(training=True), self.shape, self.devices > 1
        asked = self.config.actor.gradient_checkpointing_enable
        recomputes = self._recomputes
        kept = len(shape.blocks) * batch.stream if recomputes else sum(map(batch.kept, shape.blocks))
        if self._sees and not self.config.actor.freeze_visual_encoder:
            kept += shape.vision.kept(self._image_tokens(batch), self.width, recomputes=asked)
        # Gradients come in the compute type. FSDP holds them until their block is done, and reduces a float32 copy.
        tables = 0 if self._frozen else self._tables + self._trained_tower
        head = 0 if self._frozen or self._spec.output != "log_probs" else self.width * shape.vocabulary * shape.hidden
        reducing = FLOAT32 * self._largest(self._trained_in) if sharded else 0

        def in_block(block: Block) -> float:
            activations = (batch.kept(block) if recomputes else 0) + batch.backward(block) + self.unpacked
            gathering = self._held(block) if sharded else 0
            return reducing + self.width * self._trained_in(block) + max(activations, gathering)

        at_head = kept + head + batch.norm + 5 * batch.stream + self._logits(batch, 5)
        waiting = head if sharded or not shape.head_parameters else 0  # for the embedding's gradient
        freed = 0 if recomputes else min(reducing, *map(batch.kept, shape.blocks))  # by the block that is being reduced
        at_blocks = kept - freed + waiting + self._largest(in_block)
        at_embedding = reducing + 2 * batch.stream + self.width * tables + (0 if shape.head_parameters else 2 * head)
        backward = self._compute_weights + max(self._gathering, at_head, at_blocks, at_embedding, self._encoding(batch))
        at_end = reducing + 2 * batch.stream + (self.width + FLOAT32 + FLOAT32 / self._shards) * tables * sharded
        state = self.weights + self.trained_weights + self.optimizer_on_device
        return state + max(backward, at_end, self._stepping)

    def sending(self) -> float:
        """The actor's side of the weight sync: its weights, a bucket, the tensors that fill it, and the next tensor."""
        shape = self.shape
        merging = 8 * FLOAT32 * self._largest(lambda block: block.largest_tensor) if self.config.uses_lora else 0
        bucket = min(self.config.rollout.sync_bucket_mb * 2**20, self.width * shape.parameters)
        bucket = max(bucket, self.width * shape.largest_tensor)
        return self.weights + bucket + max(2 * bucket, merging)

    def traffic(self) -> float:
        """The bytes that a device sends for one pass, in gathering, reducing and trading tokens with split experts."""
        grid, batch, blocks = self._grid, self._micro_batch(training=self.trains), self.shape.blocks
        once = self.width + (0 if self._frozen else FLOAT32)
        again = self.width if self.trains and self.config.ds.zero_stage in (None, 3) else 0  # a block, for its backward
        dense = sum(map(self._dense, blocks))
        experts = sum(map(self._whole, blocks)) - dense
        weights = (once * self._tables + (once + again) * dense) * (1 - 1 / grid.shards)
        weights += (once + again) * experts * (1 - 1 / grid.expert_shards)
        trades = 4 + 2 * self.config.actor.gradient_checkpointing_enable if self.trains else 2
        return weights + trades * batch.stream * sum(block.routes for block in blocks) * (1 - 1 / grid.experts)

    # The parts of those

    @property
    def width(self) -> int:
        return compute_width(self.config, self.gpu)

    @property
    def unpacked(self) -> float:
        """The plain weights that a block in 4 bits has while it computes."""
        return self.width * self._largest(lambda block: block.packable_parameters) if self._packs else 0

    @property
    def _packs(self) -> bool:
        return self.config.ds.load_in_4bit

    @property
    def _recomputes(self) -> bool:
        return self.config.actor.gradient_checkpointing_enable or self._packs

    @property
    def _saved(self) -> float:
        """The bytes that packing saves on one weight."""
        return self.width - NF4 if self._packs else 0

    @property
    def _frozen(self) -> bool:
        return self.config.uses_lora or not self.trains

    @property
    def _split(self) -> int:
        return self._grid.tensor

    @property
    def _shards(self) -> int:
        return self._grid.shards

    @cached_property
    def _grid(self) -> Parallelism:
        return Parallelism.of(self.config, self.devices)

    @property
    def _sees(self) -> bool:
        return bool(self.config.data.max_images_per_prompt and self.shape.vision.layers)

    @property
    def _trained_tower(self) -> int:
        trains = self._sees and not (self._frozen or self.config.actor.freeze_visual_encoder)
        return self.shape.vision.parameters if trains else 0

    def _image_tokens(self, batch: MicroBatch) -> float:
        """The most tokens that can belong to images: all that the policy does not sample."""
        sampled = 0 if _has_agent(self.config) else self.config.rollout.max_new_tokens or 0
        return batch.tokens * max(1 - sampled / batch.longest, 0)

    def _encoding(self, batch: MicroBatch) -> float:
        """The peak in the vision tower, which takes one image at a time."""
        tokens = min(self._image_tokens(batch), batch.longest)
        return 2 * batch.stream + self.shape.vision.layer(tokens, self.width) if self._sees else 0

    @property
    def _tables(self) -> int:
        """The embedding and the head, which a critic and a reward model lack."""
        return self.shape.embedding_parameters + (self.shape.head_parameters if self._spec.output == "log_probs" else 0)

    @cached_property
    def _own_parameters(self) -> float:
        return (self._tables + sum(map(self._sharded, self.shape.blocks))) / self._shards

    def _sharded(self, block: Block) -> float:
        """A block's parameters over all shards. Experts are sharded by their number, with padding."""
        padded = math.ceil(block.experts / self._shards) * self._shards / (block.experts or 1)
        return self._dense(block) + padded * block.expert_parameters

    def _whole(self, block: Block) -> float:
        """A block's parameters once they are gathered. Of split experts, a device gathers only its own."""
        return self._dense(block) + (self._sharded(block) - self._dense(block)) / self._grid.experts

    def _dense(self, block: Block) -> float:
        return (block.parameters - block.expert_parameters) / self._split

    def _stored(self, block: Block) -> float:
        """The bytes of a frozen block over all shards."""
        return self._held(block) if self._packs else self.width * self._sharded(block)

    def _held(self, block: Block) -> float:
        """The bytes of a gathered block, in the compute type or in 4 bits."""
        if self._packs:
            return self.width * block.parameters - self._saved * block.packable_parameters
        return self.width * self._whole(block)

    def _adapter(self, block: Block) -> float:
        """LoRA's parameters, if it is on every matrix."""
        return self.config.ds.lora.rank * block.adapter_width

    def _trained_in(self, block: Block) -> float:
        return self._adapter(block) if self.config.uses_lora else self._whole(block)

    def _largest(self, size: Callable[[Block], float]) -> float:
        return max(map(size, set(self.shape.blocks)))

    @property
    def _compute_weights(self) -> float:
        """The weights that it computes with, where those are not the ones that it keeps."""
        if self.devices == 1:
            masters = self.trained_weights if self._frozen else self.weights
            return 0 if self.width == FLOAT32 else masters * self.width / FLOAT32
        blocks = largest = self._largest(self._held)
        if self.config.ds.zero_stage not in (None, 3):
            blocks = sum(map(self._held, self.shape.blocks))
        tower = self.shape.tower_parameters if self._sees else 0
        return self.width * (self._tables + tower) + blocks + largest  # with the buffer of the next gather

    @property
    def _gathering(self) -> float:
        """The peak of a gather, which copies out of its buffer while the one before is still alive."""
        gathered = max(self.width * self._tables, self._largest(self._held)) if self.devices > 1 else 0
        return gathered * (1 + 1 / self._shards)

    @property
    def _stepping(self) -> float:
        """The peak of the optimizer, for one tensor. Muon needs it whole, and offloaded state visits the device."""
        tensor = FLOAT32 * (self._largest(self._adapter) if self.config.uses_lora else self.shape.largest_tensor)
        muon = getattr(self.config, self.role).optim == "muon"
        matrix = FLOAT32 * self._largest(lambda block: block.largest_tensor) if muon else 0
        return 4 * matrix + (3 * tensor / self._shards if self.optimizer_on_device == 0 else 0)

    def _logits(self, batch: MicroBatch, slices: int) -> float:
        """The head's logits. It works on slices of the vocabulary, of which `slices` are alive at once."""
        if self._spec.output != "log_probs":
            return 0
        most = slices * GPU_LOGIT_SLICE if self.gpu else KEPT_LOGITS + slices * CPU_LOGIT_SLICE
        return FLOAT32 * min(most, slices * batch.tokens * self.shape.vocabulary)

    def _micro_batch(self, *, training: bool) -> MicroBatch:
        """The largest micro-batch that can occur."""
        config, shape = self.config, self.shape
        options = config.train if training else config.rollout
        group, unit = config.kind.samples_per_row, 2 if config.paired and training else 1
        samples = config.kind.rows_per_step * group
        samples = math.ceil((min(samples, config.kind.update_size) if training else samples) / self._grid.data)
        if options.micro_batch_size and not config.train.dynamic_batch_enable:
            samples = min(samples, unit * options.micro_batch_size)
        # Each turn of an agent may start a sequence of its own.
        turns = config.agent.max_turns if _has_agent(config) else 1
        sequences = max(samples, unit) * turns if shape.packs else unit
        longest = min(config.data.max_len, shape.context or config.data.max_len)
        split = self._grid.sequence if shape.packs else 1
        budget = max(split * token_budget(config, self.gpu, scoring=not training), unit * longest)
        tokens = min(budget, sequences * longest) / split
        expansion, adapted = min(MAX_EXPANSION, sequences), config.uses_lora and self.trains
        eager = shape.eager or (shape.kind == "gpt_oss" and not self.gpu)  # only the flash kernel is fused for sinks
        layers = {"fused": not config.train.compile, "recomputed": self._recomputes}
        batch = MicroBatch(shape, tokens, longest, expansion, self.width, self._split, adapted, split, eager, **layers)
        return replace(batch, experts=self._grid.experts)
