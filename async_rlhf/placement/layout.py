"""Lays out groups of devices from the placement options and a machine. Nothing later reads the colocation flags."""

import logging
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal

from async_rlhf.errors import PlacementError
from async_rlhf.options.tree import Options
from async_rlhf.placement.groups import (
    ENGINE_ROLES,
    GroupLayout,
    agreed_size,
    arrange,
    check_inline,
    layer_size,
    share_devices,
    size_step,
    smallest_actor,
)
from async_rlhf.placement.machine import Machine
from async_rlhf.placement.parallelism import Parallelism

logger = logging.getLogger(__name__)

_NO_GPU = "--cluster.device is cuda, but no GPU is visible. Check CUDA_VISIBLE_DEVICES, or use --cluster.device cpu."


@dataclass(frozen=True)
class Layout:
    """A run's groups of devices, and its engines."""

    groups: tuple[GroupLayout, ...]
    gpu: bool
    engine: Literal["transformers", "vllm"]
    engines: int  # for rollouts; 0 if the run samples nothing itself
    serving_engines: int = 0  # of a live run

    def group_of(self, role: str) -> GroupLayout:
        """Raises KeyError for a role that this run does not need."""
        return {role: group for group in self.groups for role in group.roles}[role]


def plan_layout(config: Options, machine: Machine, *, dry_run: bool = False) -> Layout:
    """The layout, with the sizes that are left out fitted to the machine. Given sizes are checked on reservation.

    A dry run for GPUs on a machine that has none gets the smallest layout.
    """
    nodes = sorted((gpus for gpus in machine.gpus_per_node if gpus), reverse=True)
    gpu = config.cluster.device == "cuda" or (config.cluster.device == "auto" and bool(nodes))
    if machine.inline:
        check_inline(config)
        if gpu and not nodes and not dry_run:
            raise PlacementError(_NO_GPU)
        groups = arrange(config, (1,), inline=True)
    elif gpu and (nodes or not dry_run):
        groups = _fit(config, nodes)
    else:
        groups = arrange(config, smallest_actor(config))

    devices = [sum(group.size for group in groups if role in group.roles) for role in ENGINE_ROLES]
    if any(devices) and (config.rollout.engine == "vllm" or (config.rollout.engine == "auto" and gpu)):
        return Layout(groups, gpu, "vllm", *(size // config.vllm.tensor_parallel_size for size in devices))
    # The transformers engine cannot span devices, so a script written for vLLM gets an engine on each.
    groups = tuple(group if group.spread else replace(group, bundles=(1,) * group.size) for group in groups)
    return Layout(groups, gpu, "transformers", *devices)


def check_gpus(config: Options, machine: Machine) -> None:
    """Refuse a run that needs GPUs which torch cannot use. If other nodes can hold the run, only warn."""
    if not machine.gpu_faults:
        return
    usable, nodes_by_cause = list(machine.gpus_per_node), defaultdict(list)
    for fault in machine.gpu_faults:
        nodes_by_cause[fault.cause].append(fault.node)
        if fault.gpus:
            usable.remove(fault.gpus)
    causes = "\n".join(f"On {', '.join(nodes)}: {cause}" for cause, nodes in nodes_by_cause.items())
    if not (usable and fits(plan_layout(config, machine).groups, usable)):
        raise PlacementError(f"{causes}\nTo train on CPUs instead, pass --cluster.device cpu.")
    logger.warning("%s\nThe run will stop if Ray puts one of its workers there.", causes)


def _fit(config: Options, nodes: list[int]) -> tuple[GroupLayout, ...]:
    """Make the actor, and with it every role without a size, as large as these nodes allow."""
    shared = share_devices(config)
    node_count, per_node = agreed_size(config, shared[0])
    smallest = arrange(config, smallest_actor(config))
    if per_node:
        return smallest
    if not nodes:
        raise PlacementError(_NO_GPU)

    step = size_step(config)
    counts = [node_count] if node_count else range(1, len(nodes) + 1)
    shapes = [(gpus,) * count for count in counts for gpus in range(step, nodes[0] + 1, step)]
    if len(shared) == 1 and not node_count:
        shapes.append(tuple(gpus - gpus % step for gpus in nodes if gpus >= step))  # nodes may differ
    if config.kind.counted_engines in shared[0] and config.vllm.num_engines:
        shapes = [shape for shape in shapes if sum(shape) == smallest[0].size]
    else:  # a size that the user has fixed may suit a dense model, and is checked once the model is known
        shapes = [shape for shape in shapes if sum(shape) % layer_size(config) == 0]

    def worth(shape: tuple[int, ...]) -> tuple[int, ...]:
        """The split that was asked for comes first, since without it a long sample may fit nowhere."""
        return -Parallelism.of(config, sum(shape)).sequence, -sum(shape), len(shape)

    for shape in sorted(filter(None, shapes), key=worth):
        if fits(groups := arrange(config, shape), nodes):
            return groups

    asked = ", ".join(f"{group.size} for {group.name}" for group in smallest)
    remedies = ["Use more GPUs or smaller sizes"]
    ahead = config.kind.engines_run_ahead
    if any(group.spread for group in smallest[1:]) or (len(shared) > 1 and not ahead):
        remedies.append("let the roles share with --train.colocate_all")
    if ahead:
        remedies.append("leave out --train.async_enable, which keeps the engines apart")
    raise PlacementError(
        f"This layout needs at least {sum(group.size for group in smallest)} GPUs ({asked}), "
        f"and the GPUs per node are {', '.join(map(str, nodes))}. {', or '.join(remedies)}."
    )


def fits(groups: tuple[GroupLayout, ...], nodes: list[int]) -> bool:
    """Whether the groups can be packed onto nodes with these numbers of GPUs, widest bundles first."""
    free = list(nodes)
    for group in sorted(groups, key=lambda group: -max(group.bundles)):
        taken: set[int] = set()
        for bundle in group.bundles:
            roomy = [node for node, gpus in enumerate(free) if gpus >= bundle and node not in taken]
            if not roomy:
                return False
            node = max(roomy, key=free.__getitem__)
            free[node] -= bundle
            if group.spread:
                taken.add(node)
    return True
