"""Ends processes for certain. A killed one holds its memory and its devices for a while, so these functions block."""

import contextlib
import os
import time
from collections.abc import Sequence

import psutil


def kill_all(processes: Sequence[psutil.Process], timeout: float) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    wait_for_end(processes, timeout)


def wait_for_end(processes: Sequence[psutil.Process], timeout: float) -> None:
    """Wait until all have ended. `psutil.wait_procs` also waits for an orphan to be reaped, which may never happen."""
    deadline = time.monotonic() + timeout
    while (processes := [process for process in processes if is_alive(process)]) and time.monotonic() < deadline:
        psutil.wait_procs(processes, timeout=0.05)


def kill_session(leader: int, timeout: float) -> None:
    """Kill all that the leader has started, also those whose parent has died. This process is spared."""
    members = set()
    for pid in set(psutil.pids()) - {os.getpid()}:
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) == leader:
                members.add(psutil.Process(pid))
    with contextlib.suppress(OSError, psutil.Error):
        if os.getsid(leader) == leader:
            members.update(psutil.Process(leader).children(recursive=True))
    kill_all(list(members), timeout)


def is_stopped(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def is_alive(process: psutil.Process) -> bool:
    """Whether a process still runs. A zombie counts while it has threads, since only the last frees the memory."""
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False
