"""Starts child processes, talks to them and ends them. `Child` is for a coroutine, and `BlockingChild` for a thread.

A child is a fresh interpreter, so the application's `__main__` is never imported again. It has a process group of its
own, which a Ctrl-C in the terminal does not reach. The group's leader is a shell that waits on a pipe from the driver
and kills the group when the pipe closes. So however the driver ends, the child and all that it started end too, even
if the child is stuck in native code.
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
from async_rlhf.processes.wire import HEADER, pack, read_message
from async_rlhf.tasks import finish, in_thread

START_TIMEOUT = 600.0  # a file may load a model of its own
EXIT_GRACE = 2.0  # for an idle child to flush its files and run its exit handlers

_GUARD = ("/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0")
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[2:]; from async_rlhf.processes.child import main; main()"


class ChildLostError(Exception):
    """Raised when the child's end of the connection has closed."""


class GuardedProcess:
    """A child's interpreter, with the shell that guards its process group. Every method blocks."""

    def __init__(self) -> None:
        self._guard: subprocess.Popen[bytes] | None = None
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int:
        assert self._child
        return self._child.pid

    def start(self, connection: int, share: Sequence[int] = (), **options: Any) -> None:
        self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
        command = [sys.executable, "-u", "-c", _BOOTSTRAP, str(connection), *map(str, sys.path)]
        self._child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=(connection, *share), process_group=self._guard.pid, **options
        )

    def end(self, grace: float = 0.0) -> str:
        """Kill the child alone unless it ends within `grace` seconds, and say how it ended."""
        if not self._child:
            return "did not start"
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(grace)
        self._child.kill()
        code = self._child.wait()
        return f"exited with code {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"

    def kill_group(self, grace: float = 0.0) -> str:
        """As `end`, and then kill all that the child has started."""
        ending = self.end(grace)
        if self._guard and self._guard.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # the group has ended already
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.communicate()
        return ending


class Child:
    """A child process that runs a user's file, and the driver's connection to it."""

    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter

    def __init__(self) -> None:
        self._process = GuardedProcess()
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
                await in_thread(child._process.start, theirs.fileno(), share)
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
            self._stopping = asyncio.ensure_future(asyncio.to_thread(self._process.kill_group, grace))
        return await finish(self._stopping)

    async def _greeting(self) -> str | None:
        try:
            async with asyncio.timeout(START_TIMEOUT):
                return await self.receive()
        except TimeoutError:
            return f"it was still loading after {START_TIMEOUT:g} s"
        except ChildLostError:
            return f"its process {await self.stop(EXIT_GRACE)}"


class BlockingChild:
    """A child process that runs `entry` as a `Child` does, but need not report that it is ready.

    `send` and `receive` block, and raise TimeoutError after `timeout` seconds. `options` go to `subprocess.Popen`.
    """

    def __init__(self, entry: str, *args: object, timeout: float | None = None, **options: Any) -> None:
        self.process = GuardedProcess()
        self.socket, theirs = socket.socketpair()
        self.socket.settimeout(timeout)
        self._incoming = self.socket.makefile("rb")
        try:
            with theirs:
                self.process.start(theirs.fileno(), **options)
            self.send((entry, args))
        except BaseException:
            self.close()
            raise

    def send(self, message: object) -> None:
        self.socket.sendall(pack(message))

    def receive(self) -> Any:
        """Raises EOFError if the child has ended."""
        return read_message(self._incoming)

    def hang_up(self) -> None:
        """Tell the child that no message follows. It can still answer."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Kill whatever is left of the child and its process group."""
        with self.socket, self._incoming:
            self.process.kill_group()
