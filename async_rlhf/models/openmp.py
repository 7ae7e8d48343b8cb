"""OpenMP's teams of threads, of which a process should have one at a time.

OpenMP keeps a team for each thread that has ever computed in parallel. Once the teams outnumber the cores, all of them
sleep after every operation, which slows the small products of decoding by half.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

OMP_PAUSE_SOFT = 1


def release_team() -> None:
    """End the calling thread's team. It gets a new one when it next computes."""
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(OMP_PAUSE_SOFT)


@contextmanager
def releasing_team() -> Iterator[None]:
    """For work with tensors on a thread that is no role's own, and that lives on afterwards."""
    try:
        yield
    finally:
        release_team()
