"""What runs first in a child process: the channel to the driver, and the loading of a user's file."""

import contextlib
import importlib.machinery
import importlib.util
import io
import os
import pkgutil
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from async_rlhf.errors import RewardError
from async_rlhf.processes.signals import outlive_stop_signals
from async_rlhf.processes.wire import pack, read_message


class HungUp(BaseException):
    """Raised when the driver has closed the channel, so the process should end."""


class ParentPipe:
    """The child's end of its connection to the driver. It blocks. Any thread may send, and one may receive."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._incoming = self._socket.makefile("rb")
        self._sending = threading.Lock()
        # The driver learns of our death when the socket closes, so no process of the user's may hold it open.
        self._socket.set_inheritable(False)
        os.register_at_fork(after_in_child=self._disown)

    def send(self, message: object) -> None:
        data = pack(message)
        with self._sending, contextlib.suppress(ConnectionError):  # `receive` reports that
            self._socket.sendall(data)

    def receive(self) -> Any:
        try:
            return read_message(self._incoming)
        except EOFError:
            raise HungUp from None

    @contextlib.contextmanager
    def starting(self, path: str | None = None) -> Iterator[None]:
        """Tell the driver that the block succeeded, or else in one line why not and where in the file at `path`."""
        try:
            yield
        except (Exception, SystemExit) as error:
            self.send(_in_short(error, path))
            raise HungUp from None
        self.send(None)

    def _disown(self) -> None:
        if (descriptor := self._socket.detach()) >= 0:
            os.close(descriptor)


def load_file(path: str) -> ModuleType:
    """Import a file so that, as in a script, it can import the files beside it."""
    file = Path(path)
    sys.path.insert(0, str(file.parent))
    sys.argv[:] = [path]
    name = f"user_{file.stem}" if file.stem in sys.modules else file.stem
    loader = importlib.machinery.SourceFileLoader(name, path)
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _in_short(error: BaseException, path: str | None) -> str:
    if isinstance(error, RewardError):
        return str(error)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")


def main() -> None:
    outlive_stop_signals()
    for stream in (sys.stdout, sys.stderr):  # whole lines, since several children print to one terminal
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)
    channel = ParentPipe(int(sys.argv[1]))
    with contextlib.suppress(HungUp):
        entry, args = channel.receive()
        pkgutil.resolve_name(entry)(channel, *args)
