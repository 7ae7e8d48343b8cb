"""Fits the token budget of a pass to the GPUs, where the options leave it open."""

from dataclasses import replace

from async_rlhf.config import Config
from async_rlhf.placement.budget import token_budget
from async_rlhf.placement.layout import Layout
from async_rlhf.placement.machine import Machine
from async_rlhf.placement.plan.finding import role_shapes
from async_rlhf.placement.plan.memory import MemoryModel

FILLED = 0.9  # of a GPU; a smaller pass costs little, and running out of memory ends the run
SMALLEST = 1000  # tokens; fewer would leave a GPU idle


def with_fitting_budget(config: Config, layout: Layout, machine: Machine) -> Config:
    """The options with the default token budget halved while a pass is too large, and that helps. Blocking."""
    if config.train.max_tokens_per_gpu or not (layout.gpu and machine.gpu_memory):
        return config
    room = FILLED * machine.gpu_memory

    def excess(model: MemoryModel) -> float:
        return sum(max(lease.bytes - room, 0) for group in layout.groups for lease in model.leases(group))

    best = MemoryModel(config, layout, role_shapes(config), machine.gpu_memory)
    budget = token_budget(config, gpu=True)
    while excess(best) and (budget := budget // 2) >= SMALLEST:
        smaller = replace(best, config=config.updated({"train.max_tokens_per_gpu": budget}))
        if excess(smaller) <= max(excess(best) - 0.01 * room, 0):
            best = smaller
    return best.config
