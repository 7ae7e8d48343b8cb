"""What the checks share: the cluster, and on it either bare workers or a tiny run. Each starts when it is needed."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from async_rlhf.cluster.calls import Call, MethodNames
from async_rlhf.cluster.cluster import Cluster, Reservations
from async_rlhf.cluster.connection import is_joined
from async_rlhf.cluster.workers import WorkerGroup
from async_rlhf.config import Config
from async_rlhf.doctor.checks import Case, SkippedError
from async_rlhf.doctor.options import keeps_layout, tiny_config
from async_rlhf.placement.groups import GroupLayout
from async_rlhf.placement.layout import Layout, plan_layout
from async_rlhf.placement.machine import Machine
from async_rlhf.roles.role import WorkerSettings
from async_rlhf.tasks import gather, in_thread

if TYPE_CHECKING:
    from async_rlhf.doctor.worker import DoctorWorker

T = TypeVar("T")
worker = cast("DoctorWorker", MethodNames())


class Bench:
    """The cluster and the workers on which the checks run."""

    worker_class = "async_rlhf.doctor.worker:DoctorWorker"

    def __init__(self, case: Case) -> None:
        self.case = case
        self.devices = contextlib.AsyncExitStack()  # whatever holds the devices now
        self.run: Any = None  # the tiny run that holds them, if one does
        self._stack = contextlib.AsyncExitStack()
        self._groups: dict[GroupLayout, WorkerGroup] = {}
        self._models: Path | None = None

    async def __aenter__(self) -> Self:
        self.config = tiny_config(self.case, self.case.temporary)
        cluster = Cluster(self.config.cluster.address, forward_logs=True, worker_class=self.worker_class)
        self.cluster = await self._stack.enter_async_context(cluster)
        self._stack.push_async_callback(self.release)
        self._reservations = Reservations(self.cluster)
        self.machine: Machine = await self._reservations.backend.machine(self.config)
        self.config = tiny_config(self.case, self._folder)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    @property
    def joined(self) -> bool:
        """Whether workers may run on other machines."""
        return is_joined(self.config.cluster.address)

    @property
    def _folder(self) -> Path:
        return self.case.storage["ckpt.output_dir"] if self.joined else self.case.temporary

    @property
    def free_layout(self) -> bool:
        """Whether the checks may choose sizes of their own."""
        return not keeps_layout(self.case) and "collectives" not in self.case.failed

    def layout(self, config: Config | None = None) -> Layout:
        return plan_layout(config or self.config, self.machine)

    async def save_models(self) -> None:
        if self.joined and "storage" in self.case.failed:
            raise SkippedError("the nodes need shared storage for the tiny model")
        if not self._models:
            from async_rlhf.doctor import plain

            await in_thread(plain.save_models, self._folder, self.config)
            self._models = self._folder

    async def release(self) -> None:
        self._groups, self.run = {}, None
        await self.devices.aclose()

    async def groups(self) -> Mapping[GroupLayout, WorkerGroup]:
        """A worker on each device, with the ranks of each device group connected. The actor's group comes first."""
        if self._groups:
            return self._groups
        await self.release()
        config, layout = self.config, self.layout()
        if self.free_layout and not (layout.gpu or self.machine.inline):
            # A default run has one CPU worker, which would try neither collectives nor a second node.
            nodes = self.machine.nodes
            config = config.updated(
                {"actor.num_nodes": nodes, "actor.num_gpus_per_node": 1 if nodes > 1 else 2, "train.colocate_all": True}
            )
            layout = self.layout(config)
        reserving = self._reservations.reserve(layout, config.cluster.placement_timeout)
        placed = await self.devices.enter_async_context(reserving)
        groups = {}
        for group in layout.groups:
            ranks = [[device] for device in range(group.size)]
            groups[group] = WorkerGroup(placed[group.name].placement, ranks, 1, config.cluster.call_timeout)
            self.devices.push_async_callback(groups[group].close)
        settings = WorkerSettings(config, layout, self.machine, placed, worker_class=self.worker_class)
        await gather(*map(settings.start, groups.values()))
        self._groups = groups
        return groups

    async def ask_all(self, call: Callable[[int], Call[T]]) -> list[T]:
        """Every worker's answer. `call` is given each worker's number."""
        answers: list[T] = []
        for workers in (await self.groups()).values():
            calls = {rank: call(len(answers) + rank) for rank in range(workers.size)}
            answers += [reply.value for reply in await workers.call(calls, label="A worker")]
        return answers

    async def actor(self) -> WorkerGroup:
        return next(iter((await self.groups()).values()))

    async def ask_actor(self, call: Call[T]) -> T:
        """The first rank's answer, for a method that needs the tiny model."""
        await self.save_models()
        workers = await self.actor()
        return (await workers.call(workers.each(call), label="The actor"))[0].value
