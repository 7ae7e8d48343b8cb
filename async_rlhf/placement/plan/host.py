"""An estimate of the host memory that the fullest node needs."""

import math
from collections import Counter
from collections.abc import Iterator

from async_rlhf.placement.groups import GroupLayout
from async_rlhf.placement.machine import Machine
from async_rlhf.placement.plan.memory import GIB, MARGIN, MemoryModel
from async_rlhf.routing import expert_dtype

# What takes it, in the plan's words.
WORKERS, WAITING, OPTIMIZER = "the workers", "roles that wait", "the optimizer's state"
ENGINES, CHECKPOINT, LOADING = "sleeping engines", "a checkpoint's copy", "loading the models"
ROUTING = "the samples' experts"

# Allowances per GPU. Neither has been measured beside one.
MODEL_PROCESS = 3 * GIB  # Python with torch, transformers and CUDA's libraries
VLLM_PROCESSES = 5 * GIB  # its front end and its core

Needs = dict[str, float]


def node_needs(model: MemoryModel, machine: Machine, *, saving: bool = False) -> Needs | None:
    """Bytes by cause, largest first. None when the shape of a model is unknown.

    A checkpoint that can be skipped counts only with `saving`.
    """
    groups = model.layout.groups
    if not all(model.peak(group) for group in groups):
        return None
    # Ray chooses the nodes, so the hungriest devices that can share one are taken to do so.
    devices = [needs for group in groups for needs in [device_needs(model, group, saving)] * per_node(model, group)]
    devices.sort(key=lambda needs: -sum(needs.values()))
    if model.layout.gpu:
        devices = devices[: max(*machine.gpus_per_node, *(max(group.bundles) for group in groups), 1)]
    total: Counter[str] = Counter()
    for needs in devices:
        total.update(needs)
    return {cause: size for cause, size in total.most_common() if size}


def device_needs(model: MemoryModel, group: GroupLayout, saving: bool = False) -> Needs:
    """The host memory that goes with one device of a group, whose shapes must be known."""
    needs = dict(_beside_gpu(model, group) if model.layout.gpu else _on_cpu(model, group))
    config, models = model.config, model.models(group)
    if "actor" in group.roles:
        needs[ROUTING] = _routing(model) / per_node(model, group)
    saves = (saving or config.ckpt.save_steps > 0 or config.eval.interval > 0) and not config.ckpt.disable_ds
    copy = MARGIN * sum(role.trained_weights + role.optimizer for role in models) if saves else 0
    # On a CPU, what is loaded becomes the model.
    loading = MARGIN * max((role.loading for role in models), default=0) if model.layout.gpu else 0
    return needs | ({CHECKPOINT: copy} if copy > loading else {LOADING: loading})


def _routing(model: MemoryModel) -> float:
    """What routing replay keeps on a node: a step's samples as they came, were prepared and are shared."""
    config, shape = model.config, model.shapes["actor"]
    if not (shape and config.replays_routing and (experts := max(block.experts for block in shape.blocks))):
        return 0
    token = len(shape.blocks) * max(block.routes for block in shape.blocks) * expert_dtype(experts).itemsize
    return (3 + config.staleness) * config.kind.samples_per_step * config.data.max_len * token


def _on_cpu(model: MemoryModel, group: GroupLayout) -> Iterator[tuple[str, float]]:
    yield WORKERS, max(lease.bytes for lease in model.leases(group))


def _beside_gpu(model: MemoryModel, group: GroupLayout) -> Iterator[tuple[str, float]]:
    models, engines = model.models(group), group.engine_roles
    vllm, shared = model.layout.engine == "vllm", len(models) + len(engines) > 1
    own = [VLLM_PROCESSES if vllm else MODEL_PROCESS for role in engines if vllm or role == "serve" or not models]
    yield WORKERS, MODEL_PROCESS * bool(models) + sum(own)
    yield OPTIMIZER, MARGIN * sum(role.optimizer - role.optimizer_on_device for role in models)
    if shared:
        yield WAITING, MARGIN * sum(role.weights + role.optimizer_on_device for role in models if role.offloads)
        yield ENGINES, sum(model.engine_weights(group, role) for role in engines if not model.idle_engine(group, role))


def per_node(model: MemoryModel, group: GroupLayout) -> int:
    """The most of a group's devices on one node."""
    if group.spread:
        return max(group.bundles)
    nodes = max(len(other.bundles) for other in model.layout.groups if other.spread)
    return group.size if model.layout.gpu else math.ceil(group.size / nodes)
