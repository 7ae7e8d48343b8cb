"""The part of the plan that says where each role runs, and whether it will fit."""

from collections.abc import Iterator

from async_rlhf.config.budget import engine_share
from async_rlhf.config.layout import GroupLayout, Layout, Machine, fits
from async_rlhf.plan.advice import make_fit
from async_rlhf.plan.memory import MemoryModel, Peak
from async_rlhf.plan.words import count, gibibytes, listing, paragraph, table

USABLE = 0.97  # of a device's memory; the rest is lost to fragmentation


def device_lines(model: MemoryModel, machine: Machine) -> Iterator[str]:
    layout = model.layout
    peaks = [model.peak(group) for group in layout.groups]
    rows = [("roles", "devices", "memory per device")]
    rows += [
        (", ".join(g.roles), _devices(layout, g), _memory(p, g)) for g, p in zip(layout.groups, peaks, strict=True)
    ]
    yield f"Devices: {_summary(layout, machine)}"
    yield from table(rows)

    engines = count(layout.engines, "vLLM engine" if layout.engine == "vllm" else "transformers engine")
    per_engine = layout.group_of("rollout").size // layout.engines
    turns = ["Roles in one row take turns."] if any(len(group.roles) > 1 for group in layout.groups) else []
    if len(layout.groups) > 1:
        turns.append("Different rows work at the same time.")
    yield ""
    if turns:
        yield paragraph(" ".join(turns))
    yield paragraph(f"Rollout runs on {engines}" + (f" of {per_engine} devices each." if per_engine > 1 else "."))
    if any(peaks):
        yield paragraph(f"Memory is estimated for samples that fill --data.max_len {model.config.data.max_len}.")
    if not all(peaks):
        yield paragraph("Memory is estimated once each model's config.json is in its folder or in the hub's cache.")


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


def _memory(peak: Peak | None, group: GroupLayout) -> str:
    if peak is None:
        return "unknown"
    return f"about {gibibytes(peak.bytes)}" + (f", in the {peak.role}'s turn" if len(group.roles) > 1 else "")


def device_warnings(model: MemoryModel, machine: Machine) -> Iterator[str]:
    layout = model.layout
    if not layout.gpu:
        yield from _host_warnings(model, machine)
        return

    asked, present = sum(group.size for group in layout.groups), sum(machine.gpus_per_node)
    if not machine.inline and not fits(layout.groups, list(machine.gpus_per_node)):
        nodes = f" (per node: {', '.join(map(str, machine.gpus_per_node))})" if len(machine.gpus_per_node) > 1 else ""
        yield f"This layout needs {count(asked, 'GPU')} as shown above, and finds {present or 'none'} here{nodes}."
    elif asked < present:
        yield f"The run uses {asked} of {present} GPUs. --actor.num_gpus_per_node and the other sizes change that."
    if not machine.gpu_memory:
        return
    if not model.engine_fits():
        share = engine_share(model.config, len(layout.group_of("rollout").roles) > 1)
        yield (
            f"The model will not fit in vLLM's share of a GPU, {share:g} of {gibibytes(machine.gpu_memory)}. "
            "Raise --vllm.tensor_parallel_size or --vllm.gpu_memory_utilization."
        )
    for group in layout.groups:
        peak = model.peak(group)
        is_engine_alone = group.roles == ("rollout",) and layout.engine == "vllm"
        if peak and peak.bytes > USABLE * machine.gpu_memory and not is_engine_alone:
            yield (
                f"The {peak.role} will probably not fit: its turn needs about {gibibytes(peak.bytes)} of each GPU's "
                f"{gibibytes(machine.gpu_memory)}. {_way_out(model, group, peak, USABLE * machine.gpu_memory)}"
            )


def _host_warnings(model: MemoryModel, machine: Machine) -> Iterator[str]:
    peaks = {group: peak for group in model.layout.groups if (peak := model.peak(group))}
    total = sum(group.size * peak.bytes for group, peak in peaks.items())
    if machine.memory and total > USABLE * machine.memory:
        group = max(peaks, key=lambda group: group.size * peaks[group].bytes)
        available = (USABLE * machine.memory - total) / group.size + peaks[group].bytes
        yield (
            f"The run will probably not fit: its workers need about {gibibytes(total)} together, and there are "
            f"{gibibytes(machine.memory)}. {_way_out(model, group, peaks[group], available)}"
        )


def _way_out(model: MemoryModel, group: GroupLayout, peak: Peak, available: float) -> str:
    remedies, lowest = make_fit(model, group, available)
    flags = " ".join(remedy.flag for remedy in remedies)
    if lowest <= available:
        return f"It should fit with {flags}, at about {gibibytes(lowest)} per device."

    options = [f"more GPUs (--{group.roles[0]}.num_nodes)" if model.layout.gpu else "GPUs"]
    if peak.role == "rollout" and model.layout.engine == "vllm":
        options = ["a lower --vllm.gpu_memory_utilization", "a higher --vllm.tensor_parallel_size"]
    elif not model.config.uses_lora:
        options.append("LoRA (--ds.lora.rank 16)")
    start = f"With {flags} it would still need about {gibibytes(lowest)} per device. " if remedies else ""
    return f"{start}What else helps: {listing([*options, 'a lower --data.max_len', 'a smaller model'])}."
