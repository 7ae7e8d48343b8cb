"""Which roles share devices, and how large each group is once the actor's size is known."""

import math
from dataclasses import dataclass

from async_rlhf.algorithms import algorithm_of
from async_rlhf.errors import OptionsError
from async_rlhf.options.tree import Options

Roles = tuple[str, ...]
ENGINE_ROLES = ("rollout", "serve")  # the first has the actor's weights, and the second a live run's served version
SIZE_FIELDS = ("num_nodes", "num_gpus_per_node")


@dataclass(frozen=True)
class GroupLayout:
    """A set of devices, and the roles that lease it one at a time."""

    name: str
    roles: Roles
    bundles: tuple[int, ...]  # each is that many devices on one node
    spread: bool  # whether the bundles are on distinct nodes

    @property
    def size(self) -> int:
        return sum(self.bundles)

    @property
    def engine_roles(self) -> Roles:
        return tuple(role for role in self.roles if role in ENGINE_ROLES)


def needed_roles(config: Options) -> Roles:
    """The roles of a run: its algorithm's models, and its engines."""
    algorithm = algorithm_of(config)
    return (*algorithm.roles, *(config.kind.engine_roles if algorithm.generates else ()))


def sized_roles(config: Options) -> Roles:
    """The roles that have weights of their own, and whose size options therefore count."""
    return tuple(role for role, spec in algorithm_of(config).roles.items() if not spec.adapter_off)


def given_sizes(config: Options) -> dict[str, int]:
    """The size options that are given and count, by name."""
    sizes = {f"{r}.{field}": getattr(getattr(config, r), field) for r in sized_roles(config) for field in SIZE_FIELDS}
    sizes["vllm.num_engines"] = config.vllm.num_engines
    return {name: size for name, size in sizes.items() if size is not None}


def share_devices(config: Options, inline: bool = False) -> list[Roles]:
    """The roles of each group, the actor's group first."""
    train, specs = config.train, algorithm_of(config).roles
    placed = given_sizes(config) or train.colocate_actor_ref or train.colocate_critic_reward
    colocated = inline or train.colocate_all or not placed
    beside = {role: "actor" if colocated else spec.beside or role for role, spec in specs.items()}
    beside |= dict.fromkeys(config.kind.engines_beside_actor(colocated), "actor")
    groups: dict[str, Roles] = {}
    for role in needed_roles(config):
        first = beside.get(role, role)
        groups[first] = (*groups.get(first, ()), role)
    return list(groups.values())


def agreed_size(config: Options, roles: Roles) -> tuple[int | None, int | None]:
    """The nodes and the devices per node that the options of these colocated roles ask for."""
    given = given_sizes(config)

    def agreed(field: str) -> int | None:
        asked = {name: given[name] for role in roles if (name := f"{role}.{field}") in given}
        if len(set(asked.values())) > 1:
            flags = " and ".join(f"--{name} {size}" for name, size in asked.items())
            raise OptionsError(f"Colocated roles must be of one size, but {flags} differ. Give only one of them.")
        return next(iter(asked.values()), None)

    return agreed("num_nodes"), agreed("num_gpus_per_node")


def size_step(config: Options) -> int:
    """The actor's devices per node can be fitted in multiples of this."""
    follows_actor = config.vllm.num_engines is None or any(role in ENGINE_ROLES for role in share_devices(config)[0])
    return math.lcm(config.ds.tensor_parallel_size, config.vllm.tensor_parallel_size if follows_actor else 1)


def layer_size(config: Options) -> int:
    """The devices that split one layer of a mixture of experts. They may be on several nodes."""
    return config.ds.tensor_parallel_size * config.ds.expert_parallel_size


def smallest_actor(config: Options) -> tuple[int, ...]:
    """The bundles of the actor's group as given, with the least that works for what is left out."""
    roles = share_devices(config)[0]
    nodes, per_node = agreed_size(config, roles)
    if config.kind.counted_engines in roles and config.vllm.num_engines:
        devices = config.vllm.num_engines * config.vllm.tensor_parallel_size
        per_node = per_node or max(devices // (nodes or 1), 1)
    for_experts = layer_size(config) // math.gcd(layer_size(config), nodes or 1)
    return (per_node or math.lcm(size_step(config), for_experts),) * (nodes or 1)


def arrange(config: Options, actor: tuple[int, ...], inline: bool = False) -> tuple[GroupLayout, ...]:
    """All groups, given the bundles of the actor's. Raises OptionsError for sizes that contradict each other."""
    shared = share_devices(config, inline)
    groups = []
    for roles in shared:
        if "actor" in roles:
            bundles = actor
        elif roles[0] in ENGINE_ROLES:
            bundles = (config.vllm.tensor_parallel_size,) * (config.vllm.num_engines or _engines_like(config, actor))
        else:
            nodes, per_node = agreed_size(config, roles)
            bundles = (per_node or actor[0],) * (nodes or len(actor))
        name = "+".join(roles) if len(shared) > 1 else "all"
        groups.append(GroupLayout(name, roles, bundles, spread=roles[0] not in ENGINE_ROLES))
        if groups[-1].spread:
            _check_models(config, groups[-1])
    return tuple(groups)


def _engines_like(config: Options, actor: tuple[int, ...]) -> int:
    engines, rest = divmod(sum(actor), config.vllm.tensor_parallel_size)
    if rest:
        raise OptionsError(
            f"--vllm.tensor_parallel_size {config.vllm.tensor_parallel_size} does not divide the actor's size of "
            f"{sum(actor)}, which the engines take by default. Give --vllm.num_engines."
        )
    return engines


def _check_models(config: Options, group: GroupLayout) -> None:
    role = group.roles[0]
    size = f"{group.size} (--{role}.num_nodes x --{role}.num_gpus_per_node)"
    if group.size % config.ds.tensor_parallel_size:
        raise OptionsError(
            f"--ds.tensor_parallel_size {config.ds.tensor_parallel_size} must divide the {role}'s size of {size}."
        )
    if not group.engine_roles:
        return
    engines, per_engine = config.vllm.num_engines, config.vllm.tensor_parallel_size
    if engines and config.kind.counted_engines in group.roles and engines * per_engine != group.size:
        raise OptionsError(
            f"With --train.colocate_all the engines fill the actor's devices, but --vllm.num_engines {engines} x "
            f"--vllm.tensor_parallel_size {per_engine} is not {size}. Leave out --vllm.num_engines."
        )
    if any(bundle % per_engine for bundle in group.bundles):
        raise OptionsError(
            f"--vllm.tensor_parallel_size {per_engine} must divide --actor.num_gpus_per_node {group.bundles[0]}, "
            "because an engine stays on one node."
        )


def check_inline(config: Options) -> None:
    sizes = given_sizes(config) | {
        "ds.tensor_parallel_size": config.ds.tensor_parallel_size,
        "ds.expert_parallel_size": config.ds.expert_parallel_size,
        "vllm.tensor_parallel_size": config.vllm.tensor_parallel_size,
    }
    if flags := [f"--{name} {size}" for name, size in sizes.items() if size > 1]:
        raise OptionsError(f"--cluster.address inline runs on one device, which rules out {' and '.join(flags)}.")
