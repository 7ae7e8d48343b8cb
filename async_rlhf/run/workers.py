"""`RunWorkers`: where a run gets its devices and its workers."""

import contextlib
import importlib.util
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping

from async_rlhf.cluster.cluster import Backend, Cluster, Devices, Reservations
from async_rlhf.config import Config
from async_rlhf.engines.vllm.speculation import check_package
from async_rlhf.errors import OptionsError, PlacementError
from async_rlhf.placement import plan
from async_rlhf.placement.layout import Layout, check_gpus, plan_layout
from async_rlhf.placement.machine import Machine
from async_rlhf.roles.role import WorkerSettings
from async_rlhf.roles.role_set import RoleSet
from async_rlhf.roles.serving_engines import OwnEngines, ServingEngines
from async_rlhf.tasks import IMPORTING, in_thread

PRELOAD_TIMEOUT = 10.0  # devices that are not free by then are waited for later

Preload = Callable[[WorkerSettings], Awaitable[None]]


class RunWorkers(ABC):
    """The devices and the workers of one run: its own, or those of a pool. `open_run` calls these in order."""

    backend: Backend  # once `machine` has been awaited
    worker_class: str

    @abstractmethod
    async def open(self, stack: contextlib.AsyncExitStack, config: Config) -> Config:
        """Refuse what cannot run here, and give the options with those that are decided here."""

    @abstractmethod
    async def preload(self, stack: contextlib.AsyncExitStack, config: Config, start: Preload) -> None:
        """Have `start` start the processes now, if that saves time."""

    @abstractmethod
    async def machine(self, stack: contextlib.AsyncExitStack, config: Config) -> Machine: ...

    @abstractmethod
    async def layout(self, config: Config, machine: Machine) -> Layout: ...

    @abstractmethod
    async def reserve(
        self, stack: contextlib.AsyncExitStack, layout: Layout, timeout: float
    ) -> Mapping[str, Devices]: ...

    @abstractmethod
    def new_roles(self, settings: WorkerSettings) -> RoleSet:
        """The roles of one attempt, not yet started."""

    @abstractmethod
    def serving_engines(self, settings: WorkerSettings) -> ServingEngines:
        """The engines for a run that serves saved versions, not yet started."""


class OwnWorkers(RunWorkers):
    """Devices that the run reserves on a cluster, and processes that it starts on them."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self.worker_class = cluster, cluster.worker_class

    async def open(self, stack: contextlib.AsyncExitStack, config: Config) -> Config:
        if config.rollout.engine == "vllm" and config.cluster.device == "cpu":  # a fault of the GPUs would come first
            await in_thread(require_vllm, config)
        return config

    async def preload(self, stack: contextlib.AsyncExitStack, config: Config, start: Preload) -> None:
        """The processes then import torch and transformers while the driver does the same."""
        if not await in_thread(_starts_workers_early, config):
            return
        await stack.enter_async_context(self._cluster)
        with contextlib.suppress(PlacementError):  # the run meets it again, after it has shown its plan
            machine = await self.machine(stack, config)
            if machine.gpu_faults:
                return
            layout = plan_layout(config, machine)
            devices = await self.reserve(stack, layout, PRELOAD_TIMEOUT)
            await start(WorkerSettings(config, layout, machine, devices, worker_class=self.worker_class))

    async def machine(self, stack: contextlib.AsyncExitStack, config: Config) -> Machine:
        self.backend = Reservations(await stack.enter_async_context(self._cluster)).backend
        return await self.backend.machine(config)

    async def layout(self, config: Config, machine: Machine) -> Layout:
        check_gpus(config, machine)
        layout = plan_layout(config, machine)
        if layout.engine == "vllm":
            await in_thread(require_vllm, config)
        return layout

    async def reserve(self, stack: contextlib.AsyncExitStack, layout: Layout, timeout: float) -> Mapping[str, Devices]:
        return await stack.enter_async_context(Reservations(self._cluster).reserve(layout, timeout))

    def new_roles(self, settings: WorkerSettings) -> RoleSet:
        return RoleSet(settings)

    def serving_engines(self, settings: WorkerSettings) -> ServingEngines:
        return OwnEngines(settings)


def _starts_workers_early(config: Config) -> bool:
    """Whether to preload the workers: only on an embedded Ray, and only if every model's name is known to be right."""
    with IMPORTING:
        return "transformers" not in sys.modules and not config.cluster.address and plan.models_at_hand(config)


def require_vllm(config: Config) -> None:
    if not importlib.util.find_spec("vllm"):
        raise OptionsError(
            "This run generates with vLLM, which is not installed. Install this package with its vllm extra "
            "(pip install '.[vllm]' in the checkout), or pass --rollout.engine transformers, which is slower on GPUs."
        )
    check_package(config)
