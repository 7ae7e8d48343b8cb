"""Every use of Ray's private names. Ray is imported on use, since the application must not load it early."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

WORKER_LOGGER = "ray._private.worker"
NO_SIGTERM_HANDLER = "SIGTERM handler is not set"
BLOCKING_GET = "blocking ray.get"


def hide_warning(words: str) -> None:
    """Drop the warnings with these words that Ray logs in this process."""
    logging.getLogger(WORKER_LOGGER).addFilter(lambda record: words not in record.getMessage())


def start_local(folder: str) -> None:
    """Start a new Ray that keeps its sockets and logs in `folder`. Only for a process that does nothing else."""
    import ray
    from ray._private.node import Node

    # The autoscaler and the dashboard's server have no work here, but Ray would start both, and wait for the second.
    for method in ("start_monitor", "start_api_server"):
        setattr(Node, method, lambda *args, **kwargs: None)
    ray.init(address="local", include_dashboard=False, log_to_driver=False, _temp_dir=folder)


def skip_job_ids(count: int) -> None:
    """Use up job ids. Object ids follow from them, so a ref left from a dead Ray could free a new Ray's object."""
    from ray._private.state import next_job_id

    for _ in range(count):
        next_job_id()


def survival_environment() -> dict[str, str]:
    """Variables to set during `ray.init`. Without them, Ray ends the driver's process when Ray dies."""
    return {
        "RAY_gcs_rpc_server_reconnect_timeout_s": str(10**9),
        "RAY_RAYLET_PID": str(os.getpid()),  # or a child of process 1, as in a container, is taken for an orphan
        # Touching a dead object store is fatal too, so arguments go straight to the workers.
        "RAY_max_direct_call_object_size": str(2**28),
        "RAY_task_rpc_inlined_bytes_limit": str(2**28),
        "RAY_task_events_shutdown_flush_timeout_ms": "200",  # or leaving a dead Ray takes 5 s
    }


def own_rpc_address() -> tuple[str, int]:
    """Where this worker takes calls. Native threads answer there, which need no GIL."""
    import ray
    from ray.core.generated import common_pb2

    worker: Any = ray._private.worker.global_worker
    messages: Any = common_pb2
    address = messages.Address.FromString(worker.core_worker.get_owner_address(ray.put(None)))
    return address.ip_address, address.port


def own_raylet_address() -> tuple[str, int]:
    import ray

    node: Any = ray._private.worker.global_worker.node
    return node.node_ip_address, node.node_manager_port


def own_node_is_alive(timeout: int) -> bool | None:
    """What the GCS says of this driver's node, or None if it does not answer."""
    import ray

    worker: Any = ray._private.worker.global_worker
    try:
        return worker.gcs_client.check_alive([worker.current_node_id], timeout=timeout)[0]
    except ray.exceptions.RayError:
        return None


def reread_environment() -> None:
    """Have Ray read its settings and its token again. It may have cached those of an earlier connection."""
    import ray

    raylet: Any = ray._raylet
    raylet.Config.initialize("")
    raylet.AuthenticationTokenLoader.instance().reset_cache()


@contextlib.contextmanager
def embedded_settings(*, loopback: bool) -> Iterator[None]:
    """Settings for joining Ray inside an application. Ray reads their variables on import, which may be long past."""
    from ray._private import ray_constants

    settings = {"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True}  # or the application's SIGTERM would become an abort
    if loopback:
        settings["ENABLE_RAY_CLUSTER"] = False  # or Ray would find its own address by a route to the internet
    with contextlib.ExitStack() as undo:
        for name, value in settings.items():
            undo.callback(setattr, ray_constants, name, getattr(ray_constants, name))
            setattr(ray_constants, name, value)
        yield
