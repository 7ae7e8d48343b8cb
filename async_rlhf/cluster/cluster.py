"""`Cluster` owns the Ray connection, the placement groups and the device groups."""

import asyncio
import contextlib
import importlib
from collections.abc import AsyncIterator, Hashable
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from async_rlhf.cluster import connection
from async_rlhf.cluster.device_group import DeviceGroup
from async_rlhf.cluster.inline import open_inline
from async_rlhf.cluster.remote_value import RemoteValue
from async_rlhf.cluster.spares import Spares
from async_rlhf.cluster.worker import Placement
from async_rlhf.config import Config
from async_rlhf.errors import PlacementError
from async_rlhf.placement.groups import GroupLayout
from async_rlhf.placement.layout import Layout
from async_rlhf.placement.machine import Machine
from async_rlhf.tasks import acquire, finish, in_thread

WORKER_CLASS = "async_rlhf.worker.model_worker:ModelWorker"  # by name, since importing it takes seconds


class Backend(Protocol):
    """What provides devices and worker processes: Ray, or the driver's own process in inline mode."""

    async def machine(self, config: Config) -> Machine: ...
    async def place(self, group: GroupLayout, gpu: bool, timeout: float) -> Placement: ...
    async def store(self, value: Any) -> RemoteValue[Any]: ...


@dataclass(frozen=True)
class Devices:
    """One of a run's device groups, with the devices that are reserved for it."""

    layout: GroupLayout
    group: DeviceGroup
    placement: Spares


class Cluster:
    """The devices that runs work on. Runs that are given the same `Cluster` share them, one role at a time.

    `address` is a Ray head's HOST:PORT, or "inline" for one device in this process. Without it, the cluster is the
    Ray that this process is connected to, or else the one at RAY_ADDRESS, or else an embedded one on loopback.
    `forward_logs` prints the workers' output on this process's. `worker_class` is internal.
    """

    def __init__(
        self, address: str | None = None, *, forward_logs: bool = False, worker_class: str = WORKER_CLASS
    ) -> None:
        self.worker_class = worker_class
        self._address = address
        self._forward_logs = forward_logs
        self._users = 0
        self._backend: Backend | None = None
        self._cleanup = contextlib.AsyncExitStack()
        self._placed: dict[Hashable, list[Devices]] = {}  # each run's view of the same devices
        self._opening = asyncio.Lock()
        self._placing = asyncio.Lock()

    async def __aenter__(self) -> Self:
        # Every run enters too, so the connection lasts until the last of them has left.
        async with self._opening:
            if not self._users:
                async with contextlib.AsyncExitStack() as stack:
                    if self._address == "inline":
                        self._backend = await open_inline(stack)
                    else:
                        self._backend = await _open_ray(stack, self._address, self._forward_logs)
                    self._cleanup = stack.pop_all()
            self._users += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        await finish(self._leave())

    async def _leave(self) -> None:
        async with self._opening:
            self._users -= 1
            if not self._users:
                await self._cleanup.aclose()


class Reservations:
    """One run's access to a cluster that it has entered."""

    def __init__(self, cluster: Cluster) -> None:
        assert cluster._backend
        self.backend = cluster._backend
        self._placed = cluster._placed
        self._placing = cluster._placing

    @contextlib.asynccontextmanager
    async def reserve(self, layout: Layout, timeout: float) -> AsyncIterator[dict[str, Devices]]:
        """Devices for each group, by its name. Runs share those of groups with the same first role and shape."""
        held: dict[Hashable, Devices] = {}
        try:
            async with self._placing:
                # Large bundles first, so that small ones do not fragment the nodes.
                for group in sorted(layout.groups, key=lambda group: -max(group.bundles)):
                    key = (group.roles[0], group.bundles, layout.gpu)
                    if others := self._placed.get(key):
                        held[key] = replace(others[0], layout=group)
                    else:
                        held[key] = Devices(group, DeviceGroup(group.name), await self._place(group, layout, timeout))
                    self._placed.setdefault(key, []).append(held[key])
            yield {devices.layout.name: devices for devices in held.values()}
        finally:
            await finish(self._release(held))

    async def _place(self, group: GroupLayout, layout: Layout, timeout: float) -> Spares:
        try:
            return Spares(await self.backend.place(group, layout.gpu, timeout))
        except PlacementError as error:
            if len(layout.groups) == 1:
                raise
            sizes = ", ".join(f"{other.name} {other.size}" for other in layout.groups)
            total = sum(other.size for other in layout.groups)
            raise PlacementError(f"{error}\nThe whole run asks for {total} devices: {sizes}.") from None

    async def _release(self, held: dict[Hashable, Devices]) -> None:
        for key, devices in held.items():
            self._placed[key].remove(devices)
            if not self._placed[key]:
                del self._placed[key]
                await devices.placement.release()


async def _open_ray(stack: contextlib.AsyncExitStack, address: str | None, forward_logs: bool) -> Backend:
    opened = await acquire(stack, lambda: connection.connect(address, forward_logs), lambda _: connection.disconnect())
    module = await in_thread(importlib.import_module, "async_rlhf.cluster.ray_backend")
    return module.RayBackend(opened.embedded)
