"""The TCP store through which processes find each other. On loopback it reaches no other host."""

import contextlib
import ctypes
import platform
import socket
from collections.abc import Iterator
from datetime import timedelta

from torch.distributed import TCPStore

TIMEOUT = timedelta(seconds=30)  # the store exists before anybody learns its address


def open_store(host: str) -> TCPStore:
    """A new store on a free port. Left to itself, torch would listen on every interface."""
    listener = socket.create_server((host, 0), family=address_family(host))
    port = listener.getsockname()[1]
    with _without_dns(host):
        return TCPStore(
            host, port, is_master=True, timeout=TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
        )


def join_store(host: str, port: int) -> TCPStore:
    with _without_dns(host):
        return TCPStore(host, port, timeout=TIMEOUT, wait_for_workers=False)


def address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


@contextlib.contextmanager
def _without_dns(host: str) -> Iterator[None]:
    """torch looks up the name of each socket's address, even of loopback, and uses it only in log lines.

    It connects as ::ffff:127.0.0.1, which /etc/hosts lacks, so the name server would be asked. torch has no setting for
    this, and glibc's RES_OPTIONS holds for the whole process, which must still find the hub.
    """
    if not host.startswith("127.") or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc["__res_init"]()
    resolver = libc["__res_state"]  # this thread's own, which begins with two ints: the timeout and the attempts
    resolver.restype = ctypes.POINTER(ctypes.c_int)
    attempts, resolver()[1] = resolver()[1], 0
    try:
        yield
    finally:
        resolver()[1] = attempts
