"""This process's one connection to Ray: the application's, one to a given cluster, or one to an embedded Ray.

Ray allows a process one connection, so this is the package's only global state. It is counted, and closed when its
last user leaves. If its Ray dies, `renew` replaces it for all of them. Everything here blocks.
"""

import contextlib
import importlib.util
import itertools
import os
import secrets
import select
import shutil
import site
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from urllib.parse import urlsplit

import psutil

from async_rlhf.cluster import ray_private, ray_watch
from async_rlhf.cluster.lifeline import Lifeline
from async_rlhf.errors import PlacementError
from async_rlhf.options.base import expand_variables
from async_rlhf.processes.ending import kill_session
from async_rlhf.tasks import IMPORTING

START_TIMEOUT = 120.0
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@dataclass
class RayConnection:
    """How this process has joined Ray, and what it must undo to leave."""

    address: str | None = None  # as it was given, so with any ${NAME} still in it
    embedded: bool = False
    forward_logs: bool = False
    lifeline: Lifeline = field(default_factory=Lifeline)
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


_lock = threading.Lock()
_connection = RayConnection()
_users = 0
_generations = itertools.count()


def is_joined(address: str | None) -> bool:
    """Whether this address leads to a Ray that somebody else has started."""
    return (address or os.environ.get("RAY_ADDRESS") or "local") not in ("inline", "local")


def connect(address: str | None, forward_logs: bool) -> RayConnection:
    """Become a user of the connection."""
    global _connection, _users
    address = address or os.environ.get("RAY_ADDRESS") or None
    with _lock:
        if not _users:
            _connection = _open(None if address == "local" else address, forward_logs)
        elif (
            address not in (None, "local", "auto")
            and (_connection.embedded or _connection.address)
            and _resolve(address) != _resolve(_connection.address)
        ):
            raise PlacementError(
                f"This process already uses {_connection.address or 'an embedded Ray'}, so it cannot also join "
                f"{address}. Give all of its runs the same --cluster.address."
            )
        _users += 1
        return _connection


def current() -> RayConnection:
    """The connection as it is now. Unlike the other functions, this does not block."""
    return _connection


def renew() -> None:
    """If Ray has died, start a new embedded one, or join the same address again."""
    global _connection
    with _lock:
        if cause := (old := _connection).lifeline.cause:
            if not (old.embedded or old.address):
                raise PlacementError(f"{cause} This process called ray.init itself, so it must connect again.")
            old.cleanup.close()
            _connection = _open(old.address, old.forward_logs)


def disconnect() -> None:
    global _users
    with _lock:
        _users -= 1
        if not _users:
            _connection.cleanup.close()


def _resolve(address: str | None) -> str | None:
    return address and expand_variables(address, "--cluster.address")


def _open(address: str | None, forward_logs: bool) -> RayConnection:
    lifeline = Lifeline()
    with contextlib.ExitStack() as cleanup:
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():  # the application's, which stays as it is
            if not sys.modules["ray"].util.client.ray.is_connected():  # Ray Client has no node to look at
                cleanup.enter_context(ray_watch.watching_joined(lifeline))
            return RayConnection(lifeline=lifeline, cleanup=cleanup.pop_all())
        if not importlib.util.find_spec("ray"):
            raise PlacementError(
                "Ray is not installed. Install it, or pass --cluster.address inline to use one device."
            )
        owner = None
        if target := _resolve(address):
            _check_reachable(target)
        else:
            target, owner = cleanup.enter_context(_embedded_ray())
        ray = _import_ray()
        cleanup.enter_context(ray_private.embedded_settings(loopback=target.startswith("127.")))
        cleanup.callback(_leave, ray, lifeline)
        if owner:
            cleanup.enter_context(ray_watch.watching_embedded(lifeline, owner))
        ray_private.hide_warning(ray_private.NO_SIGTERM_HANDLER)  # which is why Ray is started on a thread
        restore = ["PYTHONBREAKPOINT", "RAY_CLIENT_MODE"]  # which Ray sets
        try:
            with IMPORTING, _environment(ray_private.survival_environment(), restore):
                ray_private.reread_environment()
                ray.init(address=target, log_to_driver=forward_logs, configure_logging=False)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise PlacementError(f"Cannot join Ray at {target}: {error}") from error
        if not owner:
            cleanup.enter_context(ray_watch.watching_joined(lifeline))
        return RayConnection(address, not address, forward_logs, lifeline, cleanup.pop_all())


def _leave(ray: ModuleType, lifeline: Lifeline) -> None:
    lifeline.join_calls(timeout=2)
    ray.shutdown()


def _import_ray() -> ModuleType:
    with IMPORTING:
        hook = sys.excepthook
        import ray

        sys.excepthook = hook  # importing Ray replaces it
    return ray


def _check_reachable(address: str) -> None:
    """Refuse an address at which nothing answers, which Ray would retry for minutes."""
    if address == "auto":
        return
    remedy = "Give the head's HOST:PORT, as `ray start --head` prints it, in --cluster.address or RAY_ADDRESS."
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if "://" in address or not host or not port:
        raise PlacementError(f"The Ray address is not of the form HOST:PORT. {remedy}")
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError as error:
        raise PlacementError(f"Nothing answers at the Ray address {host}:{port} ({error}). {remedy}") from None


@contextlib.contextmanager
def _environment(values: Mapping[str, str], restore: Sequence[str] = ()) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in (*values, *restore)}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def loopback_environment(folder: Path) -> dict[str, str]:
    """The environment in which a new Ray listens on loopback alone and contacts no other host."""
    # Without this file in its home folder, Ray asks the clouds' metadata addresses where it runs.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(folder),  # workers get the real one back
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes 127.0.0.1 the node's address
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_enable_worker_prestart": "0",
        "RAY_num_workers_soft_limit": "0",  # or the process that waited for a placement stays, idle
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "NCCL_SOCKET_IFNAME": LOOPBACK,
        "VLLM_HOST_IP": "127.0.0.1",
    }


@contextlib.contextmanager
def _embedded_ray() -> Iterator[tuple[str, psutil.Process]]:
    """Start Ray in a process of its own, with its own token. Yields its address and that process."""
    # Ray's sockets live in this folder, and a socket's path must be short.
    folder = Path(tempfile.mkdtemp(prefix="rlhf-", dir=None if len(tempfile.gettempdir()) < 20 else "/tmp"))
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        (folder / "token").write_text(secrets.token_hex(32))
        cleanup.enter_context(_environment({"RAY_AUTH_TOKEN_PATH": str(folder / "token")}))
        script = str(Path(__file__).with_name("embedded_ray.py"))
        log = cleanup.enter_context((folder / "ray.log").open("a+"))  # read through this, since Ray removes the folder
        ray_process = subprocess.Popen(
            [sys.executable, "-P", script, str(folder), str(next(_generations))],
            env=os.environ | loopback_environment(folder),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,  # so that Ctrl-C reaches the driver alone
        )
        cleanup.callback(_stop, ray_process)

        _import_ray()  # meanwhile
        assert ray_process.stdout
        answered, _, _ = select.select([ray_process.stdout], [], [], START_TIMEOUT)
        if not (answered and (address := ray_process.stdout.readline().strip())):
            log.seek(0)
            raise PlacementError(
                "The embedded Ray did not start. --cluster.address inline runs without it. It said:\n"
                + log.read()[-2000:]
            )
        yield address, psutil.Process(ray_process.pid)


def _stop(ray_process: subprocess.Popen[str]) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        ray_process.communicate(timeout=10)  # closes its standard input
    if ray_process.returncode != 0:
        kill_session(ray_process.pid, timeout=5)
        ray_process.wait()
