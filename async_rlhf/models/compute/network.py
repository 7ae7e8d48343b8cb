"""A transformers model on its device and its ranks."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from async_rlhf.config import Config
from async_rlhf.models.compute.blocks import compiling, prepare_blocks
from async_rlhf.models.compute.kernels import use_fast_kernels
from async_rlhf.models.compute.offloading import Offloader
from async_rlhf.models.compute.precision import narrowed
from async_rlhf.models.parallel.experts import planned_experts
from async_rlhf.models.parallel.ranks import Ranks
from async_rlhf.models.parallel.ulysses import SequenceSplit
from async_rlhf.placement.budget import token_budget
from async_rlhf.placement.parallelism import check_expert_ranks

if TYPE_CHECKING:
    from async_rlhf.models.parallel.sharding import Sharding

T = TypeVar("T")


class _Root(nn.Module):
    """The module that all computation goes through, since FSDP gathers the embedding and the head on its call."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


class Network:
    """A model on its device and its ranks.

    It always stays in evaluation mode, so that dropout never makes two forwards disagree.
    """

    def __init__(self, model: PreTrainedModel, config: Config, ranks: Ranks, *, sees: bool = False) -> None:
        self.model, self.config, self.ranks, self.device = model, config, ranks, ranks.device
        self.sharding: Sharding | None = None
        self.split: SequenceSplit | None = None  # the ranks that share each pack's tokens
        self.computed = 0  # tokens so far, on this rank
        self._root = _Root(model)
        self._offloader = Offloader(self._root, self.device.torch)
        # torch.compile would make new graphs for every layer that has a forward of its own.
        use_fast_kernels(model, products=not (self.device.is_gpu or config.train.compile))
        prepare_blocks(model, config)
        if ranks.size > 1:
            from async_rlhf.models.parallel import sharding

            if config.ds.expert_parallel_size > 1 and planned_experts(model):  # sizes that were fitted to the machine
                check_expert_ranks(config, "model", ranks.size)
            reshard = config.ds.zero_stage in (None, 3)
            self.sharding = sharding.Sharding(self._root, model, ranks, reshard_after_forward=reshard, sees=sees)
        else:
            self._root.to(self.device.torch)

    def run(self, compute: Callable[[], T]) -> T:
        """One forward. It is collective, and so is its backward."""
        with self.device.autocast():
            return self._root(compute)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Surrounds a series of forwards and their backwards."""
        self.restore()
        with ExitStack() as stack:
            if self.config.train.full_determinism_enable:
                stack.enter_context(_deterministic())
            if self.config.train.compile:
                stack.enter_context(compiling())
            stack.enter_context(narrowed(self.model, self.device.compute_dtype))
            try:
                yield
            except BaseException:
                if self.sharding:  # a pool goes on after an error that all ranks have met, such as a lack of memory
                    self.sharding.reset()
                raise
        if self.sharding:
            self.sharding.reshard()

    def in_step(self, batches: Sequence[list[int]]) -> list[list[int]]:
        """Add empty batches until all ranks have as many, because a rank that skips a forward hangs the others."""
        return [*batches, *([] for _ in range(self.ranks.max(len(batches)) - len(batches)))]

    def limits(self, *, training: bool) -> tuple[int, int | None]:
        """The most tokens and the most samples in a micro-batch."""
        train = self.config.train
        options = train if training else self.config.rollout
        tokens = token_budget(self.config, self.device.is_gpu, scoring=not training)
        tokens *= self.split.size if self.split else 1
        return tokens, None if train.dynamic_batch_enable else options.micro_batch_size

    def offload(self) -> None:
        self._offloader.offload()

    def restore(self) -> None:
        self._offloader.restore()


class FrozenRole:
    """A role that is never trained, and so has nothing but its network to move out of the way."""

    network: Network
    offloads: bool

    def vacate(self) -> None:
        if self.offloads:
            self.network.offload()
        self.network.device.empty_cache()

    def restore(self) -> None:
        self.network.restore()


@contextmanager
def _deterministic() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
