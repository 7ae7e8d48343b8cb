"""The embedded Ray's end. It needs a process of its own, since this one stays connected to the shared Ray."""

import subprocess
import sys

import pytest

HOST = """
import asyncio, os, psutil, sys
from async_rlhf import Cluster
from testkit.runs import is_alive

class Heavy:
    def fill(self):
        self.ballast = b"x" * 2**31  # makes it slow to die

async def main():
    async with Cluster():
        import ray
        heavy = ray.remote(Heavy).remote()
        await heavy.fill.remote()
        assert os.stat(os.path.dirname(os.environ["RAY_AUTH_TOKEN_PATH"])).st_mode & 0o777 == 0o700
        family = psutil.Process().children(recursive=True)
        if sys.argv[1] == "frozen":
            next(process for process in family if "embedded_ray" in " ".join(process.cmdline())).suspend()
    print(len(family), sum(is_alive(process) or has_threads(process) for process in family))

def has_threads(process):
    try:
        return process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False

asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("owner", ["running", "frozen"])
def test_every_process_has_ended_when_the_embedded_ray_is_left(owner):
    output = subprocess.run([sys.executable, "-c", HOST, owner], check=True, stdout=subprocess.PIPE, text=True).stdout
    started, left = map(int, output.split())
    assert started > 3 and left == 0
