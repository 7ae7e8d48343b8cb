"""Ties vLLM's processes to the process that starts them.

vLLM's core does not watch its parent, so it would keep its GPUs for ever after the parent was killed. It has no hook
that runs early enough either. But it is spawned with a pickle of its config, and so is each of its workers.
"""

import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any

CHECK_INTERVAL = 0.2


class ParentWatchdog:
    """An argument for a spawned process, which makes that process die with its parent."""

    def __reduce__(self) -> tuple[Callable[..., "ParentWatchdog"], tuple[Any, ...]]:
        # Any other copy must stay inert, since whoever reads it may not be a child.
        return (_attach, (os.getpid(),)) if get_spawning_popen() else (ParentWatchdog, ())


def _attach(parent: int) -> ParentWatchdog:
    # Ctrl-C in a terminal goes to a whole process group. What it means is for the parent to decide.
    os.setpgid(0, 0)
    threading.Thread(target=_follow, args=(parent,), name="parent_watchdog", daemon=True).start()
    return ParentWatchdog()


def _follow(parent: int) -> None:
    # Linux's parent-death signal is of no use: it fires when the spawning *thread* ends.
    while os.getppid() == parent:
        time.sleep(CHECK_INTERVAL)
    os.kill(os.getpid(), signal.SIGKILL)
