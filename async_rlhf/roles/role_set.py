"""Turns a layout into running roles. It is the last code that knows which roles are colocated."""

import math
from collections.abc import Mapping
from pathlib import Path

from async_rlhf.algorithms import algorithm_of
from async_rlhf.cluster.cluster import Devices
from async_rlhf.cluster.workers import WorkerGroup
from async_rlhf.placement.groups import GroupLayout
from async_rlhf.placement.layout import Layout
from async_rlhf.placement.machine import Machine
from async_rlhf.roles.engine_client import EngineClient
from async_rlhf.roles.engine_pool import EnginePool
from async_rlhf.roles.model_role import ModelRole
from async_rlhf.roles.role import WorkerSettings
from async_rlhf.tasks import gather
from async_rlhf.weight_sync.link import Transport


def threads_per_worker(layout: Layout, machine: Machine) -> int:
    """Threads of workers that run at once must add up to the cores, or they spin against each other."""
    nodes = max((len(group.bundles) for group in layout.groups if group.spread), default=1)
    return max(1, machine.cores // math.ceil(sum(group.size for group in layout.groups) / nodes))


def engine_devices(group: GroupLayout, engines: int) -> list[list[int]]:
    width = group.size // engines
    return [list(range(first, first + width)) for first in range(0, group.size, width)]


class RoleSet:
    """All workers of one run, but a live run's serving engines. After a rollback, the run has new ones."""

    def __init__(
        self, settings: WorkerSettings, layout: Layout, machine: Machine, devices: Mapping[str, Devices]
    ) -> None:
        self._settings = settings
        self.models: dict[str, ModelRole] = {}
        self._workers: list[WorkerGroup] = []
        self._threads = threads_per_worker(layout, machine)

        specs = algorithm_of(settings.config).roles
        for placed in devices.values():
            if names := [name for name in specs if name in placed.layout.roles]:
                ranks = [[device] for device in range(placed.layout.size)]
                workers = self._add_workers(placed, ranks, trained=any(specs[name].trained for name in names))
                for name in names:
                    self.models[name] = ModelRole(name, placed, settings, workers, alone=len(names) == 1)
        roles = [self.models[name] for name in specs]
        self.actor = self.models["actor"]
        for role in roles:
            if role.spec.adapter_off:  # the same weights, so there is nothing to hand over
                role.member = self.actor.member
        # Roles that share devices take their turns in these orders. The actor trains last, and so stays for the sync.
        self.scoring = sorted(
            (role for role in roles if role.spec.scores),
            key=lambda role: (role.spec.output != "reward", not role.spec.trained),
        )
        self.trained = [role for role in reversed(roles) if role.spec.trained]
        self.generator: EnginePool | None = None
        if layout.engines:
            self.generator = self._add_generator(layout, machine, devices[layout.group_of("rollout").name])

    def _add_workers(self, placed: Devices, ranks: list[list[int]], trained: bool = False) -> WorkerGroup:
        timeout, liveness = self._settings.config.cluster.call_timeout, self._settings.config.cluster.liveness_timeout
        workers = WorkerGroup(
            placed.placement, ranks, self._threads, timeout, trained=trained, liveness_timeout=liveness
        )
        self._workers.append(workers)
        return workers

    def _add_generator(self, layout: Layout, machine: Machine, placed: Devices) -> EnginePool:
        same_group = placed.group is self.actor.group
        same_devices = same_group or machine.inline
        vllm = layout.engine == "vllm"
        transport: Transport
        if same_devices and not vllm:
            # In mixed precision, decoding with float32 master weights would cast them all again for every token.
            config = self._settings.config
            decodes_well = config.uses_lora or not (layout.gpu or config.cluster.cpu_dtype == "bf16")
            transport = "shared" if same_group and self.actor.workers.size == 1 and decodes_well else "local"
            engines = [EngineClient(self.actor.workers, rank) for rank in range(self.actor.workers.size)]
        else:
            transport = "ipc" if same_devices and layout.gpu else "broadcast"
            shares = engine_devices(placed.layout, layout.engines)
            engines = [EngineClient(self._add_workers(placed, [devices])) for devices in shares]
        return EnginePool(placed, self._settings, self.actor, engines, transport, vllm)

    async def preload(self) -> None:
        await gather(*(workers.preload(self._settings.host) for workers in self._workers))

    async def start(self, checkpoint: Path | None, step: int, updates_left: int = 0) -> None:
        """Start the processes, load the models, and give the engines the actor's weights."""

        async def start_group(workers: WorkerGroup) -> None:
            await self._settings.start(workers)
            for role in self.models.values():
                if role.workers is workers:
                    await role.load()
                    if checkpoint and role in self.trained:
                        await role.resume(checkpoint, step, updates_left)

        groups = dict.fromkeys(role.workers for role in self.models.values())
        if not (generator := self.generator):
            await gather(*map(start_group, groups))
            return
        apart = generator.group is not self.actor.group
        await gather(*map(start_group, groups), generator.start(load=apart))
        if not apart or generator.engines[0].workers is self.actor.workers:
            await generator.load(generator.engines)  # last, since it sizes its cache to what is left
        await generator.sync()

    async def stop(self) -> None:
        generators = [self.generator] if self.generator else []
        # A restart that waits for a new node would hold up the closing of its workers.
        await gather(*(each.stop_syncing() for each in generators), *(workers.close() for workers in self._workers))
        for generator in generators:
            await generator.stop()  # only now, so that its turn lasts until the engines are gone
        for role in (*self.models.values(), *generators):
            role.group.forget(role.member)
