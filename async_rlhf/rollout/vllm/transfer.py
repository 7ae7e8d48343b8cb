"""Runs in each of vLLM's workers: a back end for vLLM's weight transfer API that reads from our link.

Nothing here raises. When one tensor-parallel worker does, vLLM leaves the others' replies unread, and takes them for
the answers to its next call. So an outcome is stored, and the receiver asks for it.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferEngine
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.utils.nccl import unpinned_nccl_env

from async_rlhf.errors import WorkerError
from async_rlhf.rollout.sync.channel import Channel
from async_rlhf.rollout.sync.connection import Connection
from async_rlhf.rollout.sync.link import Link, LinkError
from async_rlhf.rollout.sync.receipt import listing
from async_rlhf.rollout.sync.tally import Tally
from async_rlhf.rollout.vllm.launch import TRANSFER_BACKEND

logger = logging.getLogger(__name__)


@dataclass
class Join(WeightTransferInitInfo):
    link: dict[str, Any]
    first_member: int  # of this engine's workers


@dataclass
class Update(WeightTransferUpdateInfo):
    version: int


class LinkTransfer(IPCWeightTransferEngine):
    """The base class is here for how it starts and finishes a reload, which differs between releases."""

    init_info_cls = Join
    update_info_cls = Update

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.outcome: dict[str, Any] = {}
        self._connection: Connection | None = None
        self._parameters = {name for name, _ in self.model.named_parameters()}

    def init_transfer_engine(self, init_info: Join) -> None:
        with self._recording(), unpinned_nccl_env():
            self.shutdown()
            member = init_info.first_member + self.parallel_config.rank
            self._connection = Connection(Channel.join(Link(**init_info.link)), member, self.device)
            self._connection.open()

    def receive_weights(self, update_info: Update) -> None:
        """The whole model goes through one call of its loader, which can then say what it did not get."""
        with self._recording():
            if self._connection is None:
                raise LinkError("the engine is not connected")
            tally = Tally()
            weights = tally.passing(self._connection.read())
            loaded = self.model.load_weights(weights)
            if unread := [name for name, _ in weights]:
                raise WorkerError(f"vLLM did not take {listing(unread)}")
            if missing := self._missing(loaded):
                raise WorkerError(f"the new weights leave out all or part of {listing(missing)}")
            self.outcome = {"receipt": asdict(tally.receipt(update_info.version))}

    def finish_weight_update(self) -> None:
        with self._recording():
            super().finish_weight_update()
            if self.device.type == "cuda":
                torch.cuda.empty_cache()  # the buckets' memory may be needed by the actor, on this same GPU
            else:
                self._repack_experts()

    def shutdown(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _missing(self, loaded: set[str] | None) -> list[str]:
        untouched = set() if loaded is None else self._parameters - loaded
        # A fused layer counts as loaded after any one of its parts, but is still waiting for the others.
        layers = {n: get_layerwise_info(m) for n, m in self.model.named_modules() if isinstance(m, LinearBase)}
        waiting = {name for name, info in layers.items() if 0 < info.load_numel < (info.load_numel_total or 0)}
        return sorted(untouched | waiting)

    def _repack_experts(self) -> None:
        """vLLM packs experts for its CPU kernel only at the first load. After a reload it would compute nonsense."""
        for layer in self.model.modules():
            if isinstance(layer, RoutedExperts):
                layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)

    @contextmanager
    def _recording(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.outcome.keys() - {"receipt"}:
                return  # this follows from an earlier failure, which is the one to report
            if isinstance(error, LinkError):
                self.outcome = {"link_error": str(error)}
            else:
                logger.warning("The weight sync failed in this worker.", exc_info=True)
                self.outcome = {"fault": f"{type(error).__name__}: {error}"}
            if self._connection:
                self._connection.fail(error)


class WorkerExtension:
    """vLLM mixes this into its worker. Importing it registers the back end, just before the worker looks for it."""

    weight_transfer_engine: LinkTransfer

    def transfer_outcome(self) -> dict[str, Any]:
        """How the calls since the last question went."""
        engine = self.weight_transfer_engine
        outcome, engine.outcome = engine.outcome, {}
        return outcome

    def process_id(self) -> int:
        return os.getpid()


WeightTransferEngineFactory.register_engine(TRANSFER_BACKEND, LinkTransfer)
