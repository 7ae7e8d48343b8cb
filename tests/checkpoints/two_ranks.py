"""One of the two processes of test_tensors.py: `python -m tests.checkpoints.two_ranks RANK FOLDER`."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from async_rlhf.checkpoints.tensors import Saver, load
from async_rlhf.errors import CheckpointError
from tests.checkpoints.helpers import no_space


def example(scale=1):
    """Rows that do not divide by two, a tensor that leaves a rank nothing, and odd types and strides."""
    model = {
        "rows": torch.arange(15.0).view(5, 3) * scale,
        "columns": (torch.arange(6.0).view(3, 2) * scale).bfloat16().T,
        "head": torch.full((1, 4), 7.0 * scale),
    }
    other = {"step": torch.tensor(3 * scale), "flags": torch.tensor([bool(scale), False]), "none": torch.zeros(0, 2)}
    return {"model": model, "other": other}


def main(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    state = example(0)
    for name, tensor in state["model"].items():
        state["model"][name] = distribute_tensor(tensor, mesh, [Shard(1 if name == "columns" else 0)])
    load(state, folder / "one")
    torch.testing.assert_close({name: t.full_tensor() for name, t in state["model"].items()}, example()["model"])

    savers = {"actor": Saver(), "critic": Saver()}
    for role, saver in savers.items():
        saver.start(state, folder / role)
    for _ in range(20):  # training goes on
        state["model"]["rows"].add_(1)
        total = torch.ones(1)
        dist.all_reduce(total)
        assert total == 2
    for saver in savers.values():
        saver.wait()

    with pytest.MonkeyPatch.context() as patch:
        if rank == 1:
            patch.setattr(os, "fsync", no_space)
        savers["actor"].start(state, folder / "full")
        with pytest.raises(CheckpointError, match="disk is full"):
            savers["actor"].wait()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
