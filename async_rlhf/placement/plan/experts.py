"""What the plan says about a mixture of experts: how its experts are split, or could be."""

from collections.abc import Iterator
from dataclasses import replace

from async_rlhf.config import Config
from async_rlhf.placement.groups import GroupLayout
from async_rlhf.placement.mixtures import check_expert_split
from async_rlhf.placement.parallelism import Parallelism
from async_rlhf.placement.plan.activations import BUSIEST
from async_rlhf.placement.plan.finding import role_shapes
from async_rlhf.placement.plan.memory import MemoryModel
from async_rlhf.placement.plan.roles import RoleMemory
from async_rlhf.placement.plan.words import listing

WORTHWHILE = 0.5  # of the bytes. A split also has the ranks wait for the busiest, in every layer


def check_known_experts(config: Config) -> None:
    """Refuse a split that the run would refuse, as far as the models' configs are at hand. Blocking."""
    check_expert_split(config, {role: shape.mixture for role, shape in role_shapes(config).items() if shape})


def expert_lines(model: MemoryModel) -> Iterator[str]:
    for group in model.layout.groups:
        split = Parallelism.of(model.config, group.size).experts
        if split > 1 and (roles := [role.role for role in _mixtures(model, group)]):
            yield (
                f"For the {listing(roles)}, each layer's experts are split over {split} devices. The estimate lets the "
                f"busiest get {min(BUSIEST, split)} times its share of the tokens."
            )
        unknown = [role for role in group.roles if role not in group.engine_roles and not model.shapes[role]]
        if unknown and (asked := model.config.ds.expert_parallel_size) > 1:
            yield (
                f"For the {listing(unknown)}, each layer's experts are split over {split} devices, if the model is a "
                f"mixture and {split} divides their number. The run checks that as it starts."
                if split > 1
                else f"--ds.expert_parallel_size {asked} cannot split experts over the devices of the "
                f"{listing(unknown)}, so the run will refuse a mixture there."
            )
    if model.layout.gpu and model.config.ds.expert_parallel_size == 1 and (size := wider_split(model)):
        split_model = replace(model, config=model.config.updated({"ds.expert_parallel_size": size}))
        if (share := _traffic(split_model) / _traffic(model)) <= WORTHWHILE:
            yield (
                f"Every device gathers all experts for each pass. With --ds.expert_parallel_size {size}, the tokens "
                f"would travel instead, and the devices would send about {share:.0%} as many bytes."
            )


def wider_split(model: MemoryModel) -> int | None:
    """The largest --ds.expert_parallel_size within a node that all mixtures allow, if that is more than now."""
    config = model.config
    mixtures = [(group, role) for group in model.layout.groups for role in _mixtures(model, group)]
    if config.ds.load_in_4bit or not mixtures or not all(map(model.peak, model.layout.groups)):
        return None

    def is_allowed(size: int) -> bool:
        return all(
            role.shape.mixture
            and role.shape.mixture.counts
            and not any(gpus % (size * config.ds.tensor_parallel_size) for gpus in group.bundles)
            and not any(block.experts % size for block in role.shape.blocks)
            for group, role in mixtures
        )

    sizes = range(config.ds.expert_parallel_size + 1, mixtures[0][0].size + 1)
    return max(filter(is_allowed, sizes), default=None)


def _mixtures(model: MemoryModel, group: GroupLayout) -> list[RoleMemory]:
    return [role for role in model.models(group) if any(block.experts for block in role.shape.blocks)]


def _traffic(model: MemoryModel) -> float:
    return sum(role.traffic() for group in model.layout.groups for role in _mixtures(model, group))
