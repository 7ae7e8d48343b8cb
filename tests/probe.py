"""A worker class for the tests of worker groups."""

import ctypes
import os
import subprocess
import time


class Probe:
    """Light, so that it starts without torch."""

    def __init__(self, ip):
        self.ip = ip

    def where(self):
        import ray

        return ray.get_runtime_context().get_node_id(), os.environ["CUDA_VISIBLE_DEVICES"]

    def pid(self):
        return os.getpid()

    def act(self, what):
        if what == "hang":
            time.sleep(600)
        elif what == "die":
            os._exit(1)
        elif what == "raise":
            raise ValueError("on purpose")
        return what

    def hold_gil(self, seconds):
        ctypes.PyDLL(None).sleep(seconds)  # it uses no CPU time either

    def start_child(self):
        return subprocess.Popen(["sleep", "600"]).pid

    def reduce(self, path, rank, fail):
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo", store=dist.FileStore(path, 2), rank=rank, world_size=2)
        if fail:
            raise ValueError("before the collective")
        dist.all_reduce(torch.ones(1))
