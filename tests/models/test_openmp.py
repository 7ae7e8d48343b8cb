"""A thread that computes in passing leaves no team of OpenMP behind."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from async_rlhf.weight_sync.hasher import WeightHasher


def threads():
    return {thread.id for thread in psutil.Process().threads()}


@pytest.mark.skipif(not psutil.LINUX, reason="only GNU's OpenMP ends a team's threads")
def test_a_checksum_ends_the_team_of_the_thread_that_asks_for_it():
    def count():
        usual, before, hasher = torch.get_num_threads(), threads(), WeightHasher()
        torch.set_num_threads(2)
        before |= threads()
        try:
            hasher.add("weight", torch.ones(512, 512))
            team = threads() - before
            hasher.checksum(0)
        finally:
            torch.set_num_threads(usual)
        return team

    with ThreadPoolExecutor(1) as thread:
        team = thread.submit(count).result()
        assert team
        deadline = time.monotonic() + 20
        while team & threads():
            assert time.monotonic() < deadline
            time.sleep(0.01)
