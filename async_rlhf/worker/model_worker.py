"""What a worker process hosts: one rank of each role of its device group, or an engine. Only workers import it."""

import os
import socket
from collections import deque
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import psutil
import torch.distributed as dist

from async_rlhf.algorithms import Algorithm, RoleSpec, algorithm_of
from async_rlhf.algorithms.algorithm import ScoredSamples
from async_rlhf.algorithms.updates import Loss
from async_rlhf.algorithms.user_loss import try_loss
from async_rlhf.checkpoints import disk
from async_rlhf.checkpoints.automatic import RankNeeds
from async_rlhf.cluster.remote_value import RemoteValue, fetch
from async_rlhf.cluster.user_code import PackedFunctions
from async_rlhf.config import Config
from async_rlhf.engines.engine import Engine
from async_rlhf.engines.local.engine import TransformersEngine
from async_rlhf.engines.local.receiver import TransformersReceiver
from async_rlhf.errors import CheckpointError
from async_rlhf.models.cuda import require_gpu
from async_rlhf.models.device import Device
from async_rlhf.models.parallel.rendezvous import join_store, open_store
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.critic import Critic
from async_rlhf.models.roles.objective import objective_of
from async_rlhf.models.roles.reference import AdapterOffReference, Reference
from async_rlhf.models.roles.reward import RewardModel
from async_rlhf.models.roles.trained_reward import TrainedRewardModel
from async_rlhf.placement.machine import free_memory
from async_rlhf.processes.signals import keep_mask_for_children
from async_rlhf.tasks import in_thread
from async_rlhf.text.tokenizer import load_tokenizer, sharing_tokenizers, stop_token_ids
from async_rlhf.types import Experience, Failure, Floats, Trajectory
from async_rlhf.weight_sync.checksum import WeightChecksum
from async_rlhf.weight_sync.files import check_weights, link_tower, tower_files, write_tower, write_weights
from async_rlhf.weight_sync.hasher import WeightHasher
from async_rlhf.weight_sync.link import Link, Transport
from async_rlhf.weight_sync.receiver import Receiver
from async_rlhf.weight_sync.sender import WeightSender
from async_rlhf.worker.collapse import CollapseCheck
from async_rlhf.worker.engine_server import EngineServer
from async_rlhf.worker.messages import (
    EngineNews,
    EngineRequest,
    FirstReplies,
    Key,
    Selection,
    StepSamples,
    gather_scores,
)
from async_rlhf.worker.update import Update

if TYPE_CHECKING:
    from async_rlhf.engines.vllm.engine import VllmEngine


class ModelWorker:
    """The driver calls these methods through `Call`. Blocking ones run one after another, and async ones at once."""

    server: EngineServer
    receiver: Receiver

    def __init__(
        self, ip: str, config: Config, gpu: bool, total_updates: int | None, functions: PackedFunctions | None = None
    ) -> None:
        if gpu:
            require_gpu()
        self.ip = ip
        self.config = config
        self.device = Device.detect(config, gpu)
        self.models: dict[str, Any] = {}  # by role
        self.engine: Engine | None = None
        self.sender: WeightSender | None = None
        self._total_updates = total_updates
        self._functions = functions
        self._store: dist.TCPStore | None = None
        self._experiences: list[Experience] = []
        self._savers: dict[str, Any] = {}
        self._tokenizers: dict[str, Any] = {}
        self._version_hasher = WeightHasher()
        self._shares_model = False  # the engine decodes with the actor's own model
        self._loaded_tower: list[str] = []  # its files' names

    @cached_property
    def algorithm(self) -> Algorithm:
        return algorithm_of(self.config, self._functions.unpack() if self._functions else None)

    @property
    def actor(self) -> Actor:
        return self.models["actor"]

    @property
    def computed_tokens(self) -> int:
        """So far. With LoRA two roles have one network."""
        return sum(network.computed for network in {role.network for role in self.models.values()})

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
        config, device, spec = self.config, self.device, algorithm_of(self.config).roles[role]
        if spec.trained:
            _check_shared_storage(config)
        with sharing_tokenizers(self._tokenizers):
            match spec:
                case RoleSpec("log_probs", trained=True):
                    if loss := self.algorithm.functions.loss:
                        try_loss(loss, config, device.torch)
                    self.models[role] = Actor(config, device, self._total_updates)
                case RoleSpec("log_probs", adapter_off=True):
                    self.models[role] = AdapterOffReference(self.actor)
                case RoleSpec("log_probs"):
                    self.models[role] = Reference(config, device, role)
                case RoleSpec("values"):
                    self.models[role] = Critic(config, device, self._total_updates)
                case RoleSpec("reward", trained=True):
                    self.models[role] = TrainedRewardModel(config, device, self._total_updates)
                case RoleSpec("reward"):
                    self.models[role] = RewardModel(config, device)

    def load_engine(self, share_model: bool) -> None:
        model = self.actor.shared_model() if share_model else None
        self._shares_model = model is not None
        with sharing_tokenizers(self._tokenizers):
            self.engine = TransformersEngine(self.config, self.device, model)
        self.server = EngineServer(self.engine)
        self.receiver = TransformersReceiver(self.engine, self.device.torch, self.config.cluster.call_timeout / 2)

    async def load_vllm(self, colocated: bool) -> None:
        from async_rlhf.engines.vllm.engine import VllmEngine
        from async_rlhf.engines.vllm.receiver import VllmReceiver

        await in_thread(keep_mask_for_children)
        self.engine = await VllmEngine.start(self.config, self.device.is_gpu, colocated)
        self.server = EngineServer(self.engine)
        self.receiver = VllmReceiver(self.engine, self.config.vllm.tensor_parallel_size)

    async def interrupt(self) -> None:
        """This and `close` are for inline mode. A worker process is simply killed."""
        if self.engine:
            await self.server.close()

    async def close(self) -> None:
        if self.engine:
            await self.engine.close()
        if self.sender:
            await in_thread(self.sender.close)

    # Making way for another role on the same devices

    def vacate(self, role: str) -> None:
        self.models[role].vacate()

    def restore(self, role: str) -> None:
        self.models[role].restore()

    async def vacate_engine(self, keep_weights: bool) -> None:
        """Only vLLM can discard its weights."""
        assert self.engine
        await (self.engine.vacate() if keep_weights else cast("VllmEngine", self.engine).discard())

    # A step

    async def submit(
        self, requests: Mapping[int, EngineRequest], cancelled: Sequence[int], paused: Sequence[int]
    ) -> None:
        await self.server.submit(requests, cancelled, paused)

    async def collect(self) -> tuple[EngineNews, dict[int, list[Trajectory]]]:
        return await self.server.collect()

    def forward(self, role: str, share: Selection) -> tuple[None, dict[Key, Floats]]:
        return None, dict(zip(share.keys, self.models[role].forward(share.trajectories()), strict=True))

    def forward_average(self, role: str, share: Selection) -> tuple[None, dict[Key, Floats]]:
        with self.models[role].averaged():
            return self.forward(role, share)

    def sum_scores(self, role: str, share: Selection) -> dict[Key, float]:
        return {key: float(scores.sum(dtype=float)) for key, scores in self.forward(role, share)[1].items()}

    def compute_rewards(self, role: str, share: Selection) -> dict[Key, tuple[float | Failure, bool]]:
        """Each sample's reward, and whether its text had to be cut."""
        return dict(zip(share.keys, self.models[role].forward(share.trajectories(), share.chats()), strict=True))

    async def prepare(self, step: StepSamples) -> tuple[dict[str, float], list[Experience]]:
        """The algorithm's targets. They need no device, so this does not queue behind the work that does."""

        def prepare() -> tuple[list[Experience], dict[str, float]]:
            keys, groups = step.samples.keys, [group_id for group_id, _ in step.samples.keys]
            scores = {role: gather_scores(parts, keys) for role, parts in step.scores.items()}
            samples = ScoredSamples(
                step.samples.trajectories(),
                step.rewards,
                groups,
                step.truncated,
                scores,
                step.kl_coef,
                step.baselines,
                step.reward_range,
            )
            return self.algorithm.prepare(samples)

        experiences, metrics = await in_thread(prepare)
        return metrics, experiences

    async def count(self, experiences: RemoteValue[list[Experience]]) -> int:
        return len(*await in_thread(fetch, [experiences]))

    def forward_backward(self, role: str, update: Update, loss: Loss) -> dict[str, float]:
        model = self.models[role]
        if update.first:  # fetched once for all the updates of a step
            [self._experiences] = fetch([update.experiences])
        samples = self._experiences[update.samples]
        if update.last:
            self._experiences = []
        objective = objective_of(self.algorithm, model.name, loss)
        return model.forward_backward(samples, objective, just_scored=update.first)

    def optim_step(self, role: str) -> dict[str, float]:
        return self.models[role].optim_step()

    def evaluate(self, role: str, experiences: RemoteValue[list[Experience]]) -> dict[str, float]:
        model = self.models[role]
        return model.evaluate(*fetch([experiences]), objective_of(self.algorithm, model.name, Loss()))

    def export(self, role: str, folder: Path) -> None:
        self.models[role].export(folder)

    # The weight sync: the actor's side, and then an engine's

    def prepare_sync(self) -> None:
        """An engine on these devices is about to wake, beside an actor that may still hold its training peak."""
        self.actor.keep_only_weights()

    def open_link(self, transport: Transport, engines: int) -> Link | None:
        """Where the engines find the sender, or None if they are in its processes."""
        beside = self.engine if isinstance(self.engine, TransformersEngine) else None
        self.sender = self.sender or WeightSender(self.config, self.device, self.actor, transport, beside)
        return None if beside else self.sender.listen(self.ip, engines)

    def connect_sender(self, link: Link) -> str | None:
        assert self.sender
        return self.sender.connect(link)

    def send_weights(self, version: int, keep_tower: bool) -> WeightChecksum:
        assert self.sender
        return self.sender.send(version, keep_tower)

    def send_average(self, version: int, keep_tower: bool) -> WeightChecksum:
        """Send the moving average. In a model that the engine shares, it stays until `put_average_back`."""
        if self._shares_model:
            self.actor.use_average(True)
            return self.send_weights(version, keep_tower)
        with self.actor.averaged():
            return self.send_weights(version, keep_tower)

    def put_average_back(self) -> None:
        self.actor.use_average(False)

    async def abort_sync(self) -> None:
        """Async, because the thread for blocking methods is the one that is stuck in the sync."""
        if self.sender:
            await in_thread(self.sender.abort)

    async def connect_receiver(self, link: Link, index: int) -> str | None:
        return await self.receiver.connect(link, index)

    async def can_keep_tower(self) -> bool:
        return self.receiver.can_keep_tower

    async def receive_weights(self, version: int, keep_tower: bool) -> WeightChecksum:
        return await self.receiver.receive(version, keep_tower)

    # A live run's versions: the actor writes them, and the serving engines read them

    def first_replies(self, prompts: list[list[int]]) -> FirstReplies:
        return self._collapse.first_replies(prompts)

    def find_collapse(self, first: FirstReplies, trained: RemoteValue[list[Experience]] | None) -> str | None:
        [experiences] = fetch([trained]) if trained else [[]]
        return self._collapse.fault(first, [each.trajectory for each in experiences])

    @cached_property
    def _collapse(self) -> CollapseCheck:
        path = self.config.actor.model_name_or_path
        with sharing_tokenizers(self._tokenizers):
            tokenizer = load_tokenizer(path, self.config)
        return CollapseCheck(self.actor, tokenizer, stop_token_ids(path, tokenizer))

    def save_version(self, folder: Path, version: int, vllm: bool, last: Path | None) -> WeightChecksum:
        """`last` is where the last version that this process wrote now lies. A frozen tower is taken from there."""
        self.actor.check_finite()
        frozen, limit = self.config.freezes_tower, self.config.rollout.sync_bucket_mb * 2**20
        part = partial(self.actor.weights, self.device.compute_dtype, checkpoint_names=vllm)
        tower, weights = part(part="tower") if frozen and not last else iter(()), part(part="text" if frozen else "all")
        hasher = self._version_hasher
        try:
            if not dist.is_initialized() or dist.get_rank() == 0:
                with disk.writing(folder.parent):
                    if frozen and last:
                        link_tower(last, folder)
                    elif frozen:
                        write_tower(hasher.passing(tower), folder, limit)
                    write_weights(hasher.passing(weights), folder, limit)
        finally:
            deque(chain(tower, weights), maxlen=0)  # gathering a tensor is a collective
        return hasher.checksum(version)

    async def check_version(self, folder: Path, checksum: WeightChecksum) -> None:
        await in_thread(check_weights, folder, checksum)

    async def load_version(self, folder: Path, version: int) -> WeightChecksum:
        held, self._loaded_tower = self._loaded_tower, await in_thread(tower_files, folder)
        keep_tower = bool(held) and held == self._loaded_tower and self.receiver.can_keep_tower
        return await self.receiver.load(folder, version, keep_tower)

    # Checkpoints. Their library is slow to import, and many runs never need it.

    def checkpoint_needs(self, role: str, folder: Path) -> RankNeeds:
        from async_rlhf.checkpoints.tensors import sizes

        model, ranks = self.models[role], dist.get_world_size() if dist.is_initialized() else 1
        own, whole = sizes(model.state_dict())
        network = model.network.model
        width = 4 if network.stored_float32.mostly else self.device.compute_dtype.itemsize
        export = width * sum(parameter.numel() for parameter in network.parameters())
        return RankNeeds(socket.gethostname(), folder.is_dir(), free_memory(), own, whole / ranks, export / ranks)

    def start_saving(self, role: str, folder: Path) -> None:
        from async_rlhf.checkpoints.tensors import Saver

        self.models[role].check_finite()
        if role not in self._savers:
            self._savers[role] = Saver()
        self._savers[role].start(self.models[role].state_dict(), folder)

    async def finish_saving(self, role: str) -> None:
        await in_thread(self._savers[role].wait)

    def resume(self, role: str, folder: Path, updates_left: int = 0) -> None:
        from async_rlhf.checkpoints.tensors import load

        state = self.models[role].state_dict()
        load(state, folder)
        self.models[role].load_state_dict(state)
        self.models[role].extend_schedule(updates_left)


def _check_shared_storage(config: Config) -> None:
    """At the start, and not when the first checkpoint or the final model would be lost to it."""
    needed = [config.checkpoint_dir] if config.ckpt.save_steps > 0 or config.eval.interval > 0 else []
    if not dist.is_initialized() or dist.get_rank() == 0:
        needed.append(Path(config.ckpt.output_dir, "run.yaml"))
    for path in needed:
        if not path.exists():
            raise CheckpointError(
                f"The node {socket.gethostname()} cannot see {path}, which the driver has made. "
                "Put --ckpt.output_dir and --ckpt.path on storage that all nodes share."
            )
