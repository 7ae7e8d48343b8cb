"""Tells a frozen worker from a busy one.

A worker's Python may be silent for minutes, in an import or in a C call that holds the GIL. So it is not asked. Ray's
native threads greet every new connection to the worker, and stop doing so only when the whole process stands still.
Looks are counted instead of seconds, so a driver that was itself held up does not blame the worker.
"""

import asyncio
import contextlib
import time
from collections import Counter

import psutil

from async_rlhf.processes.ending import is_stopped
from async_rlhf.tasks import cancel, in_thread

LOOKS = 10  # in a row, over the timeout
_HELLO = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


async def until_silent(address: tuple[str, int], local: psutil.Process | None, timeout: float) -> None:
    """Return once the worker at this address has stood still for `timeout` seconds.

    `local` is its process, if that runs on this machine. Then a worker that only waits for a core is not blamed.
    """
    missed, used = 0, 0.0
    while missed < LOOKS:
        greeting = asyncio.create_task(_is_greeted(address))
        try:
            await asyncio.sleep(timeout / LOOKS)
            if greeting.done() and greeting.result():
                missed = 0
                continue
        finally:
            await cancel([greeting])
        before, (used, waiting) = used, await in_thread(_activity, local) if local else (0.0, False)
        missed = 0 if waiting or (missed and used > before) else missed + 1


async def _is_greeted(address: tuple[str, int]) -> bool:
    """Whether the worker answers or hangs up. The kernel accepts a connection even for a frozen process."""
    try:
        reader, writer = await asyncio.open_connection(*address)
    except ConnectionRefusedError:
        return False
    except OSError:  # this side may be short of descriptors or ports, and Ray reports a node that is gone
        return True
    try:
        writer.write(_HELLO)
        with contextlib.suppress(OSError):
            await reader.read(1)
        return True
    finally:
        writer.transport.abort()


def _activity(process: psutil.Process) -> tuple[float, bool]:
    """The CPU time that it has used, and whether one of its threads is waiting for a core."""
    try:
        used = sum(process.cpu_times()[:2])
        threads = [psutil.Process(thread.id) for thread in process.threads()] if psutil.LINUX else [process]
        return used, any(thread.status() == psutil.STATUS_RUNNING for thread in threads)
    except psutil.Error:
        return 0.0, False


def wait_for_stopped_child(timeout: float) -> None:
    """Return once a child process is frozen. A worker's own threads answer even when vLLM's do not. Blocking."""
    stopped: Counter[psutil.Process] = Counter()
    looks = LOOKS // 2  # each reads the whole table of processes
    while max(stopped.values(), default=0) <= looks:
        time.sleep(timeout / looks)
        children = psutil.Process().children(recursive=True)
        stopped = Counter({child: stopped[child] + 1 for child in children if is_stopped(child)})
