"""The embedded Ray's end. It needs a process of its own, since this one stays connected to the shared Ray."""

import subprocess
import sys

import pytest

from async_rlhf.cluster import connection
from async_rlhf.errors import PlacementError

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


def test_a_ray_that_fails_and_removes_its_folder_is_quoted(tmp_path, monkeypatch):
    (python := tmp_path / "python").write_text('#!/bin/sh\necho "no room for the store" >&2\nrm -r "$3"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(connection, "_import_ray", lambda: None)
    with pytest.raises(PlacementError, match=r"(?s)address inline.*no room for the store"), connection._embedded_ray():
        pass
