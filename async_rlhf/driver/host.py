"""What a worker process hosts: one rank of each role of its device group, or an engine. Only workers import it."""

import logging
import os
import socket
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from async_rlhf.algorithms.experience import build_experience
from async_rlhf.cluster.stored import Stored, fetch
from async_rlhf.config import Config
from async_rlhf.driver.desk import Desk
from async_rlhf.driver.protocol import Key, Scores, Selection
from async_rlhf.errors import CheckpointError
from async_rlhf.models.actor import Actor
from async_rlhf.models.critic import Critic
from async_rlhf.models.device import Device
from async_rlhf.models.reference import AdapterOffReference, Reference
from async_rlhf.models.rendezvous import join_store, open_store
from async_rlhf.models.reward import RewardModel
from async_rlhf.rollout.engine import Engine
from async_rlhf.rollout.local.engine import TransformersEngine
from async_rlhf.rollout.sync.link import Link, Transport
from async_rlhf.rollout.sync.receiver import Receiver, receiver_for
from async_rlhf.rollout.sync.sender import WeightSender
from async_rlhf.samples import Experience, Floats
from async_rlhf.tasks import in_thread

logger = logging.getLogger(__name__)


class Host:
    """The driver calls these methods, and those of the attributes below, by dotted name."""

    actor: Actor
    critic: Critic
    ref: Reference | AdapterOffReference
    reward: RewardModel
    receiver: Receiver

    def __init__(self, ip: str, config: Config, gpu: bool, total_updates: int | None) -> None:
        if gpu and not torch.cuda.is_available():
            logger.warning("A worker was given a GPU that this build of torch cannot use, so it computes on the CPU.")
            gpu = False
        if gpu:  # cuDNN's attention plans anew for every shape, and ours change with every token
            torch.backends.cuda.enable_cudnn_sdp(False)
        self.ip = ip
        self.config = config
        self.device = Device.detect(config, gpu)
        self.engine: Engine | None = None
        self.desk: Desk | None = None
        self.sender: WeightSender | None = None
        self._total_updates = total_updates
        self._store: dist.TCPStore | None = None
        self._savers: dict[str, Any] = {}

    # Starting and stopping

    def listen(self) -> tuple[str, int]:
        """Open the ranks' meeting point."""
        self._store = open_store(self.ip)
        return self.ip, self._store.port

    def join(self, address: tuple[str, int], rank: int, size: int) -> None:
        # gloo, which checkpoints use on GPUs too, would take whatever address the host's name resolves to.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(own.address == self.ip for own in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        store = self._store or join_store(*address)
        timeout = timedelta(seconds=self.config.cluster.call_timeout)
        store.set_timeout(timeout)  # NCCL meets through it at its first collective, after the slowest rank has loaded
        dist.init_process_group(self.device.backend, store=store, rank=rank, world_size=size, timeout=timeout)

    def load(self, role: str) -> None:
        config, device = self.config, self.device
        if role in ("actor", "critic"):
            _check_shared_storage(config)
        match role:
            case "actor":
                self.actor = Actor(config, device, self._total_updates)
            case "critic":
                self.critic = Critic(config, device, self._total_updates)
            case "ref":
                self.ref = AdapterOffReference(self.actor) if config.uses_lora else Reference(config, device)
            case "reward":
                self.reward = RewardModel(config, device)

    def load_engine(self, share_model: bool) -> None:
        self.engine = TransformersEngine(self.config, self.device, self.actor.shared_model() if share_model else None)
        self.desk, self.receiver = Desk(self.engine), receiver_for(self.engine, self.config, self.device)

    async def load_vllm(self, colocated: bool) -> None:
        from async_rlhf.rollout.vllm.engine import VllmEngine

        self.engine = await VllmEngine.start(self.config, self.device.is_gpu, colocated)
        self.desk, self.receiver = Desk(self.engine), receiver_for(self.engine, self.config, None)

    def open_link(self, transport: Transport, engines: int) -> Link | None:
        """Where the engines find the sender, or None if they are in its processes."""
        beside = self.engine if isinstance(self.engine, TransformersEngine) else None
        self.sender = self.sender or WeightSender(self.config, self.device, self.actor, transport, beside)
        return None if beside else self.sender.listen(self.ip, engines)

    async def abort_sync(self) -> None:
        """Async, because the thread for blocking methods is the one that is stuck in the sync."""
        if self.sender:
            await in_thread(self.sender.abort)

    async def interrupt(self) -> None:
        """This and `close` are for inline mode. A worker process is simply killed."""
        if self.desk:
            await self.desk.close()

    async def close(self) -> None:
        if self.engine:
            await self.engine.close()
        if self.sender:
            await in_thread(self.sender.close)

    # A step

    def forward(self, role: str, share: Selection) -> tuple[None, dict[Key, Floats]]:
        return None, dict(zip(share.keys, getattr(self, role).forward(share.trajectories()), strict=True))

    def judge(self, share: Selection) -> dict[Key, tuple[float, bool]]:
        return dict(zip(share.keys, self.reward.forward(share.trajectories()), strict=True))

    def advantages(
        self,
        samples: Selection,
        rewards: list[float],
        truncated: list[bool],
        scores: Mapping[str, Sequence[Scores]],
        kl_coef: float,
    ) -> tuple[dict[str, float], list[Experience]]:
        def ordered(role: str) -> list[Floats] | None:
            found = {key: values for part in fetch(scores[role]) for key, values in part.items()}
            return [found[key] for key in samples.keys] if found else None

        experiences, metrics = build_experience(
            self.config,
            samples.trajectories(),
            rewards=rewards,
            groups=[ticket for ticket, _ in samples.keys],
            truncated=truncated,
            kl_coef=kl_coef,
            log_probs=ordered("actor"),
            ref_log_probs=ordered("ref"),
            values=ordered("critic"),
        )
        return metrics, experiences

    def train(self, role: str, experiences: Stored[list[Experience]], *args: Any) -> dict[str, float]:
        return getattr(self, role).train(*fetch([experiences]), *args)

    # Checkpoints. Their library is slow to import, and many runs never need it.

    def start_saving(self, role: str, folder: Path) -> None:
        from async_rlhf.checkpoints.tensors import Saver

        if role not in self._savers:
            self._savers[role] = Saver()
        self._savers[role].start(getattr(self, role).state_dict(), folder)

    async def finish_saving(self, role: str) -> None:
        await in_thread(self._savers[role].wait)

    def resume(self, role: str, folder: Path) -> None:
        from async_rlhf.checkpoints.tensors import load

        state = getattr(self, role).state_dict()
        load(state, folder)
        getattr(self, role).load_state_dict(state)


def _check_shared_storage(config: Config) -> None:
    """At the start, and not when the first checkpoint or the final model would be lost to it."""
    needed = [config.checkpoint_dir] if config.ckpt.save_steps > 0 or config.eval.steps > 0 else []
    if not dist.is_initialized() or dist.get_rank() == 0:
        needed.append(Path(config.ckpt.output_dir, "run.yaml"))
    for path in needed:
        if not path.exists():
            raise CheckpointError(
                f"The node {socket.gethostname()} cannot see {path}, which the driver has made. "
                "Put --ckpt.output_dir and --ckpt.path on storage that all nodes share."
            )
