"""The workers' side of the checks. Every rank of a group calls a method at once, and raises if it finds a fault."""

import math
import re
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from async_rlhf.doctor import plain, system
from async_rlhf.doctor.checks import MismatchError
from async_rlhf.models.compute import attention_kernels, attention_trial
from async_rlhf.models.device import has_flash_attention
from async_rlhf.models.parallel.ranks import local
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.objective import ActorObjective
from async_rlhf.models.roles.reference import Reference
from async_rlhf.types import Floats
from async_rlhf.worker.model_worker import ModelWorker

MOST_SKIPPED_UPDATES = 14  # fp16 halves its loss scale until the gradient is finite


class DoctorWorker(ModelWorker):
    """The worker class that runs the checks on a device."""

    def describe(self) -> dict[str, str]:
        """This worker's node, once its device has shown that it can compute."""
        a, b = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)).to(self.device.compute_dtype)
        product = (a.to(self.device.torch) @ b.to(self.device.torch)).float().cpu()
        expected = a.float() @ b.float()
        plain.require(float((product - expected).norm() / expected.norm()), 0.01, "A matrix product is")
        return {
            "node": f"{socket.gethostname()} ({self.ip})",
            "versions": system.versions(),
            "GPUs": system.gpus(),
            "environment": system.environment(re.compile("NCCL_|PYTORCH_")),
        }

    def collectives(self) -> str:
        """Try the collectives of FSDP and the splits, on tensors large enough to leave the small-message paths."""
        rank, size, device = dist.get_rank(), dist.get_world_size(), self.device.torch
        total, length = size * (size + 1) / 2, 2**20 // size

        def full(count: int, value: float) -> torch.Tensor:
            return torch.full((count,), float(value), device=device)

        summed, sent = full(size * length, rank + 1), full(length, rank)
        gathered, scattered = full(size * length, 0), full(length, 0)
        dist.all_reduce(summed)
        dist.broadcast(sent, size - 1)
        dist.all_gather_into_tensor(gathered, full(length, rank))
        dist.reduce_scatter_tensor(scattered, gathered * (rank + 1))
        # As with experts, each pair of ranks trades another amount.
        ranks = torch.arange(size, device=device)
        sizes, amounts = [length + rank + peer for peer in range(size)], length + rank + ranks
        traded = full(sum(sizes), 0)
        dist.all_to_all_single(traded, (rank * size + ranks).repeat_interleave(amounts).float(), sizes, sizes)
        for name, actual, expected in (
            ("all_reduce", summed, total),
            ("broadcast", sent, size - 1),
            ("all_gather", gathered, torch.arange(size, device=device).repeat_interleave(length)),
            ("reduce_scatter", scattered, rank * total),
            ("all_to_all", traded, (ranks * size + rank).repeat_interleave(amounts)),
        ):
            if not (actual == expected).all():
                raise MismatchError(f"{name} gave wrong numbers.")
        return self.device.backend

    def attention(self) -> str:
        heads = attention_trial.Heads(4, 2, plain.HEAD_WIDTH, self.device.compute_dtype, self.device.torch)
        limit = min(attention_trial.KERNEL_TOLERANCE, plain.tolerance(heads.dtype))
        error = attention_trial.attention_error(attention_kernels.attend_by_segment, heads)
        plain.require(error, limit, "Attention by segment is")
        state = torch.empty(heads.width, dtype=heads.dtype, device=heads.device)
        if not has_flash_attention(state):
            return f"by segment, as this device has no flash kernel; output and gradients within {error:.2g}"
        if fault := attention_trial.kernel_fault(heads):
            raise MismatchError(f"Runs will do without the flash kernel, which is right but slower: {fault}.")
        error = attention_trial.attention_error(attention_kernels.attend_at_once, heads)
        return f"the flash kernel; output and gradients within {error:.2g}"

    def exchange_files(self, folders: Mapping[str, Path], name: str) -> None:
        """Read the driver's file in each folder, and answer with one of this name."""
        for flag, folder in folders.items():
            try:
                (folder / name).write_text((folder / "driver").read_text())
            except OSError as error:
                raise MismatchError(
                    f"The node {socket.gethostname()} cannot use what the driver has made in {folder.parent}, "
                    f"for --{flag}: {error.strerror}."
                ) from error

    def sharding(self) -> str:
        actor = self._actor()
        expected = plain.load(self.config.actor.model_name_or_path).state_dict()
        gathered = {name: tensor.cpu() for name, tensor in actor.weights(torch.float32, checkpoint_names=False)}
        if wrong := [name for name in expected if name not in gathered or not gathered[name].equal(expected[name])]:
            raise MismatchError(f"Gathered from the ranks, {wrong[0]} is not what was loaded.")
        share = _held_bytes(actor) / sum(tensor.nbytes for tensor in expected.values())
        if share > 1.5 / dist.get_world_size() + 0.05:  # tensor parallelism leaves the embeddings whole
            raise MismatchError(f"A rank holds {share:.0%} of the weights, so they are not sharded.")
        found = f"{dist.get_world_size()} ranks hold {share:.0%} of the weights each, and gather them exactly"
        if (split := self.config.ds.expert_parallel_size) == 1:
            return found
        if _expert_ranks(actor) != {split}:
            raise MismatchError(f"The experts are not split over {split} ranks.")
        return f"{found}; {split} ranks split each layer's experts"

    def precision(self) -> str:
        _, expected = next(plain.updates(self.config, plain.experiences()))
        actor, reference = _score(self._actor()), _score(Reference(self.config, self.device))
        error = plain.require(plain.gap(actor, expected), self._tolerance, "The actor's log-probs are")
        plain.require(plain.gap(reference, expected), self._tolerance, "The reference's log-probs are")
        apart = plain.require(plain.gap(actor, reference), 1e-3, "Against the reference's, the actor's log-probs are")
        dtype = str(self.device.compute_dtype).removeprefix("torch.")
        return f"{dtype}; log-probs within {error:.2g} of plain ones, and within {apart:.2g} of the reference's"

    def update(self, compiled: bool) -> str:
        error = next(self._updates(self._actor({"train.compile": compiled})))
        return f"the gradient and the new log-probs within {error:.2g} of plain AdamW's"

    def offload(self) -> str:
        actor = self._actor({"ds.enable_sleep": True})
        reference = Reference(actor.config, self.device)
        updates = self._updates(actor)
        next(updates)
        roles: tuple[Actor | Reference, ...] = (actor, reference)
        for role in roles:
            before, weights = _score(role), _held_bytes(role)
            held = self._allocated()
            role.vacate()
            if held and held - self._allocated() < 0.9 * weights:
                raise MismatchError(f"The {type(role).__name__.lower()}'s weights stayed on the GPU.")
            role.restore()
            plain.require(plain.gap(_score(role), before), 1e-4, "After an offload, log-probs are")
        next(updates)  # which needs the optimizer's state back
        return "the roles leave their devices, come back unchanged, and train on"

    def checkpoint(self, folder: Path) -> None:
        """Train, and start to save. `roll_back` follows once all ranks have finished."""
        self.models.by_role["actor"] = self._actor()
        self._train(self.models.actor)
        folder.mkdir(parents=True, exist_ok=True)
        self.checkpoints.start_saving("actor", folder)

    def roll_back(self, folder: Path) -> str:
        self._train(self.models.actor)
        expected, self.models.by_role["actor"] = _score(self.models.actor), self._actor()
        self.checkpoints.resume("actor", folder, 0)
        self._train(self.models.actor)
        plain.require(
            plain.gap(_score(self.models.actor), expected), self._tolerance / 4, "After a resume, an update is"
        )
        return "a resumed actor makes the same next update"

    def gpu_memory(self) -> tuple[int, int]:
        """Free and total bytes, counting other processes too."""
        return torch.cuda.mem_get_info() if self.device.is_gpu else (0, 0)

    @property
    def _tolerance(self) -> float:
        return plain.tolerance(self.device.compute_dtype)

    def _allocated(self) -> int:
        return torch.cuda.memory_allocated() if self.device.is_gpu else 0

    def _actor(self, changes: Mapping[str, Any] | None = None) -> Actor:
        """An actor that trains all its weights, as the plain model does. The user's LoRA is tried in the tiny runs."""
        whole = {"ds.lora.rank": 0, "ds.load_in_4bit": False}
        return Actor(self.config.updated({**whole, **(changes or {})}), self.device, None)

    def _train(self, actor: Actor) -> float:
        """Make one update, and return its gradient's norm."""
        for _ in range(MOST_SKIPPED_UPDATES + 1):
            actor.forward_backward(plain.experiences(), ActorObjective(self.models.algorithm, 0.0))
            if math.isfinite(norm := actor.optim_step()["actor_grad_norm"]):
                return norm
        raise MismatchError("The gradient is not finite.")

    def _updates(self, actor: Actor) -> Iterator[float]:
        """Train beside a plain loop. Yields each update's relative error."""
        plain_updates = plain.updates(self.config, plain.experiences())
        _, start = next(plain_updates)
        for norm, expected in plain_updates:
            gradient = plain.require(abs(self._train(actor) / norm - 1), self._tolerance, "The gradient's norm is")
            moved = plain.gap(_score(actor), expected) / plain.gap(start, expected)
            yield max(gradient, plain.require(moved, self._tolerance, "The update's effect on the log-probs is"))


def _score(role: Actor | Reference) -> Floats:
    return np.concatenate(role.forward([experience.trajectory for experience in plain.experiences()]))


def _expert_ranks(actor: Actor) -> set[int]:
    """Over how many ranks the experts' weights are split, beside FSDP's sharding."""
    meshes = [
        each.device_mesh for each in actor.network.model.parameters() if isinstance(each, DTensor) and each.ndim == 3
    ]
    return {mesh.size() // mesh.size(0) for mesh in meshes}


def _held_bytes(role: Actor | Reference) -> int:
    return sum(local(parameter).nbytes for parameter in role.network.model.parameters())
