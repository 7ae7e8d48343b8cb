"""The process that owns the embedded Ray. It prints Ray's address, and ends Ray when its standard input closes.

Starting Ray changes a process's signal handlers, process group and environment, so it happens here and not in the
host. Standard input also closes when the driver is killed, so no worker outlives it.
"""

import contextlib
import os
import shutil
import signal
import sys


def main(folder: str) -> None:
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import psutil
    import ray

    try:
        context = ray.init(address="local", include_dashboard=False, log_to_driver=False, _temp_dir=folder)
        # A job scheduler signals every process of a job. The driver still needs Ray then, to save a checkpoint.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(context.address_info["gcs_address"], file=answer, flush=True)
        sys.stdin.read()
    finally:
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
