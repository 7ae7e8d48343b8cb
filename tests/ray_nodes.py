"""The Ray that the tests share: two nodes on loopback, each with four pretend GPUs. It ends with its standard input."""

import contextlib
import os
import sys
import traceback

import psutil
from ray.cluster_utils import Cluster

if __name__ == "__main__":
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    node = {"num_cpus": 2, "num_gpus": 4, "object_store_memory": 200 * 2**20, "include_log_monitor": False}
    try:
        cluster = Cluster(True, head_node_args=node | {"include_dashboard": False})
        cluster.add_node(**node)
        print(cluster.address, file=answer, flush=True)
        sys.stdin.read()
    except Exception:
        traceback.print_exc()
    finally:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
    os._exit(0)
