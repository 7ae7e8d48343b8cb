"""Notices that Ray has died, on a thread of its own. Looks are counted, so a job that was suspended is not blamed."""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import psutil

from async_rlhf.cluster import ray_private
from async_rlhf.cluster.lifeline import Lifeline
from async_rlhf.processes.ending import is_alive, is_stopped, kill_session

EMBEDDED_INTERVAL = 0.1
FROZEN_AFTER = 15.0
JOINED_INTERVAL = 1.0
SILENT_AFTER = 30.0  # a GCS with fault tolerance may come back
_VITAL = {"gcs_server": "GCS", "raylet": "raylet"}  # the raylet ends by itself when one of its agents does

Look = Callable[[], str | None]  # gives the cause of death


@contextlib.contextmanager
def _watching(lifeline: Lifeline, look: Look, interval: float) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        while not (lifeline.cause or done.wait(interval)):
            if cause := look():
                lifeline.cut(cause)

    thread = threading.Thread(target=watch, name="async-rlhf-ray-watch", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def watching_embedded(lifeline: Lifeline, owner: psutil.Process) -> AbstractContextManager[None]:
    vital = {"owning process": owner}
    for child in owner.children():
        with contextlib.suppress(psutil.Error):
            if child.name() in _VITAL:
                vital[_VITAL[child.name()]] = child
    stopped = dict.fromkeys(_VITAL.values(), 0.0)

    def look() -> str | None:
        if cause := find_fault():
            lifeline.cut(cause)
            # At once, since a GCS that reports a dead node makes the driver write to the dead object store.
            kill_session(owner.pid, timeout=5)
        return cause

    def find_fault() -> str | None:
        for name, process in vital.items():
            if not is_alive(process):
                return f"The embedded Ray's {name} died."
            if name in stopped:
                stopped[name] = stopped[name] + EMBEDDED_INTERVAL if is_stopped(process) else 0.0
                if stopped[name] >= FROZEN_AFTER:
                    return f"The embedded Ray's {name} was frozen for {FROZEN_AFTER:g} s."
        return None

    return _watching(lifeline, look, EMBEDDED_INTERVAL)


def watching_joined(lifeline: Lifeline) -> AbstractContextManager[None]:
    raylet = ray_private.own_raylet_address()
    silent = 0.0

    def look() -> str | None:
        nonlocal silent
        try:
            socket.create_connection(raylet, timeout=1).close()
        except ConnectionRefusedError:
            return "The joined Ray's raylet on this machine died."
        except OSError:
            pass  # the GCS knows more
        if (alive := ray_private.own_node_is_alive(timeout=1)) is False:
            return "The joined Ray has marked this machine's node as dead."
        silent = 0.0 if alive else silent + JOINED_INTERVAL + 1
        return f"The joined Ray's GCS gave no answer for {SILENT_AFTER:g} s." if silent >= SILENT_AFTER else None

    return _watching(lifeline, look, JOINED_INTERVAL)
