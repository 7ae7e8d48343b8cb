"""A rank's failure says what happened, and fails one test only."""

import os
import resource
import signal

import pytest
import torch.distributed as dist

from tests.models.parallel.rank_group import RankDiedError


def crash():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.kill(os.getpid(), signal.SIGSEGV)


def refuse():
    raise ValueError("refused")


def meet(fault=None):
    if fault and dist.get_rank() == 1:
        fault()
    dist.barrier()
    return dist.get_rank()


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [(crash, RankDiedError, r"(?s)rank 1 ended with exit code -11.* in crash"), (refuse, ValueError, "On rank 1")],
)
def test_a_failure_is_reported_and_the_next_call_gets_new_ranks(two_ranks, fault, error, words):
    with pytest.raises(error, match=words):
        two_ranks(meet, fault)
    assert two_ranks(meet) == [0, 1]
