"""Devices on Ray: a placement group per device group, and a worker process per device."""

import asyncio
import contextlib
import logging
import os
import pickle
from collections.abc import Sequence
from typing import Any

import anyio
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from async_rlhf.cluster import connection
from async_rlhf.cluster.lifeline import Lifeline, failure_of_ray
from async_rlhf.cluster.ray_process import RayProcess, RayWorker
from async_rlhf.cluster.remote_value import RemoteValue
from async_rlhf.cluster.survey import Node, survey_local, survey_node
from async_rlhf.config import Config
from async_rlhf.errors import PlacementError, WorkerError
from async_rlhf.placement.groups import GroupLayout
from async_rlhf.placement.machine import GpuFault, Machine
from async_rlhf.tasks import finish, gather, in_thread

logger = logging.getLogger(__name__)

SURVEY_TIMEOUT = 45.0  # a node may have to start a process, wait for nvidia-smi, and import torch
CPU_TOKEN = 0.001  # CPU workers may outnumber the cores, so they reserve next to nothing
# One heap for all threads, on huge pages, that keeps what is freed. Otherwise glibc gives each large tensor back to
# the kernel, only to fault its pages in again. It reads these when a process starts.
ALLOCATOR = ":".join(
    f"glibc.malloc.{setting}"
    for setting in ("arena_max=1", "mmap_max=0", f"trim_threshold={2**40}", "hugetlb=1", "tcache_count=0", "mxfast=0")
)
# oneDNN builds a kernel of about 1 MiB for each shape of a product, and each step brings new shapes. Both its cache and
# torch's around it would keep 1,024.
KERNEL_CACHES = dict.fromkeys(("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), "256")


async def _living_ray() -> Lifeline:
    if connection.current().lifeline.cause:
        await in_thread(connection.renew)
    return connection.current().lifeline


def _visible_gpus() -> list[str]:
    return [str(gpu) for gpu in ray.get_gpu_ids()]


class RayPlacement:
    """Devices that are reserved on Ray. The reservation holds the GPUs, so workers of several runs can share one."""

    def __init__(self, group: GroupLayout, gpu: bool, embedded: bool, timeout: float, lifeline: Lifeline) -> None:
        self._ray = lifeline  # that holds the reservation
        self._embedded = embedded
        self._layout = group
        self._timeout = timeout
        self._gpu = gpu
        self._environment = {"HOME": os.path.expanduser("~")} if embedded else {}
        self._bundle_of = [bundle for bundle, count in enumerate(group.bundles) for _ in range(count)]
        self._gpu_ids: list[str] = []
        self._reservation: Any = None
        self._nodes: dict[int, str] = {}  # where each bundle was when its GPUs were found
        self._locating = asyncio.Lock()

    async def locate(self) -> None:
        """Wait for the devices, and find their GPUs. When a node dies, Ray moves its bundles to another."""
        async with self._locating:
            if self._ray.cause:
                await self._move_to_new_ray()
            if self._reservation is None:
                await self._ray.call(self._request)
            try:
                with anyio.move_on_after(self._timeout):
                    return await self._find()
            except ray.exceptions.RayError as error:
                raise failure_of_ray(error) from error
            raise PlacementError(await self._ray.call(_shortfall, self._layout, self._gpu, self._timeout))

    async def _move_to_new_ray(self) -> None:
        if not self._embedded and self._ray is connection.current().lifeline:
            raise WorkerError(f"{self._ray.cause} Start it again, and go on with --ckpt.load_enable.")
        try:
            self._ray = await _living_ray()
        except PlacementError as error:
            raise WorkerError(f"{self._ray.cause} {error}") from error
        self._reservation, self._nodes = None, {}

    async def _find(self) -> None:
        call, wait = self._ray.call, self._ray.wait
        table = await call(ray.util.placement_group_table, self._reservation)
        if table["state"] == "CREATED" and table["bundles_to_node_id"] == self._nodes:
            return
        await wait(await call(self._reservation.ready))
        table = await call(ray.util.placement_group_table, self._reservation)
        if self._gpu:
            self._gpu_ids = [gpu for bundle in await gather(*map(wait, await call(self._probe))) for gpu in bundle]
        self._nodes = table["bundles_to_node_id"]

    def _request(self) -> None:
        bundles = [{"GPU": count} if self._gpu else {"CPU": CPU_TOKEN} for count in self._layout.bundles]
        self._reservation = ray.util.placement_group(bundles, "STRICT_SPREAD" if self._layout.spread else "PACK")

    def _probe(self) -> list[Any]:
        """Ask for each bundle's GPUs. Ray names them only to a task that takes them all."""
        probe = ray.remote(num_cpus=0)(_visible_gpus)
        return [
            probe.options(num_gpus=count, scheduling_strategy=self._strategy(bundle)).remote()
            for bundle, count in enumerate(self._layout.bundles)
        ]

    def _strategy(self, bundle: int) -> PlacementGroupSchedulingStrategy:
        return PlacementGroupSchedulingStrategy(self._reservation, placement_group_bundle_index=bundle)

    async def spawn(self, devices: Sequence[int], threads: int) -> RayProcess:
        """Start a process that sees these devices, which are on one node, and no others."""
        await self.locate()
        lifeline = self._ray
        environment = self._environment | {
            "CUDA_VISIBLE_DEVICES": ",".join(self._gpu_ids[device] for device in devices) if self._gpu else "",
            "OMP_NUM_THREADS": str(threads),
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }

        def start() -> Any:
            strategy = self._strategy(self._bundle_of[devices[0]])
            options: dict[str, Any] = {"num_cpus": 0, "enable_task_events": False}
            if not self._gpu:  # beside a GPU it would only keep offloaded copies for ever
                options["runtime_env"] = {"env_vars": {"GLIBC_TUNABLES": ALLOCATOR, **KERNEL_CACHES}}
            return (
                ray.remote(RayWorker).options(scheduling_strategy=strategy, **options).remote(environment, os.getcwd())
            )

        return RayProcess(await lifeline.call(start), lifeline)

    async def release(self) -> None:
        if self._reservation is not None:
            with contextlib.suppress(WorkerError):
                await self._ray.call(ray.util.remove_placement_group, self._reservation)


class RayBackend:
    """The `Backend` that runs workers as Ray actors."""

    def __init__(self, embedded: bool) -> None:
        self._embedded = embedded

    async def machine(self, config: Config) -> Machine:
        lifeline = await _living_ray()
        nodes = await lifeline.call(_alive)
        gpus = tuple(count for node in nodes if (count := _count(node, "GPU")))
        if self._embedded:
            return await in_thread(survey_local, config, sum(gpus))
        cores = min((count for node in nodes if (count := _count(node, "CPU"))), default=1)
        gpu = config.cluster.device != "cpu" and bool(gpus)
        used = [node for node in nodes if _count(node, "GPU" if gpu else "CPU")]
        answers: list[Node | None] = await gather(*(_ask(lifeline, node, gpu) for node in used))
        found = [(node, answer) for node, answer in zip(used, answers, strict=True) if answer]
        return Machine(
            gpus_per_node=gpus,
            cores=cores,
            nodes=max(len(used), 1),
            gpu_memory=min((answer.gpu_memory for _, answer in found if answer.gpu_memory), default=None),
            memory=min((answer.memory for _, answer in found), default=None),
            gpu_faults=tuple(
                GpuFault(_name(node), _count(node, "GPU"), answer.fault) for node, answer in found if answer.fault
            ),
        )

    async def place(self, group: GroupLayout, gpu: bool, timeout: float) -> RayPlacement:
        lifeline = await _living_ray()
        # An embedded Ray cannot grow, so there is no point in waiting for what it does not have.
        if self._embedded and await lifeline.call(_never_fits, group, gpu):
            raise PlacementError(await lifeline.call(_shortfall, group, gpu, timeout))
        placement = RayPlacement(group, gpu, self._embedded, timeout, lifeline)
        try:
            await placement.locate()
        except BaseException:
            await finish(placement.release())
            raise
        return placement

    async def store(self, value: Any) -> RemoteValue[Any]:
        """Pickle a value for the workers. The driver must never touch the object store: see `ray_process`."""
        return RemoteValue(pickled=await in_thread(pickle.dumps, value, pickle.HIGHEST_PROTOCOL))


def _alive() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _count(node: dict[str, Any], resource: str) -> int:
    return int(node["Resources"].get(resource, 0))


def _name(node: dict[str, Any]) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"


async def _ask(lifeline: Lifeline, node: dict[str, Any], gpu: bool) -> Node | None:
    """Survey a node. One that does not answer is left out, since the run may never need it."""

    def submit() -> Any:
        # A process that has asked CUDA keeps the GPUs that it saw then, so it must not become a worker.
        task = ray.remote(num_cpus=0, max_retries=0, max_calls=1 if gpu else 0)(survey_node)
        return task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(gpu)

    answer = await lifeline.call(submit)
    try:
        with anyio.fail_after(SURVEY_TIMEOUT):
            return await lifeline.wait(answer)
    except TimeoutError:
        await lifeline.call(ray.cancel, answer, force=True)
        cause = f"It gave no answer within {SURVEY_TIMEOUT:g} s."
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
    logger.warning(
        "The memory and the GPUs of the node %s are unknown, so the plan leaves it out. %s", _name(node), cause
    )
    return None


def _never_fits(group: GroupLayout, gpu: bool) -> bool:
    needs_nodes = group.spread and len(group.bundles) > 1
    return needs_nodes or (gpu and group.size > ray.cluster_resources().get("GPU", 0))


def _shortfall(group: GroupLayout, gpu: bool, timeout: float) -> str:
    kind = "GPU" if gpu else "CPU worker"
    count = len(group.bundles)
    where = f"each of {count} nodes" if group.spread and count > 1 else "one node"
    sets = f"{count} sets of " if count > 1 and not group.spread else ""
    nodes = [node["Resources"] for node in _alive()]
    exists = "; ".join(f"{node.get('GPU', 0):g} GPU(s) and {node.get('CPU', 0):g} core(s)" for node in nodes)
    free = f", of which {ray.available_resources().get('GPU', 0):g} GPU(s) are free" if gpu else ""
    return (
        f"Cannot place the device group {group.name}.\n"
        f"  Asked:  {sets}{group.bundles[0]} {kind}(s) on {where}\n"
        f"  Exists: {len(nodes)} node(s), with {exists}{free}\n"
        "Lower the num_nodes, num_gpus_per_node or vllm.num_engines options, or share devices with the colocation "
        f"flags. If nodes are still joining, raise --cluster.placement_timeout (now {timeout:g} s)."
    )
