"""Whether a run fits its devices and its nodes: how long its samples may be, and warnings with a way out."""

import math
from bisect import bisect_left
from collections.abc import Iterator

from async_rlhf.config import Config
from async_rlhf.errors import PlacementError
from async_rlhf.placement.budget import engine_share
from async_rlhf.placement.groups import GroupLayout
from async_rlhf.placement.layout import fits, plan_layout
from async_rlhf.placement.machine import Machine
from async_rlhf.placement.parallelism import Parallelism
from async_rlhf.placement.plan import host
from async_rlhf.placement.plan.advice import make_fit
from async_rlhf.placement.plan.finding import role_shapes
from async_rlhf.placement.plan.memory import LeaseMemory, MemoryModel
from async_rlhf.placement.plan.passes import with_fitting_budget
from async_rlhf.placement.plan.words import count, gibibytes, listing

USABLE = 0.97  # of a device's memory; the rest is lost to fragmentation
_SHORT = 128  # tokens

_HOST_REMEDIES = {
    host.WAITING: "GPUs of their own for the roles, without --ds.enable_sleep, --ref.offload and --reward.offload",
    host.OPTIMIZER: "leaving out --ds.adam_offload",
    host.ENGINES: "a higher --vllm.tensor_parallel_size",
    host.CHECKPOINT: "--ckpt.disable_ds with --ckpt.save_hf (such a checkpoint cannot be resumed)",
    host.LOADING: "fewer GPUs per node",
    host.ROUTING: "a lower --rollout.batch_size",
}


def fit_warnings(model: MemoryModel, machine: Machine) -> Iterator[str]:
    yield from _split_warnings(model)
    if model.layout.gpu:
        yield from _count_warnings(model, machine)
        yield from _gpu_warnings(model, machine)
        yield from _node_warnings(model, machine)
    else:
        yield from _cpu_warnings(model, machine)


def longest_in_memory(config: Config, machine: Machine, most: int) -> int:
    """The largest --data.max_len up to `most` with which the run fits its devices. Blocking.

    If not even a short one does, length is not the cause: the plan then warns of the memory at the default length.
    """

    def is_too_long(length: int) -> bool:
        options = with_fitting_budget(config.updated({"data.max_len": length}), layout, machine)
        model = MemoryModel(options, layout, role_shapes(options), machine.gpu_memory)
        if not layout.gpu:
            return bool(beyond_a_node(model, machine))
        peaks = filter(None, map(model.peak, layout.groups))
        return any(peak.bytes > USABLE * (machine.gpu_memory or math.inf) for peak in peaks)

    try:
        layout = plan_layout(config, machine)
    except PlacementError:  # the run meets it again, after it has read its rows
        return most
    if not is_too_long(most):
        return most
    lengths = range(_SHORT, most, _SHORT)
    fitting = bisect_left(lengths, True, key=is_too_long)
    return lengths[fitting - 1] if fitting else min(config.data.max_len, most)


def _split_warnings(model: MemoryModel) -> Iterator[str]:
    asked = model.config.ds.ring_attn_size
    for group in (group for group in model.layout.groups if group.spread and asked > 1):
        role, grid = group.roles[0], Parallelism.of(model.config, group.size)
        if grid.sequence < asked:
            split = f"split over {grid.sequence} only" if grid.sequence > 1 else "not split"
            yield (
                f"The {role} has {count(group.size, 'device')}, so its samples are {split}. For --ds.ring_attn_size "
                f"{asked}, give it a multiple of {asked * grid.tensor} (--{role}.num_gpus_per_node)."
            )
        elif whole := [role for role in group.roles if (shape := model.shapes[role]) and not shape.packs]:
            yield f"The {whole[0]}'s model cannot be packed, so {asked} devices each compute the same whole samples."


def _count_warnings(model: MemoryModel, machine: Machine) -> Iterator[str]:
    groups = model.layout.groups
    asked, present = sum(group.size for group in groups), sum(machine.gpus_per_node)
    if not machine.inline and not fits(groups, list(machine.gpus_per_node)):
        nodes = f" (per node: {', '.join(map(str, machine.gpus_per_node))})" if len(machine.gpus_per_node) > 1 else ""
        yield f"This layout needs {count(asked, 'GPU')} as shown above, and finds {present or 'none'} here{nodes}."
    elif asked < present:
        yield f"The run uses {asked} of {present} GPUs. --actor.num_gpus_per_node and the other sizes change that."


def _gpu_warnings(model: MemoryModel, machine: Machine) -> Iterator[str]:
    layout, memory = model.layout, machine.gpu_memory
    if not memory:
        return
    if not model.engine_fits():
        share = engine_share(model.config, len(model.engine_group.roles) > 1)
        yield (
            f"The model will not fit in vLLM's share of a GPU, {share:g} of {gibibytes(memory)}. "
            f"Raise --vllm.tensor_parallel_size or --vllm.gpu_memory_utilization.{_sharing_4_bits(model)}"
        )
    for group in layout.groups:
        vllm_alone = not group.spread and layout.engine == "vllm"
        if vllm_alone and not model.engine_fits():
            continue
        available = memory if vllm_alone else USABLE * memory  # vLLM takes its share in a few large pieces
        if (peak := model.peak(group)) and peak.bytes > available:
            what = "weight sync" if peak.work == "sync" else peak.role
            usable = f", of which {gibibytes(available)} can be counted on" if peak.bytes <= memory else ""
            yield (
                f"The {what} will probably not fit: it needs about {gibibytes(peak.bytes)} of each GPU's "
                f"{gibibytes(memory)}{usable}. {_way_out(model, machine, group, available)}"
            )


def _node_warnings(model: MemoryModel, machine: Machine) -> Iterator[str]:
    if (needs := beyond_a_node(model, machine)) and machine.memory:
        causes = listing(f"{gibibytes(size)} for {cause}" for cause, size in needs.items())
        remedies = [_HOST_REMEDIES[cause] for cause in needs if cause in _HOST_REMEDIES]
        remedies += ["more nodes (--actor.num_nodes)", *_lora(model)]
        yield (
            f"Host memory will probably run out: a node needs up to {gibibytes(sum(needs.values()))}, and the smallest "
            f"has {gibibytes(machine.memory)}. That is {causes}. What helps: {'; '.join(remedies)}."
        )


def _cpu_warnings(model: MemoryModel, machine: Machine) -> Iterator[str]:
    if (needs := beyond_a_node(model, machine)) and machine.memory:
        peaks = {group: peak.bytes for group in model.layout.groups if (peak := model.peak(group))}
        group, total = max(peaks, key=lambda group: group.size * peaks[group]), sum(needs.values())
        available = (USABLE * machine.memory - total) / host.per_node(model, group) + peaks[group]
        copy = f", with {gibibytes(needs[host.CHECKPOINT])} for {host.CHECKPOINT}" if host.CHECKPOINT in needs else ""
        yield (
            f"The run will probably not fit: a node's workers need about {gibibytes(total)} together{copy}, and there "
            f"are {gibibytes(machine.memory)}. {_way_out(model, machine, group, available)}"
        )


def beyond_a_node(model: MemoryModel, machine: Machine, *, saving: bool = False) -> host.Needs | None:
    """A node's needs, if they are known to be too much."""
    needs = host.node_needs(model, machine, saving=saving)
    return needs if needs and machine.memory and sum(needs.values()) > USABLE * machine.memory else None


def _way_out(model: MemoryModel, machine: Machine, group: GroupLayout, available: float) -> str:
    remedies, model, peak = make_fit(model, group, available)
    flags = " ".join(remedy.flag for remedy in remedies)
    if peak.bytes <= available:
        needs = beyond_a_node(model, machine) if model.layout.gpu else None
        but = f" But a node would then need {gibibytes(sum(needs.values()))} of host memory." if needs else ""
        return f"It should fit with {flags}, at about {gibibytes(peak.bytes)} per device.{but}"
    start = f"With {flags} it would still need about {gibibytes(peak.bytes)} per device. " if remedies else ""
    sharing = _sharing_4_bits(model) if group.engine_roles and model.engine_fits() else ""
    return f"{start}What else helps: {listing([*_costly(model, group, peak), 'a smaller model'])}.{sharing}"


def _costly(model: MemoryModel, group: GroupLayout, peak: LeaseMemory) -> list[str]:
    more = f"more GPUs (--{group.roles[0]}.num_nodes)" if model.layout.gpu else "GPUs"
    splitting = ["a higher --vllm.tensor_parallel_size"] if model.layout.engine == "vllm" else []
    if peak.role in group.engine_roles and splitting:
        return ["a lower --vllm.gpu_memory_utilization", *splitting]
    if peak.work == "sync":
        return [*(splitting if group.engine_roles else []), more, *_lora(model)]
    return [more, *_lora(model), "a lower --data.max_len"]


def _lora(model: MemoryModel) -> list[str]:
    if not model.config.uses_lora:
        return ["LoRA (--ds.lora.rank 16)"]
    return [] if model.config.ds.load_in_4bit else ["a base in 4 bits (--ds.load_in_4bit)"]


def _sharing_4_bits(model: MemoryModel) -> str:
    """Advice for a run in 4 bits whose engines have weights of their own."""
    layout = model.layout
    if not (model.config.ds.load_in_4bit and layout.engines and model.engine_weights(layout.group_of("rollout"))):
        return ""
    return (
        " The engines hold 16-bit weights in spite of --ds.load_in_4bit. With --rollout.engine transformers "
        "--train.colocate_all --actor.num_gpus_per_node 1, the engine samples with the actor's own instead."
    )
