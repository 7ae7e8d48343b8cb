"""The driver's handle on a child process.

A child is a fresh interpreter, so the host's `__main__` is never imported again. It has a process group of its own,
which a Ctrl-C in the terminal does not reach. The group's leader is a shell that waits on a pipe from the driver and
kills the group when the pipe closes. So however the driver ends, the child and all that it started end too, even if
the child is stuck in native code.
"""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from async_rlhf.errors import RewardError
from async_rlhf.processes.wire import HEADER, pack
from async_rlhf.tasks import finish, in_thread

START_TIMEOUT = 600.0  # a file may load a model of its own
EXIT_GRACE = 2.0  # for an idle child to flush its files and run its exit handlers

_GUARD = ("/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0")
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[2:]; from async_rlhf.processes.child import main; main()"


class ChildLostError(Exception):
    """The child's end of the connection has closed."""


class Child:
    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter

    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []  # the guard, then the child
        self._stopping: asyncio.Future[str] | None = None

    @classmethod
    async def start(cls, title: str, entry: str, *args: object, share: Sequence[int] = ()) -> "Child":
        """Run `entry`, like "module:function", on a channel and `args`, and wait until it reports that it is ready.

        `title` names the child in errors. It inherits the file descriptors in `share`.
        """
        child = cls()
        ours, theirs = socket.socketpair()
        with theirs:
            child._reader, child._writer = await asyncio.open_unix_connection(sock=ours)
            try:
                await in_thread(child._spawn, theirs.fileno(), share)
                theirs.close()
                child.send((entry, args))
                problem = await child._greeting()
                if problem:
                    raise RewardError(f"{title} cannot be loaded: {problem}")
            except BaseException:
                await child.stop()
                raise
        return child

    @property
    def gone(self) -> bool:
        return self._stopping is not None or self._reader.at_eof()

    def send(self, message: object) -> None:
        """Queue a message. That the child has died shows in `receive`."""
        if not self._writer.is_closing():
            self._writer.write(pack(message))

    async def receive(self) -> Any:
        try:
            (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            return pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            raise ChildLostError from None

    async def stop(self, grace: float = 0.0) -> str:
        """Hang up, kill the process group after `grace` seconds at most, and say how the child ended."""
        if self._stopping is None:
            self._writer.transport.abort()
            self._stopping = asyncio.ensure_future(asyncio.to_thread(self._reap, grace))
        return await finish(self._stopping)

    async def _greeting(self) -> str | None:
        try:
            async with asyncio.timeout(START_TIMEOUT):
                return await self.receive()
        except TimeoutError:
            return f"it was still loading after {START_TIMEOUT:g} s"
        except ChildLostError:
            return f"its process {await self.stop(EXIT_GRACE)}"

    def _spawn(self, connection: int, share: Sequence[int]) -> None:
        guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
        self._processes.append(guard)
        command = [sys.executable, "-u", "-c", _BOOTSTRAP, str(connection), *map(str, sys.path)]
        self._processes.append(
            subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=(connection, *share), process_group=guard.pid)
        )

    def _reap(self, grace: float) -> str:
        if not self._processes:
            return "did not start"
        guard, child = self._processes[0], self._processes[-1]
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(grace)
        with contextlib.suppress(ProcessLookupError, PermissionError):  # the group has ended already
            os.killpg(guard.pid, signal.SIGKILL)
        child.kill()  # in case it has left the group
        guard.communicate()
        code = child.wait()
        return f"exited with code {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"
