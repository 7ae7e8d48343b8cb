"""Inline mode: one device in the driver's own process, without Ray, for pdb and profilers."""

import asyncio
import contextlib
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from async_rlhf.cluster.remote_value import RemoteValue
from async_rlhf.cluster.survey import survey_local
from async_rlhf.cluster.worker import CallResult, Worker
from async_rlhf.config import Config
from async_rlhf.placement.groups import GroupLayout
from async_rlhf.placement.machine import Machine
from async_rlhf.tasks import acquire, in_thread, spawn


class InlineProcess:
    """A worker that runs in the driver's process."""

    ray_lost = None

    def __init__(self, thread: Executor) -> None:
        self._worker = Worker(thread, "127.0.0.1")
        self._calls: set[asyncio.Task[CallResult[Any]]] = set()

    def call(self, method: str, args: tuple[Any, ...], keep: bool) -> asyncio.Future[CallResult[Any]]:
        return spawn(self._calls, self._run(method, args, keep))

    async def _run(self, method: str, args: tuple[Any, ...], keep: bool) -> CallResult[Any]:
        reply = await self._worker.call(method, args)
        if keep and not reply.error:
            reply.value, reply.stored = reply.value[0], RemoteValue(value=reply.value[1])
        return reply

    async def until_unresponsive(self, timeout: float) -> str:
        """It never returns, since this worker cannot freeze unless the driver does."""
        return await asyncio.get_running_loop().create_future()

    async def kill(self) -> None:
        """A thread cannot be killed, so this ends generation and waits for all other work."""
        await asyncio.gather(*self._calls, self._worker.call("interrupt", ()), return_exceptions=True)
        await self._worker.call("close", ())
        self._worker.instance = None


class InlinePlacement:
    """Inline mode's one device, which needs no reservation."""

    def __init__(self, thread: Executor) -> None:
        self._thread = thread

    async def spawn(self, devices: Sequence[int], threads: int) -> InlineProcess:
        return InlineProcess(self._thread)

    async def release(self) -> None:
        """Nothing was reserved."""


class InlineBackend:
    """The `Backend` of inline mode."""

    def __init__(self, thread: Executor) -> None:
        self._thread = thread

    async def machine(self, config: Config) -> Machine:
        return replace(await in_thread(survey_local, config), inline=True)

    async def place(self, group: GroupLayout, gpu: bool, timeout: float) -> InlinePlacement:
        return InlinePlacement(self._thread)

    async def store(self, value: Any) -> RemoteValue[Any]:
        return RemoteValue(value=value)


async def open_inline(stack: contextlib.AsyncExitStack) -> InlineBackend:
    # One thread for all workers, since loading models is not thread-safe.
    return InlineBackend(
        await acquire(stack, lambda: ThreadPoolExecutor(1, "async-rlhf-worker"), ThreadPoolExecutor.shutdown)
    )
