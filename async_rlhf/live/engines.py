"""The engines that answer a live run's users. They read their weights from the disk, and so need no trained role.

Invariants:
- They outlast rollbacks. Each is restarted by itself, and its requests go to another or wait for it.
- No request reaches an engine that has not confirmed a version.
- They take a new version one at a time. Replies in flight go on under it, and new ones prefer the other engines.
- If one cannot load a new version, all go back to the one before.
"""

import asyncio
import contextlib
import logging
from dataclasses import replace

from async_rlhf.checkpoints.versions import Version
from async_rlhf.cluster.calls import Call
from async_rlhf.cluster.cluster import Devices
from async_rlhf.cluster.workers import WorkerGroup
from async_rlhf.engines.engine import Completion, Request
from async_rlhf.errors import CheckpointError, WorkerError, WorkerLostError
from async_rlhf.placement.layout import Layout
from async_rlhf.placement.machine import Machine
from async_rlhf.roles.engine_client import EngineClient, Resumption
from async_rlhf.roles.preemption import Preemption
from async_rlhf.roles.role import Role, WorkerSettings
from async_rlhf.roles.role_set import engine_devices, threads_per_worker
from async_rlhf.tasks import Changes, cancel, finish, gather, spawn
from async_rlhf.weight_sync.checksum import confirm
from async_rlhf.worker import worker
from async_rlhf.worker.messages import EngineRequest

logger = logging.getLogger(__name__)

RESTART_PAUSE = 5.0  # seconds, after a start that failed without a death


class ServingEngines(Role):
    def __init__(self, devices: Devices, settings: WorkerSettings, layout: Layout, machine: Machine) -> None:
        super().__init__("serve", devices, settings)
        self._placement = devices.placement
        self._devices = engine_devices(devices.layout, layout.serving_engines)
        self._threads = threads_per_worker(layout, machine)
        beside_others = len(devices.layout.roles) > 1 or machine.inline
        vllm = layout.engine == "vllm"
        self._load = Call.of(worker.load_vllm, beside_others) if vllm else Call.of(worker.load_engine, False)
        self._wanted: Version | None = None
        self._loaded: set[EngineClient] = set()
        self.holding: dict[EngineClient, Version] = {}  # those that can answer
        self._switching: EngineClient | None = None
        self._one_at_a_time = asyncio.Lock()
        self._share = Preemption(self._pause)
        self._changes = Changes()
        self._keepers: set[asyncio.Task[None]] = set()
        self._proven: Version | None = None  # the last that all engines held
        self._refusal: Exception | None = None  # why they went back to it
        self._running = 0  # engines that have not been given up
        self._failure: Exception = WorkerError("The run has ended.")  # once none is

    @property
    def failure(self) -> Exception | None:
        """Why no engine will answer again."""
        return None if self._running else self._failure

    async def preload(self) -> None:
        await gather(*(self._workers(devices).preload(self.settings.host) for devices in self._devices))

    def start(self, version: Version | None) -> None:
        """Without a version, they start and wait for one."""
        self._wanted, self._running = version, len(self._devices)
        for devices in self._devices:
            spawn(self._keepers, self._keep(devices))

    async def stop(self) -> None:
        await gather(cancel(self._keepers), self._share.close())
        self.group.forget(self.member)

    async def until_up(self) -> None:
        await self._changes.until(lambda: self.holding or not self._running)
        if not self._running:
            raise self._failure

    async def check(self, version: Version) -> None:
        """Raise if the engines could not load it."""

        async def check(engine: EngineClient) -> None:
            with contextlib.suppress(WorkerLostError):  # its successor will
                await self._check(engine, version)

        await gather(*map(check, self.holding))

    async def switch(self, version: Version) -> None:
        """Returns once no other version can answer. If it cannot be loaded, raises once the one before answers."""
        self._wanted, self._refusal = version, None
        self._changes.notify()
        await self._changes.until(lambda: set(self.holding.values()) == {self._wanted} or self.failure)
        if error := self._refusal or self.failure:
            raise error
        self._proven = version

    async def serve(self, request: Request) -> Completion:
        asked = Resumption(replace(request, interactive=True))
        while True:
            await self.until_up()
            async with self.lease(step := self.settings.timeline.step, shared=True, preemptible=True) as lease:
                if not self.holding:
                    continue
                engine = min(self.holding, key=lambda engine: (engine is self._switching, engine.load))
                sent = EngineRequest(asked.under(self.holding[engine].number), for_training=False)
                try:
                    with self.working(), self._share.using(lease, interactive=True):
                        [completion], _ = await engine.generate(self, lease, sent, step)
                except WorkerLostError as error:
                    self.holding.pop(engine, None)
                    await engine.workers.stop(str(error))
                    continue
            if not completion.paused:  # for a role that shares the devices
                return completion
            asked = Resumption(replace(asked.request, begun=completion.tokens()))

    async def _keep(self, devices: list[int]) -> None:
        """Keep one engine running, until its first start fails or the restarts are used up."""
        try:
            while True:
                try:
                    await self._follow(EngineClient(self._workers(devices), name="serve.generate"))
                except WorkerLostError as error:
                    self.settings.count_restart("Restarting a serving engine.", error, serving=True)
                except Exception as error:
                    if not self._proven:
                        raise
                    if self._wanted is self._proven:
                        self.settings.count_restart("Restarting a serving engine.", error, serving=True)
                        await asyncio.sleep(RESTART_PAUSE)
                    else:
                        logger.warning("A serving engine goes back to version %d. %s", self._proven.number, error)
                        self._wanted, self._refusal = self._proven, error
                        self._changes.notify()
        except Exception as error:
            self._failure = error
            if self._running > 1:
                logger.error("A serving engine has been given up, and the others go on. %s", error)
            elif self._proven:  # or else the start fails, and says why
                logger.error("No serving engine is left, so every request fails until a restart. %s", error)
        finally:
            self._running -= 1
            self._changes.notify()

    async def _follow(self, engine: EngineClient) -> None:
        """Start it, and give it each version that is wanted."""
        workers = engine.workers
        workers.on_loss = self._changes.notify
        try:
            await self.settings.start(workers)
            async with self.lease(step := self.settings.timeline.step, shared=True) as lease:
                await self.call(lease, workers, {0: self._load}, name="serve.load", step=step)
            self._loaded.add(engine)
            while True:
                await self._changes.until(lambda: workers.lost or self.holding.get(engine) is not self._wanted)
                if workers.lost:
                    raise WorkerLostError(workers.lost)
                assert self._wanted
                await self._give(engine, self._wanted)
        finally:
            self._loaded.discard(engine)
            self.holding.pop(engine, None)
            self._changes.notify()
            await finish(gather(workers.close(), engine.stop()))

    async def _give(self, engine: EngineClient, version: Version) -> None:
        if engine not in self.holding:
            try:
                await self._check(engine, version)
            except CheckpointError:
                if version is self._wanted:  # or else it has been replaced and removed meanwhile
                    raise
                return
        async with self._one_at_a_time, self.lease(version.number, shared=True) as lease:
            self._switching = engine
            try:
                with engine.syncing():
                    call = Call.of(worker.load_version, version.folder, version.number)
                    [loaded] = await self.call(lease, engine.workers, {0: call}, name="serve.sync", step=version.number)
            finally:
                self._switching = None
        confirm(version.checksum, [loaded.value])
        self.holding[engine], self._proven = version, self._proven or version
        self._changes.notify()

    async def _check(self, engine: EngineClient, version: Version) -> None:
        call = Call.of(worker.check_version, version.folder, version.checksum)
        await engine.workers.call({0: call}, label="Reading a version")

    def _workers(self, devices: list[int]) -> WorkerGroup:
        """A new group each time, since one never moves to another Ray."""
        cluster = self.settings.config.cluster
        return WorkerGroup(
            self._placement, [devices], self._threads, cluster.call_timeout, liveness_timeout=cluster.liveness_timeout
        )

    def _pause(self) -> None:
        for engine in self.holding:
            engine.pause_interactive(self)

    async def _vacate(self) -> None:
        call = Call.of(worker.vacate_engine, True)
        await gather(*(self.hand_over(engine.workers, call, "vacate") for engine in self._loaded))
