"""The driver's side of a weight sync: the actor sends, the engines receive, and their checksums are compared."""

from collections.abc import Awaitable, Sequence
from typing import TypeVar

from async_rlhf.cluster.calls import Call
from async_rlhf.cluster.device_group import Lease
from async_rlhf.errors import WorkerError, WorkerLostError
from async_rlhf.roles.engine_client import EngineClient
from async_rlhf.roles.model_role import ModelRole
from async_rlhf.roles.role import Role
from async_rlhf.tasks import gather
from async_rlhf.weight_sync.checksum import confirm
from async_rlhf.weight_sync.link import Transport
from async_rlhf.weight_sync.update import WeightUpdate
from async_rlhf.worker import worker

T = TypeVar("T")


class WeightTransfer:
    """Sends an actor's weights to a set of engines. It serves until a send fails or an engine is replaced."""

    def __init__(self, actor: ModelRole, pool: Role, engines: Sequence[EngineClient], transport: Transport) -> None:
        self._actor, self._pool, self._engines, self._transport = actor, pool, engines, transport
        self._linked = False

    async def prepare(self, actor_lease: Lease) -> None:
        """Have the actor make room for engines that share its devices."""
        if self._transport != "shared":
            await self._ask_actor(actor_lease, Call.of(worker.sync.prepare))

    async def send(self, engine_lease: Lease, actor_lease: Lease, version: int, averaged: bool) -> None:
        """`ours` is the engines' lease and `theirs` the actor's. It returns once every engine has confirmed."""
        update = await self._plan(engine_lease, version)
        if not self._linked:
            await self._link(engine_lease, actor_lease)
        send = worker.sync.send_average if averaged else worker.sync.send
        sent, *received = await self._together(
            self._ask_actor(actor_lease, Call.of(send, update)),
            [self._ask(engine_lease, engine, Call.of(worker.sync.receive, update)) for engine in self._engines],
        )
        confirm(sent, received)

    async def _plan(self, lease: Lease, version: int) -> WeightUpdate:
        """Leave a frozen tower out if every engine still has it from an earlier sync."""
        if not (self._pool.settings.config.freezes_tower and self._linked) or self._transport == "shared":
            return WeightUpdate(version)
        needs = await gather(*(self._ask(lease, engine, Call.of(worker.sync.needs)) for engine in self._engines))
        return WeightUpdate(version, "trained").covering(*needs)

    async def _link(self, engine_lease: Lease, actor_lease: Lease) -> None:
        link = await self._ask_actor(actor_lease, Call.of(worker.sync.open_link, self._transport, len(self._engines)))
        if link:
            failures = await self._together(
                self._ask_actor(actor_lease, Call.of(worker.sync.connect_sender, link)),
                [
                    self._ask(engine_lease, e, Call.of(worker.sync.connect_receiver, link, i))
                    for i, e in enumerate(self._engines)
                ],
            )
            if failure := next(filter(None, failures), None):
                raise WorkerLostError(f"The engines could not connect to the actor: {failure}")
        self._linked = True

    async def _together(self, sending: Awaitable[T], receiving: Sequence[Awaitable[T]]) -> list[T]:
        """Run both sides. If an engine fails, the actor is let go gently, since its ranks must survive."""
        failures: list[WorkerError] = []

        async def receive(call: Awaitable[T]) -> T | None:
            try:
                return await call
            except WorkerError as error:
                failures.append(error)
                workers = self._actor.workers
                await workers.call(workers.each(Call.of(worker.sync.abort)), label="Ending the sync")
                return None

        results = await gather(sending, *map(receive, receiving))
        if failures:
            raise failures[0]
        return results

    async def _ask_actor(self, lease: Lease, call: Call[T]) -> T:
        actor, workers = self._actor, self._actor.workers
        return (await actor.call(lease, workers, workers.each(call), name="actor.sync", step=actor.version))[0].value

    async def _ask(self, lease: Lease, engine: EngineClient, call: Call[T]) -> T:
        calls, step = {engine.rank: call}, self._actor.version
        return (await self._pool.call(lease, engine.workers, calls, name="rollout.sync", step=step))[0].value
