"""The options that help a role which is short of memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from async_rlhf.algorithms import algorithm_of
from async_rlhf.config import Config
from async_rlhf.placement.budget import token_budget
from async_rlhf.placement.groups import ENGINE_ROLES, GroupLayout, share_devices
from async_rlhf.placement.parallelism import Parallelism
from async_rlhf.placement.plan.experts import wider_split
from async_rlhf.placement.plan.memory import GIB, LeaseMemory, MemoryModel

_SPLIT = "set higher, has each device gather fewer experts, if the model is a mixture"


@dataclass(frozen=True)
class Remedy:
    """An option that saves memory, with the value to propose."""

    option: str
    effect: str
    value: bool | int | None = None  # None where only the user can choose

    @property
    def flag(self) -> str:
        return f"--{self.option}" if self.value is None or self.value is True else f"--{self.option} {self.value}"


def memory_advice(role: str, config: Config) -> str:
    """What to try when `role` has run out of memory, as lines of text."""
    remedies = [*_free_remedies(role, config), *_costly_remedies(role, config)]
    width = max(len(remedy.flag) for remedy in remedies)
    lines = [f"  {remedy.flag:{width}}  {remedy.effect}" for remedy in remedies]
    return "\n".join([f"These options lower the memory that the {role} needs:", *lines])


def make_fit(model: MemoryModel, group: GroupLayout, available: float) -> tuple[list[Remedy], MemoryModel, LeaseMemory]:
    """Add remedies that change neither the layout nor what is learned until the group fits, or none is left.

    Returns those that helped, and the estimate and the group's peak with them. The group's shapes must be known.
    """

    def excess(model: MemoryModel) -> float:
        """The bytes too many, over all leases, since several may be too large and each may need a remedy of its own."""
        return sum(max(lease.bytes - available, 0) for lease in model.leases(group))

    chosen: dict[str, Remedy] = {}
    worthwhile = 0.01 * min(max(lease.bytes for lease in model.leases(group)), max(available, GIB))
    while before := excess(model):
        roles = dict.fromkeys(lease.role for lease in model.leases(group) if lease.bytes > available)
        remedies = [r for role in roles for r in _free_remedies(role, model.config, model.layout.gpu, group.size)]
        for remedy in [Remedy("ds.expert_parallel_size", _SPLIT, wider_split(model)), *remedies]:
            if remedy.value is None:
                continue
            trial = replace(model, config=model.config.updated({remedy.option: remedy.value}))
            if excess(trial) <= max(before - worthwhile, 0):
                model, chosen[remedy.option] = trial, remedy
                break
        else:
            break
    return list(chosen.values()), model, max(model.leases(group), key=lambda lease: lease.bytes)


def _free_remedies(role: str, config: Config, gpu: bool | None = None, ranks: int = 1) -> Iterator[Remedy]:
    """The remedies that cost only speed. A token budget has a value only with `gpu`, and a split with `ranks`."""
    ds = config.ds
    others = [other for roles in share_devices(config) if role in roles for other in roles if other != role]
    may_offload = config.cluster.device != "cpu" and not ds.enable_sleep

    def smaller(budget: int | None) -> int | None:
        budget = budget or (token_budget(config, gpu) if gpu is not None else None)
        return budget // 2 if budget and budget > 1 else None

    trained = role in algorithm_of(config).trained_roles
    if trained and not (config.actor.gradient_checkpointing_enable or ds.load_in_4bit):
        yield Remedy("actor.gradient_checkpointing_enable", "recomputes activations instead of keeping them", True)
    if may_offload and others:
        yield Remedy("ds.enable_sleep", "moves the roles that share these GPUs to host memory while they wait", True)
    if role not in ENGINE_ROLES and ds.zero_stage not in (None, 3):
        yield Remedy("ds.zero_stage", "keeps parameters sharded between passes", 3)
    if trained:
        if config.cluster.device != "cpu" and not ds.adam_offload:
            yield Remedy("ds.adam_offload", "keeps optimizer state in host memory instead of on GPUs", True)
        yield Remedy(
            "train.max_tokens_per_gpu", "set lower, shrinks each pass", smaller(config.train.max_tokens_per_gpu)
        )
        if budget := config.rollout.max_tokens_per_gpu:
            yield Remedy("rollout.max_tokens_per_gpu", "set lower, shrinks each scoring pass", smaller(budget))
    elif role in ENGINE_ROLES:
        yield Remedy("rollout.max_sequences", "decodes fewer at once", max(config.rollout.max_sequences // 2, 1))
        if config.rollout.engine != "transformers" and config.cluster.device != "cpu":
            yield Remedy("vllm.gpu_memory_utilization", "set lower, leaves more of each GPU to others")
    else:
        budget = config.rollout.max_tokens_per_gpu or config.train.max_tokens_per_gpu
        yield Remedy("rollout.max_tokens_per_gpu", "set lower, shrinks each pass", smaller(budget))
    if role not in ENGINE_ROLES:
        grid = Parallelism.of(config, ranks)
        wider = next((size for size in range(grid.sequence + 1, grid.shards + 1) if grid.shards % size == 0), None)
        yield Remedy("ds.ring_attn_size", "set higher, splits each sample's tokens over more of its devices", wider)


def _costly_remedies(role: str, config: Config) -> Iterator[Remedy]:
    if role in ENGINE_ROLES:
        yield Remedy("vllm.tensor_parallel_size", "set higher, splits a vLLM engine over more GPUs")
    else:
        owner = next((roles[0] for roles in share_devices(config) if role in roles), role)
        yield Remedy(f"{owner}.num_gpus_per_node", "set higher, shards the model over more devices")
        if not config.ds.load_in_4bit:
            yield Remedy("ds.tensor_parallel_size", "set higher, splits activations as well")
            yield Remedy("ds.expert_parallel_size", _SPLIT)
    if role == "actor" and "rollout" in share_devices(config)[0] and config.rollout.engine != "transformers":
        yield Remedy("vllm.tensor_parallel_size", "set higher, leaves more room beside vLLM during the weight sync")
    spec = algorithm_of(config).roles.get(role)
    if spec and (spec.trained or config.model_section(role) == "actor") and not config.uses_lora:
        yield Remedy("ds.lora.rank", "trains small adapters, and needs no copy for the reference", 16)
    if role not in ENGINE_ROLES and config.uses_lora and not config.ds.load_in_4bit:
        yield Remedy("ds.load_in_4bit", "holds the frozen weights in 4 bits", True)
    colocated = {role, "rollout"} <= set(share_devices(config)[0])
    if config.ds.load_in_4bit and colocated and config.rollout.engine != "transformers":
        yield Remedy("rollout.engine", "set to transformers, shares the 4-bit weights of an actor on one GPU")
    yield Remedy("data.max_len", f"set below {config.data.max_len}, shortens the longest sample")
