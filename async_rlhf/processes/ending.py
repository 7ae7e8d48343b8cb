"""Ending processes for certain. A killed one holds its memory and its devices for a while, so these block."""

import contextlib
import time
from collections.abc import Sequence

import psutil


def kill_all(processes: Sequence[psutil.Process], timeout: float) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    wait_for_end(processes, timeout)


def wait_for_end(processes: Sequence[psutil.Process], timeout: float) -> None:
    """Unlike `psutil.wait_procs`, this does not wait for an orphan to be reaped, which in a container may be never."""
    deadline = time.monotonic() + timeout
    while (processes := [process for process in processes if _is_alive(process)]) and time.monotonic() < deadline:
        psutil.wait_procs(processes, timeout=0.05)


def _is_alive(process: psutil.Process) -> bool:
    """A process shows as a zombie once its main thread has ended, but only its last thread frees the memory."""
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False
