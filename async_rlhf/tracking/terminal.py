"""Keeps the command line's terminal for the run's own messages. Everything else goes to a log file."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Self, TextIO

from async_rlhf.errors import FolderError
from async_rlhf.tracking.display import Display
from async_rlhf.tracking.files import open_to_write
from async_rlhf.tracking.text import printable


@contextlib.contextmanager
def noise_to(log: Path | None) -> Iterator[tuple[TextIO, TextIO]]:
    """Send standard output and error to `log`, those of C code and child processes too. Yields the real two."""
    if log is None:
        yield sys.stdout, sys.stderr
        return
    with contextlib.ExitStack() as stack:
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(open_to_write(log, "ab", private=True))
        except OSError as error:
            raise FolderError(f"Cannot write {log}: {error.strerror}. Check --ckpt.output_dir.") from error
        real = []
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            stream.flush()
            real.append(open(os.dup(descriptor), "w", buffering=1, errors="replace"))  # noqa: SIM115
            stack.callback(_restore, real[-1], descriptor, stream)
            os.dup2(file.fileno(), descriptor)
        yield real[0], real[1]


def _restore(real: TextIO, descriptor: int, stream: TextIO) -> None:
    with contextlib.suppress(OSError):
        stream.flush()
    os.dup2(real.fileno(), descriptor)
    with contextlib.suppress(OSError):  # a closed pipe must not hide how the run ended
        real.close()


class Messages(logging.Handler):
    """Shows this package's log records: the plan and news on `out`, warnings on `err`, or both above the display."""

    def __init__(self, out: TextIO, err: TextIO) -> None:
        super().__init__()
        self._out, self._err = out, err
        self._display: Display | None = None
        self._logger = logging.getLogger("async_rlhf")

    def __enter__(self) -> Self:
        self._logger.addHandler(self)
        self._logger.setLevel(logging.INFO)
        self._logger.propagate = False  # a library may have given the root logger a handler
        return self

    def __exit__(self, *_: object) -> None:
        self._logger.removeHandler(self)
        self._logger.setLevel(logging.NOTSET)
        self._logger.propagate = True

    @contextlib.contextmanager
    def through(self, display: Display) -> Iterator[None]:
        self._display = display if self._out.isatty() else None
        try:
            yield
        finally:
            self._display = None

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self.show(f"warning: {record.getMessage()}")
        else:
            self.show(record.getMessage(), self._out)

    def show(self, text: str, stream: TextIO | None = None) -> None:
        if self._display:
            self._display.message(text)
        else:
            with contextlib.suppress(OSError):
                print(printable(text), file=stream or self._err, flush=True)
