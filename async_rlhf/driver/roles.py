"""Turns a layout into running roles. It is the last code that knows which roles are colocated."""

import math
from collections.abc import Mapping
from pathlib import Path

from async_rlhf.cluster.cluster import Devices
from async_rlhf.cluster.workers import WorkerGroup
from async_rlhf.config.layout import Layout, Machine
from async_rlhf.driver.courier import Courier
from async_rlhf.driver.generator import Generator
from async_rlhf.driver.role import Context, ModelRole
from async_rlhf.rollout.sync.link import Transport
from async_rlhf.tasks import gather

LOAD_ORDER = ("actor", "ref", "critic", "reward")  # with LoRA, the reference is made from the actor


class Roles:
    """All workers of one run. After a rollback, the run has new ones."""

    def __init__(self, context: Context, layout: Layout, machine: Machine, devices: Mapping[str, Devices]) -> None:
        self._context = context
        self._models: dict[str, ModelRole] = {}
        self._workers: list[WorkerGroup] = []
        # Threads of workers that run at once must add up to the cores, or they spin against each other.
        nodes = max((len(group.bundles) for group in layout.groups if group.spread), default=1)
        self._threads = max(1, machine.cores // math.ceil(sum(group.size for group in layout.groups) / nodes))

        for placed in devices.values():
            if names := [name for name in LOAD_ORDER if name in placed.layout.roles]:
                ranks = [[device] for device in range(placed.layout.size)]
                workers = self._add_workers(placed, ranks, trained="actor" in names or "critic" in names)
                for name in names:
                    self._models[name] = ModelRole(name, placed, context, workers, alone=len(names) == 1)
        self.actor = self._models["actor"]
        self.critic = self._models.get("critic")
        self.ref = self._models.get("ref")
        if self.ref and context.config.uses_lora:  # the same weights, so there is nothing to hand over
            self.ref.resident = self.actor.resident
        self.reward = self._models.get("reward")
        self.trained = [role for role in (self.actor, self.critic) if role]
        self.generator = self._add_generator(layout, machine, devices[layout.group_of("rollout").name])

    def _add_workers(self, placed: Devices, ranks: list[list[int]], trained: bool = False) -> WorkerGroup:
        timeout = self._context.config.cluster.call_timeout
        self._workers.append(WorkerGroup(placed.placement, ranks, self._threads, timeout, trained=trained))
        return self._workers[-1]

    def _add_generator(self, layout: Layout, machine: Machine, placed: Devices) -> Generator:
        same_group = placed.group is self.actor.group
        same_devices = same_group or machine.inline
        vllm = layout.engine == "vllm"
        transport: Transport
        if same_devices and not vllm:
            # On a GPU, decoding with float32 master weights would cast them all again for every token.
            decodes_well = not layout.gpu or self._context.config.uses_lora
            transport = "shared" if same_group and self.actor.workers.size == 1 and decodes_well else "local"
            engines = [Courier(self.actor.workers, rank) for rank in range(self.actor.workers.size)]
        else:
            transport = "ipc" if same_devices and layout.gpu else "broadcast"
            width = placed.layout.size // layout.engines
            firsts = range(0, placed.layout.size, width)
            engines = [Courier(self._add_workers(placed, [list(range(d, d + width))])) for d in firsts]
        return Generator(placed, self._context, self.actor, engines, transport, vllm)

    async def start(self, checkpoint: Path | None, step: int) -> None:
        """Start the processes, load the models, and give the engines the actor's weights."""

        async def start_group(workers: WorkerGroup) -> None:
            await self._context.start(workers)
            for role in self._models.values():
                if role.workers is workers:
                    await role.load()
                    if checkpoint and role in self.trained:
                        await role.resume(checkpoint, step)

        groups = dict.fromkeys(role.workers for role in self._models.values())
        apart = self.generator.group is not self.actor.group
        await gather(*map(start_group, groups), self.generator.start(load=apart))
        if not apart or self.generator.engines[0].workers is self.actor.workers:
            await self.generator.load(self.generator.engines)  # last, since it sizes its cache to what is left
        await self.generator.sync()

    async def stop(self) -> None:
        # A restart that waits for a new node would hold up the closing of its workers.
        await gather(self.generator.stop_syncing(), *(workers.close() for workers in self._workers))
        await self.generator.stop()  # only now, so that its turn lasts until the engines are gone
        for role in (*self._models.values(), self.generator):
            role.group.forget(role.resident)
