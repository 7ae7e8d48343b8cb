"""What runs inside a worker process: one object, whose methods the driver calls by dotted name."""

import asyncio
import inspect
import operator
import pkgutil
import time
import traceback
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, Protocol

from async_rlhf.cluster.stored import Stored
from async_rlhf.errors import AsyncRLHFError, WorkerError


class OutOfMemoryError(WorkerError):
    """The driver adds the role, and the options that would help."""


@dataclass(slots=True)
class Reply:
    start: float  # on the worker's clock
    end: float
    value: Any = None
    error: AsyncRLHFError | None = None
    warnings: list[str] = field(default_factory=list)
    stored: Stored[Any] | None = None


class Process(Protocol):
    """The driver's handle on a worker."""

    def call(self, method: str, args: tuple[Any, ...], keep: bool) -> asyncio.Future[Reply]:
        """With `keep`, the method returns a summary and bulk data, and only the summary comes to the driver.

        The future is done only when the work has really ended.
        """

    async def kill(self) -> None:
        """Return once the worker is gone. Its calls end with WorkerLostError."""


class Worker:
    """Blocking methods run one after another on `thread`, and async ones on the loop."""

    def __init__(self, thread: Executor, ip: str) -> None:
        self.ip = ip
        self.host: Any = None
        self._thread = thread

    def create(self, factory: str, *args: Any) -> None:
        """Make the hosted object, from a name like "package.module:Class", so that only workers import it."""
        self.host = pkgutil.resolve_name(factory)(self.ip, *args)

    async def call(self, method: str, args: tuple[Any, ...]) -> Reply:
        reply = Reply(time.time(), 0.0)

        def run() -> Any:
            reply.start = time.time()  # queueing for the thread is not work
            return target(*args)

        try:
            target = self.create if method == "create" else operator.attrgetter(method)(self.host)
            if inspect.iscoroutinefunction(target):
                reply.value = await target(*args)
            else:
                reply.value = await asyncio.get_running_loop().run_in_executor(self._thread, run)
        except Exception as error:
            reply.error = portable(error)
        reply.end = time.time()
        return reply


def portable(error: BaseException) -> AsyncRLHFError:
    """An error that the driver can unpickle without the library that raised it."""
    if isinstance(error, AsyncRLHFError):
        return error
    text = str(error).lower()
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        described: WorkerError = OutOfMemoryError(str(error))
    else:
        described = WorkerError(f"{type(error).__name__}: {error}\n\n{''.join(traceback.format_exception(error))}")
    described.__cause__ = error  # for pdb, in inline mode
    return described
