"""The checks of the cluster and its workers. Each returns what it found, or raises."""

import os
import secrets
import shutil
from collections import Counter, defaultdict

from filelock import FileLock, Timeout

from async_rlhf.cluster.calls import Call
from async_rlhf.doctor import system
from async_rlhf.doctor.bench import Bench, worker
from async_rlhf.doctor.checks import MismatchError, SkippedError
from async_rlhf.doctor.options import is_installed
from async_rlhf.errors import PlacementError
from async_rlhf.models.cuda import Build
from async_rlhf.placement.layout import check_gpus
from async_rlhf.tasks import in_thread

COMPARED = ("Python ", "torch ", "async-rlhf ", "transformers ", "vllm ")  # of the versions


async def cluster(bench: Bench) -> str:
    if bench.joined:
        return f"joined Ray, which has {bench.machine.nodes} node(s)"
    if not bench.machine.inline:
        return "an embedded Ray started"
    if not is_installed("ray"):
        raise SkippedError("Ray is not installed, so the checks run inline, as runs must: --cluster.address inline")
    raise SkippedError("inline, without Ray")


async def driver(bench: Bench) -> str:
    machine = bench.machine
    check_gpus(bench.config, machine)
    if machine.gpu_faults:
        raise PlacementError("\n".join(f"On {fault.node}: {fault.cause}" for fault in machine.gpu_faults))
    if bench.config.cluster.device == "cpu":
        raise SkippedError("--cluster.device is cpu")
    if not machine.gpus_per_node and bench.config.cluster.device == "cuda":
        raise PlacementError("--cluster.device is cuda, but no node has given Ray a GPU. Check `ray status`.")
    if not machine.gpus_per_node:
        raise SkippedError("there is no GPU, so the checks run on CPUs")
    return f"{sum(machine.gpus_per_node)} GPU(s), with a driver that suits torch {Build.installed().version}"


async def layout(bench: Bench) -> str:
    planned = bench.layout()
    groups = ", ".join(f"{'+'.join(group.roles)} on {group.size}" for group in planned.groups)
    return f"{groups} {'GPU(s)' if planned.gpu else 'CPU worker(s)'}"


async def workers(bench: Bench) -> str:
    found = await bench.ask_all(lambda _: Call.of(worker.describe))
    lines = [f"{len(found)} started, and computed a matrix product"]
    if bench.joined:
        nodes = Counter((each["node"], each["GPUs"], " ".join(each["environment"].split())) for each in found)
        lines += [f"{count} on {node}; GPUs: {gpus} {env}".strip() for (node, gpus, env), count in nodes.items()]
    return "\n".join(lines)


async def versions(bench: Bench) -> str:
    if not bench.joined:
        raise SkippedError("the workers run on this machine")
    holders = defaultdict(set)
    for each in [
        {"node": "the driver", "versions": system.versions()},
        *await bench.ask_all(lambda _: Call.of(worker.describe)),
    ]:
        holders[", ".join(part for part in each["versions"].split(", ") if part.startswith(COMPARED))].add(each["node"])
    if len(holders) > 1:
        raise MismatchError("\n".join(f"{', '.join(sorted(nodes))}: {listed}" for listed, nodes in holders.items()))
    return "the nodes have the driver's"


async def collectives(bench: Bench) -> str:
    sharded = [ranks for group, ranks in (await bench.groups()).items() if group.spread and ranks.size > 1]
    if not sharded:
        raise SkippedError("each model has one device")
    for ranks in sharded:
        replies = await ranks.call(ranks.each(Call.of(worker.collectives)), label="A collective")
    sizes = " and ".join(str(ranks.size) for ranks in sharded)
    return f"{replies[0].value} reduces, broadcasts, gathers, scatters and trades exactly, over {sizes} ranks"


async def attention(bench: Bench) -> str:
    return "\n".join(dict.fromkeys(await bench.ask_all(lambda _: Call.of(worker.attention))))


async def storage(bench: Bench) -> str:
    folders, word = bench.case.storage, secrets.token_hex(8)

    def write() -> None:
        for folder in folders.values():
            folder.mkdir(exist_ok=True)
            with FileLock(folder / "lock", timeout=0):
                try:
                    with FileLock(folder / "lock", timeout=0):
                        raise MismatchError(f"Locks do not hold in {folder.parent}, so two runs could overwrite it.")
                except Timeout:
                    (folder / "new").write_text(word)
                    os.replace(folder / "new", folder / "driver")

    def read(count: int) -> str:
        for folder in folders.values():
            if not all(path.exists() and path.read_text() == word for path in (folder / str(n) for n in range(count))):
                raise MismatchError(f"The driver cannot read what the workers wrote in {folder.parent}.")
        free = {folder.parent: shutil.disk_usage(folder).free / 2**30 for folder in folders.values()}
        where = " and ".join(f"{folder} ({gib:.0f} GiB free)" for folder, gib in free.items())
        return f"the driver and the workers read each other's files in {where}"

    await in_thread(write)
    return await in_thread(
        read, len(await bench.ask_all(lambda number: Call.of(worker.exchange_files, folders, str(number))))
    )


async def sharding(bench: Bench) -> str:
    if (await bench.actor()).size == 1:
        raise SkippedError("the actor has one device")
    return await bench.ask_actor(Call.of(worker.sharding))


async def precision(bench: Bench) -> str:
    return await bench.ask_actor(Call.of(worker.precision))


async def update(bench: Bench) -> str:
    return await bench.ask_actor(Call.of(worker.update, False))


async def offload(bench: Bench) -> str:
    config = bench.config
    if not (bench.layout().gpu or config.ds.enable_sleep or config.ds.adam_offload):
        raise SkippedError("CPUs have nothing to offload")
    return await bench.ask_actor(Call.of(worker.offload))


async def checkpoint(bench: Bench) -> str:
    if "storage" in bench.case.failed:
        raise SkippedError("it needs storage")
    folder = bench.case.storage["ckpt.path"] / "actor"
    await bench.ask_actor(Call.of(worker.checkpoint, folder))
    await bench.ask_actor(Call.of(worker.checkpoints.finish_saving, "actor"))
    return await bench.ask_actor(Call.of(worker.roll_back, folder))


async def compiled(bench: Bench) -> str:
    if not bench.case.config.train.compile:
        raise SkippedError("--train.compile is off")
    return await bench.ask_actor(Call.of(worker.update, True))
