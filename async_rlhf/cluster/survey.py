"""What a node has, and whether torch can use its GPUs. These run on the node, and block."""

import os
import socket
from dataclasses import replace
from typing import NamedTuple

from async_rlhf.config import Config
from async_rlhf.models import cuda
from async_rlhf.placement.machine import GpuFault, Machine, host_memory, local_machine, visible_gpus


class Node(NamedTuple):
    """The memory of one node, and why torch cannot use its GPUs, if it cannot."""

    memory: int
    gpu_memory: int | None = None  # of its smallest GPU
    fault: str | None = None


def survey_local(config: Config, counted: int = 0) -> Machine:
    """This machine, for inline mode or an embedded Ray. `counted` is the number of GPUs that Ray has found."""
    machine = local_machine(config)
    if counted:
        machine = replace(machine, gpus_per_node=(counted,))
    device = config.cluster.device
    wanted = device == "cuda" or (device == "auto" and (machine.gpus_per_node or cuda.driver_is_broken()))
    if wanted and (cause := cuda.find_fault()):
        return replace(machine, gpu_faults=(GpuFault(socket.gethostname(), sum(machine.gpus_per_node), cause),))
    return machine


def survey_node(gpu: bool) -> Node:
    """A node of a joined cluster, as a Ray task that holds no GPU."""
    if not gpu:
        return Node(host_memory())
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # Ray can be set to hide all GPUs from such a task
        del os.environ["CUDA_VISIBLE_DEVICES"]
    return Node(host_memory(), min(filter(None, visible_gpus()), default=None), cuda.find_fault())
