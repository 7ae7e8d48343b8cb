"""The rollout role: it sends requests to the least loaded engine, and keeps every engine on the actor's weights.

Invariants:
- No request reaches an engine that has not confirmed its weights, or has discarded them since.
- A sync takes the rollout group before the actor's. Nothing else takes two groups, so there is no deadlock.
- A lost engine is restarted, and its requests are sent again with the same seeds. A stream goes on where it was.
- An episode's turns all go to one engine, which has their cache.
- Only an evaluation's requests get the moving average. The engines change sides when no request is in flight.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from async_rlhf.batch import Batch
from async_rlhf.cluster.calls import Call
from async_rlhf.cluster.cluster import Devices
from async_rlhf.cluster.device_group import Lease
from async_rlhf.engines.engine import Completion, Request
from async_rlhf.errors import WorkerLostError
from async_rlhf.roles.alternation import Alternation
from async_rlhf.roles.engine_client import EngineClient, Resumption
from async_rlhf.roles.model_role import ModelRole
from async_rlhf.roles.preemption import Preemption
from async_rlhf.roles.role import Role, WorkerSettings
from async_rlhf.roles.weight_transfer import WeightTransfer
from async_rlhf.tasks import cancel, gather, spawn
from async_rlhf.weight_sync.link import Transport
from async_rlhf.worker import worker
from async_rlhf.worker.messages import EngineRequest, SampledReply, TrajectoryRef

T = TypeVar("T")


class EnginePool(Role):
    """The engines that sample from the actor's weights: for training, for evaluations and for callers."""

    def __init__(
        self,
        devices: Devices,
        settings: WorkerSettings,
        actor: ModelRole,
        engines: Sequence[EngineClient],
        transport: Transport,
        vllm: bool,
    ) -> None:
        super().__init__("rollout", devices, settings)
        self.engines = engines
        self.version: int | None = None  # that all engines have confirmed
        self._actor = actor
        self._transport = transport
        self._vllm = vllm
        self._link: WeightTransfer | None = None
        self._wanted = Alternation()
        self._averaged = False  # the engines hold the moving average, or are being sent it
        self._episode_numbers = itertools.count()
        self._homes: dict[int, EngineClient] = {}  # by episode
        self._share = Preemption(self._pause_interactive)
        self._last_batch: Batch | None = None  # once it is generated, a sync comes before more is asked for
        self._syncing = asyncio.Lock()
        self._syncs: set[asyncio.Task[None]] = set()
        self._failure: Exception | None = None  # of a sync or a restart; another try would only meet it again

    @property
    def failure(self) -> Exception | None:
        """Why these engines will not answer again. Only new workers would."""
        lost = self._actor.workers.lost
        return None if self._usable() else self._failure or (WorkerLostError(lost) if lost else None)

    async def start(self, *, load: bool = True) -> None:
        """Start the engines that have processes of their own, or that have lost them."""
        engines = [e for e in self.engines if (e.workers.lost or not e.loaded) and e.workers is not self._actor.workers]
        for engine in engines:
            engine.loaded = False
            engine.images.clear()
        await gather(*(self.settings.start(engine.workers) for engine in engines))
        await self.load(engines if load else [])

    async def load(self, engines: Sequence[EngineClient]) -> None:
        if self._vllm:
            call = Call.of(worker.load_vllm, self.group is self._actor.group or self._transport == "ipc")
        else:
            call = Call.of(worker.load_engine, self._transport == "shared")
        if engines:
            async with self.lease(self.settings.timeline.step) as lease:
                await gather(*(self._ask(lease, engine, call, what="load") for engine in engines))
                for engine in engines:
                    engine.loaded = True

    async def stop_syncing(self) -> None:
        await cancel(self._syncs)

    async def stop(self) -> None:
        await gather(self.stop_syncing(), self._share.close(), *(engine.stop() for engine in self.engines))

    def outdate(self) -> None:
        """The actor has other weights under the same version."""
        self.version = None

    def expect_sync_after(self, batch: Batch) -> None:
        """A hint, by which a sleeping vLLM need not save its weights. If it is wrong, it costs one more sync."""
        self._last_batch = batch

    async def sample(
        self, request: Request, step: int, *, averaged: bool = False
    ) -> tuple[list[SampledReply], TrajectoryRef]:
        """Samples to train on. Their tokens stay with the workers."""
        return await self._request(EngineRequest(request, for_training=True), step, averaged)

    @contextlib.contextmanager
    def episode(
        self, step: int, *, averaged: bool = False
    ) -> Iterator[Callable[[Request], Awaitable[list[Completion]]]]:
        """Gives the function that generates one episode's turns."""
        number = next(self._episode_numbers)
        home = self._homes[number] = min(self.engines, key=lambda engine: (engine.episodes, engine.load))
        home.episodes += 1
        try:
            yield lambda request: self.complete(replace(request, episode=number), step, averaged=averaged)
        finally:
            del self._homes[number]
            home.episodes -= 1

    async def complete(self, request: Request, step: int, *, averaged: bool = False) -> list[Completion]:
        return (await self._request(EngineRequest(request, for_training=False), step, averaged))[0]

    async def serve(self, request: Request, step: int) -> Completion:
        """A reply to a caller. After a pause it goes on under the weights of that time."""
        request = replace(request, interactive=True)
        while (completion := (await self.complete(request, step))[0]).paused:
            request = replace(request, begun=completion.tokens())
        return completion

    async def _request(self, request: EngineRequest, step: int, averaged: bool) -> tuple[list[Any], TrajectoryRef]:
        async with self._wanted.side(averaged):
            return await self._send(request, step)

    async def _send(self, request: EngineRequest, step: int) -> tuple[list[Any], TrajectoryRef]:
        asked, interactive = request.request, request.request.interactive
        resumption = Resumption(asked)
        while True:
            async with self.lease(step, shared=True, preemptible=interactive) as lease:
                if self._usable():
                    home = None if asked.episode is None else self._homes.get(asked.episode)
                    engine = home or min(self.engines, key=lambda engine: engine.load)
                    request = request._replace(request=resumption.under(self.version or 0))
                    try:
                        with (
                            self.settings.timeline.phases["generation"],
                            self.working(),
                            self._share.using(lease, interactive),
                        ):
                            return await engine.generate(self, lease, request, step)
                    except WorkerLostError:
                        if engine.workers is self._actor.workers:
                            raise
            await self._sync_unless(self._usable)

    def _pause_interactive(self) -> None:
        for engine in self.engines:
            engine.pause_interactive(self)

    def _usable(self) -> bool:
        if self.version is None or any(engine.workers.lost for engine in self.engines):
            return False
        if self._averaged != self._wanted.averaged:
            return False
        # A shared model changes with the actor, so its version must not lag.
        return self._transport != "shared" or self.version == self._actor.version

    async def sync(self) -> int:
        """Bring every engine to the actor's present weights, or to later ones. Returns their version."""
        wanted = self._actor.version
        async with self._wanted.side(averaged=False):
            await self._sync_unless(lambda: self._usable() and (self.version or 0) >= wanted)
        return self.version or wanted

    async def _sync_unless(self, done: Callable[[], bool]) -> None:
        """In a task of its own: whoever needs it first may be a caller who gives up halfway through a restart."""
        task = spawn(self._syncs, self._restore_until(done))
        await asyncio.wait([task])
        if task.cancelled():
            raise WorkerLostError("The run's workers have been stopped.")
        task.result()

    async def _restore_until(self, done: Callable[[], bool]) -> None:
        async with self._syncing:
            cause: object = None
            while not done():
                if self._failure:
                    raise self._failure
                if self._actor.workers.lost:
                    raise WorkerLostError(self._actor.workers.lost)
                try:
                    if cause := next((e.workers.lost for e in self.engines if e.workers.lost), cause):
                        self.version, self._link = None, None
                        self.settings.count_restart("Restarting an engine.", cause)
                        await self.start()
                    await self._transfer()
                    cause = None
                except WorkerLostError as error:
                    cause = error
                except Exception as error:
                    self._failure = error
                    raise

    async def _transfer(self) -> None:
        actor, step = self._actor, self._actor.version
        link = self._link = self._link or WeightTransfer(actor, self, self.engines, self._transport)
        async with contextlib.AsyncExitStack() as stack:
            if self.group is actor.group:
                async with actor.lease(step):
                    pass  # an engine that is awake gives up its cache, which need not fit beside the actor
                ours = theirs = await stack.enter_async_context(self.lease(step, actor))
                await link.prepare(theirs)
            else:
                # With partial rollouts the sync joins the generation turn, instead of waiting for it to end.
                shared = self.settings.config.train.partial_rollout_enable
                ours = await stack.enter_async_context(self.lease(step, shared=shared))
                theirs = await stack.enter_async_context(actor.lease(step))
            stack.enter_context(self.settings.timeline.phases["broadcast"])
            for engine in self.engines:
                stack.enter_context(engine.syncing())
            try:
                version = actor.version
                if self._averaged != self._wanted.averaged:
                    self.version, self._averaged = None, self._wanted.averaged
                await link.send(ours, theirs, version, self._averaged)
            except BaseException:
                self.version, self._link = None, None
                raise
            self.version = version

    async def _ask(self, lease: Lease, engine: EngineClient, call: Call[T], what: str = "sync") -> T:
        name, step = f"rollout.{what}", self._actor.version
        return (await self.call(lease, engine.workers, {engine.rank: call}, name=name, step=step))[0].value

    async def _vacate(self) -> None:
        running = {engine.workers for engine in self.engines if engine.loaded}
        if self._vllm and (batch := self._last_batch) and batch.members and batch.generated:
            self.version = self._last_batch = None
        call = Call.of(worker.vacate_engine, not (self._vllm and self.version is None))
        await gather(*(self.hand_over(workers, call, "vacate") for workers in running))
        if self._averaged and self._transport == "shared":  # the actor gets its own weights back
            self._averaged = False
            await self.hand_over(self._actor.workers, Call.of(worker.put_average_back), "vacate")
