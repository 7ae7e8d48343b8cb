"""What a machine or a cluster has to offer, found without torch or Ray."""

import contextlib
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from async_rlhf.options.tree import Options

CGROUP = Path("/sys/fs/cgroup")
SMI_TIMEOUT = 20


class GpuFault(NamedTuple):
    """Why torch cannot compute on a node's GPUs."""

    node: str
    gpus: int  # how many of `Machine.gpus_per_node` are lost to it
    cause: str  # with the remedy


@dataclass(frozen=True)
class Machine:
    """The devices, cores and memory of a machine or a cluster."""

    gpus_per_node: tuple[int, ...]
    cores: int
    inline: bool = False
    gpu_memory: int | None = None  # bytes on the smallest GPU
    memory: int | None = None  # bytes of host memory, on the smallest node that workers would use
    gpu_faults: tuple[GpuFault, ...] = ()
    nodes: int = 1  # that workers could use


def local_machine(config: Options) -> Machine:
    """This machine, as far as this process may use it. Blocking."""
    gpus = [] if config.cluster.device == "cpu" else visible_gpus()
    return Machine(
        gpus_per_node=(len(gpus),) if gpus else (),
        cores=_cores(),
        inline=config.cluster.address == "inline",
        gpu_memory=min((memory for memory in gpus if memory), default=None),
        memory=host_memory(),
    )


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _limits("cpu.max") or _limits("cpu/cpu.cfs_quota_us") + _limits("cpu/cpu.cfs_period_us")
    return min(cores, max(quota[0] // quota[1], 1)) if len(quota) == 2 else cores


def host_memory() -> int:
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *_limits("memory.max"), *_limits("memory/memory.limit_in_bytes")])


def free_memory() -> int:
    """What this process could still take. In a container that is less than the machine has free."""
    limits = _limits("memory.max") or _limits("memory/memory.limit_in_bytes")
    used = sum(_limits("memory.current") or _limits("memory/memory.usage_in_bytes"))
    with contextlib.suppress(OSError):  # the files that it has read count as used, and give way
        stats = next(filter(Path.exists, (CGROUP / "memory.stat", CGROUP / "memory/memory.stat")), CGROUP).read_text()
        used -= sum(map(int, re.findall(r"(?m)^(?:in)?active_file (\d+)", stats)))
    return min([psutil.virtual_memory().available, *(max(limit - used, 0) for limit in limits)])


def _limits(name: str) -> list[int]:
    """The numbers in a control group's file. No limit is written as `max` or -1, and is left out."""
    with contextlib.suppress(OSError):
        return [int(word) for word in (CGROUP / name).read_text().split() if word.isdigit()]
    return []


def query_gpus(*fields: str) -> tuple[list[list[str]], str | None]:
    """nvidia-smi's answer, a row for each GPU, and its complaint if it has one."""
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=SMI_TIMEOUT)
    except OSError:
        return [], "nvidia-smi, which comes with NVIDIA's driver, is not on the PATH"
    except subprocess.TimeoutExpired:
        return [], f"nvidia-smi gave no answer within {SMI_TIMEOUT} s"
    if answer.returncode:
        return [], f'nvidia-smi says "{" ".join((answer.stdout + answer.stderr).split())}"'
    rows = [[cell.strip() for cell in line.split(",")] for line in answer.stdout.splitlines()]
    return [row for row in rows if len(row) == len(fields)], None


def visible_gpus() -> list[int | None]:
    """The memory of each GPU that CUDA would show."""
    rows, _ = query_gpus("index", "uuid", "memory.total")
    gpus = [(index, uuid, int(mib) << 20 if mib.isdigit() else None) for index, uuid, mib in rows]
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return [memory for _, _, memory in gpus]

    visible: list[int | None] = []
    for name in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        matches = [memory for index, uuid, memory in gpus if name == index or (name and uuid.startswith(name))]
        if not matches and not name.startswith("MIG-"):
            break  # as CUDA does at the first entry that it does not know
        visible.append(matches[0] if matches else None)
    return visible
