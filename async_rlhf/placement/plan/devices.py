"""The part of the plan that says where each role runs, and how much memory it needs."""

from collections.abc import Iterator

from async_rlhf.placement.budget import token_budget
from async_rlhf.placement.groups import GroupLayout
from async_rlhf.placement.layout import Layout
from async_rlhf.placement.machine import Machine
from async_rlhf.placement.parallelism import Parallelism
from async_rlhf.placement.plan.experts import expert_lines
from async_rlhf.placement.plan.host import node_needs
from async_rlhf.placement.plan.memory import LeaseMemory, MemoryModel
from async_rlhf.placement.plan.words import count, gibibytes, listing, paragraph, table


def device_lines(model: MemoryModel, machine: Machine) -> Iterator[str]:
    layout = model.layout
    peaks = [model.peak(group) for group in layout.groups]
    rows = [("roles", "devices", "memory per device")]
    rows += [
        (", ".join(g.roles), _devices(layout, g), _memory(p, g)) for g, p in zip(layout.groups, peaks, strict=True)
    ]
    yield f"Devices: {_summary(layout, machine)}"
    yield from table(rows)

    notes = []
    if any(len(group.roles) > 1 for group in layout.groups):
        notes.append("Roles in one row share their devices, and work one at a time.")
    if len(layout.groups) > 1:
        notes.append("Different rows work at the same time.")
    yield ""
    if notes:
        yield paragraph(" ".join(notes))
    for role, what, number in (("rollout", "Rollout", layout.engines), ("serve", "Serving", layout.serving_engines)):
        if number:
            engines = count(number, "vLLM engine" if layout.engine == "vllm" else "transformers engine")
            width = layout.group_of(role).size // number
            yield paragraph(f"{what} runs on {engines}" + (f" of {width} devices each." if width > 1 else "."))
    for group in layout.groups:
        if group.spread and (split := Parallelism.of(model.config, group.size).sequence) > 1:
            roles = listing([role for role in group.roles if role not in group.engine_roles])
            yield paragraph(f"For the {roles}, each sample's tokens are split over {split} devices.")
    yield from map(paragraph, expert_lines(model))
    if any(peaks):
        yield paragraph(f"Memory is estimated for samples that fill --data.max_len {model.config.data.max_len}.")
    if layout.gpu:
        yield paragraph(f"A training pass takes up to {token_budget(model.config, gpu=True):,} tokens on each GPU.")
    if layout.gpu and (needs := node_needs(model, machine)):
        present = f", and the smallest has {gibibytes(machine.memory)}" if machine.memory else ""
        yield paragraph(f"A node needs up to {gibibytes(sum(needs.values()))} of host memory{present}.")
    yield from map(paragraph, unchecked(model, machine))


def unchecked(model: MemoryModel, machine: Machine) -> Iterator[str]:
    """Why the plan may lack a warning that the run deserves."""
    config, layout = model.config, model.layout
    roles = [role for group in layout.groups for role in group.roles if not model.shapes[role]]
    if names := list(dict.fromkeys(getattr(config, config.model_section(role)).model_name_or_path for role in roles)):
        yield (
            f"The size of {listing(names)} is not known, so nothing has checked that the run fits. "
            "That takes a transformer's config.json, in the model's folder or in the hub's cache."
        )
    sizes = {"GPUs": machine.gpu_memory or not layout.gpu, "nodes": machine.memory}
    if unknown := [f"the {name}" for name, size in sizes.items() if not size]:
        yield f"The memory of {listing(unknown)} is not known here, so the estimate has not been checked against it."


def _summary(layout: Layout, machine: Machine) -> str:
    devices = sum(group.size for group in layout.groups)
    if machine.inline:
        return f"{'one GPU' if layout.gpu else 'the CPU'}, inside this process"
    if not layout.gpu:
        memory = f" with {gibibytes(machine.memory)} of memory" if machine.memory else ""
        return f"{count(devices, 'CPU worker')} on {count(machine.cores, 'core')}{memory}"
    return count(devices, "GPU") + (f" of {gibibytes(machine.gpu_memory)}" if machine.gpu_memory else "")


def _devices(layout: Layout, group: GroupLayout) -> str:
    devices = count(group.size, "GPU" if layout.gpu else "CPU worker")
    return f"{devices} on {len(group.bundles)} nodes" if group.spread and len(group.bundles) > 1 else devices


def _memory(peak: LeaseMemory | None, group: GroupLayout) -> str:
    if peak is None:
        return "unknown"
    when = "in the weight sync" if peak.work == "sync" else f"while the {peak.role.replace('serve', 'server')} works"
    return f"about {gibibytes(peak.bytes)}" + (f", {when}" if len(group.roles) > 1 else "")
