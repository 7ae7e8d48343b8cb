"""A worker's models: one rank of each role of its device group."""

import math
import socket
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import torch.distributed as dist

from async_rlhf.algorithms import Algorithm, RoleSpec, algorithm_of
from async_rlhf.algorithms.algorithm import ScoredSamples
from async_rlhf.algorithms.updates import LossSpec
from async_rlhf.algorithms.user_loss import try_loss
from async_rlhf.cluster.remote_value import RemoteValue, fetch
from async_rlhf.cluster.user_code import PackedFunctions
from async_rlhf.config import Config
from async_rlhf.errors import CheckpointError
from async_rlhf.models.device import Device
from async_rlhf.models.openmp import releasing_team
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.critic import Critic
from async_rlhf.models.roles.objective import Objective, objective_of
from async_rlhf.models.roles.pooled import FrozenActor
from async_rlhf.models.roles.reference import AdapterOffReference, Reference
from async_rlhf.models.roles.reward import RewardModel
from async_rlhf.models.roles.trained_reward import TrainedRewardModel
from async_rlhf.tasks import in_thread
from async_rlhf.text.tokenizer import sharing_tokenizers
from async_rlhf.types import Experience, Failure
from async_rlhf.worker.demonstrations import passes, prepare_both
from async_rlhf.worker.messages import Key, Prepared, SampleScores, Scores, Selection, Update, gather_scores


class WorkerModels:
    """Loads the models, scores and trains with them, and exports them. All ranks make the same calls."""

    def __init__(
        self, config: Config, device: Device, total_updates: int | None, functions: PackedFunctions | None
    ) -> None:
        self.config, self.device = config, device
        self.by_role: dict[str, Any] = {}
        self.tokenizers: dict[str, Any] = {}  # loaded once for all that this process runs
        self._total_updates, self._functions = total_updates, functions
        self._experiences: list[Experience] = []  # of the step in training

    @cached_property
    def algorithm(self) -> Algorithm:
        return algorithm_of(self.config, self._functions.unpack() if self._functions else None)

    @property
    def actor(self) -> Actor:
        return self.by_role["actor"]

    def load(self, role: str, spec: RoleSpec) -> None:
        config, device = self.config, self.device
        if spec.trained and not spec.pooled:
            _check_shared_storage(config)
        with sharing_tokenizers(self.tokenizers):
            match spec:
                case RoleSpec(pooled=True):
                    self.by_role[role] = (
                        FrozenActor(config, device) if config.uses_lora else Actor(config, device, None)
                    )
                case RoleSpec("log_probs", trained=True):
                    if loss := self.algorithm.functions.loss:
                        try_loss(loss, config, device.torch)
                    self.by_role[role] = self._new_actor()
                case RoleSpec("log_probs", adapter_off=True):
                    self.by_role[role] = AdapterOffReference(self.actor)
                case RoleSpec("log_probs"):
                    self.by_role[role] = Reference(config, device, role)
                case RoleSpec("values"):
                    self.by_role[role] = Critic(config, device, self._total_updates)
                case RoleSpec("reward", trained=True):
                    self.by_role[role] = TrainedRewardModel(config, device, self._total_updates)
                case RoleSpec("reward"):
                    self.by_role[role] = RewardModel(config, device)

    def vacate(self, role: str) -> None:
        self.by_role[role].vacate()

    def restore(self, role: str) -> None:
        self.by_role[role].restore()

    def forward(self, role: str, share: Selection) -> tuple[None, dict[Key, SampleScores]]:
        model, trajectories = self.by_role[role], share.trajectories()
        if isinstance(model, Actor):
            scores = model.forward_in_detail(trajectories)
        else:
            scores = [{role: values} for values in model.forward(trajectories)]
        return None, dict(zip(share.keys, scores, strict=True))

    def forward_average(self, role: str, share: Selection) -> tuple[None, dict[Key, SampleScores]]:
        with self.by_role[role].averaged():
            return self.forward(role, share)

    def sum_scores(self, role: str, share: Selection, averaged: bool) -> dict[Key, float]:
        model = self.by_role[role]
        with model.averaged() if averaged else nullcontext():
            scores = model.forward(share.trajectories())
        return {key: float(values.sum(dtype=float)) for key, values in zip(share.keys, scores, strict=True)}

    def compute_rewards(self, role: str, share: Selection) -> dict[Key, tuple[float | Failure, bool]]:
        """Each sample's reward, and whether its text had to be cut."""
        return dict(
            zip(share.keys, self.by_role[role].forward(share.trajectories(), share.columns["chat"]), strict=True)
        )

    async def prepare(
        self, samples: Selection, scores: Mapping[str, Sequence[Scores]], kl_coef: float, reward_range: float
    ) -> tuple[Prepared, list[Experience]]:
        """Make the algorithm's targets. That needs no device, so it does not queue behind the work that does."""

        def prepare(samples: Selection) -> tuple[list[Experience], dict[str, float]]:
            groups = [group_id for group_id, _ in samples.keys]
            by_role = gather_scores(chain.from_iterable(scores.values()), samples.keys)
            scored = ScoredSamples(samples.trajectories(), groups, samples.columns, by_role, kl_coef, reward_range)
            return self.algorithm.prepare(scored)

        @releasing_team()
        def prepare_all() -> tuple[Prepared, list[Experience]]:
            experiences, metrics = prepare_both(samples, prepare)
            means = [float(e.advantages.mean(dtype=float)) if len(e.advantages) else math.nan for e in experiences]
            return Prepared(metrics, means), experiences

        return await in_thread(prepare_all)

    def forward_backward(self, role: str, update: Update, loss: LossSpec) -> dict[str, float]:
        model = self.by_role[role]
        if update.first:  # fetched once for all the updates of a step
            [self._experiences] = fetch([update.experiences])
        samples = self._experiences[update.samples]
        if update.last:
            self._experiences = []
        metrics: dict[str, float] = {}
        for part, objective, share in passes(samples, self._objective(role, loss), imitates=role == "actor"):
            metrics |= model.forward_backward(part, objective, just_scored=update.first, share=share)
        return metrics

    def optim_step(self, role: str) -> dict[str, float]:
        return self.by_role[role].optim_step()

    def evaluate(self, role: str, experiences: RemoteValue[list[Experience]]) -> dict[str, float]:
        model = self.by_role[role]
        return model.evaluate(*fetch([experiences]), objective_of(self.algorithm, model.name, LossSpec()))

    def export(self, role: str, folder: Path) -> None:
        self.by_role[role].export(folder, adapter_only=role == "actor" and self.config.ckpt.adapter_only)

    def _new_actor(self) -> Actor:
        return Actor(self.config, self.device, self._total_updates)

    def _objective(self, role: str, loss: LossSpec) -> Objective:
        return objective_of(self.algorithm, self.by_role[role].name, loss)


def _check_shared_storage(config: Config) -> None:
    """Fail at the start if this node cannot see the run's folders, and not when the first save would be lost."""
    needed = [config.checkpoint_dir] if config.ckpt.save_steps > 0 or config.eval.interval > 0 else []
    if not dist.is_initialized() or dist.get_rank() == 0:
        needed.append(Path(config.ckpt.output_dir, "run.yaml"))
    for path in needed:
        if not path.exists():
            raise CheckpointError(
                f"The node {socket.gethostname()} cannot see {path}, which the driver has made. "
                "Put --ckpt.output_dir and --ckpt.path on storage that all nodes share."
            )
