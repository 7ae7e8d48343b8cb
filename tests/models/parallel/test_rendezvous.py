"""The store on loopback, watched in a network namespace that nothing can leave."""

import re
import shutil
import subprocess
import sys

import pytest

MEET = """
import fcntl, socket, struct
from async_rlhf.models.parallel.rendezvous import join_store, open_store

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
store = open_store("127.0.0.1")
join_store("127.0.0.1", store.port).set("key", "met")
print(store.get("key").decode(), store.port)
"""
WATCHED = ["unshare", "--map-root-user", "--net", "strace", "--follow-forks", "--trace=connect,sendto"]


def test_meeting_on_loopback_asks_no_name_server():
    if not shutil.which("unshare") or subprocess.run([*WATCHED, "true"], capture_output=True).returncode:
        pytest.skip("needs strace and the right to make a network namespace")
    result = subprocess.run([*WATCHED, sys.executable, "-c", MEET], capture_output=True, text=True, check=True)
    word, port = result.stdout.split()
    assert word == "met"
    assert set(re.findall(r"port=htons\((\d+)\)", result.stderr)) - {"0"} == {port}
