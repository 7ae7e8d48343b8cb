"""The process that owns the embedded Ray. It prints Ray's address, and ends Ray when its standard input closes.

Starting Ray changes a process's signal handlers, process group and environment, so it happens here and not in the
application. Standard input also closes when the driver is killed, so no worker outlives it.
"""

import os
import shutil
import sys


def main(folder: str, generation: int) -> None:
    from async_rlhf.processes.signals import block_stop_signals

    block_stop_signals()  # before any thread starts
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import ray

    from async_rlhf.cluster.ray_private import skip_job_ids, start_local
    from async_rlhf.processes.ending import kill_session

    try:
        start_local(os.path.join(folder, "r"))  # Ray opens its own folder to everyone, and the token lies above it
        skip_job_ids(generation)
        print(ray.get_runtime_context().gcs_address, file=answer, flush=True)
        sys.stdin.read()
    finally:
        kill_session(os.getpid(), timeout=5)  # within the driver's wait for this process
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
