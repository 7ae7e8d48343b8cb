"""`ModelRole`: the driver's handle on one model and its ranks."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from async_rlhf.algorithms import algorithm_of
from async_rlhf.batch import PromptGroup, share_out
from async_rlhf.checkpoints.automatic import RankNeeds
from async_rlhf.cluster.calls import Call
from async_rlhf.cluster.cluster import Devices
from async_rlhf.cluster.remote_value import RemoteValue, SamplesLostError
from async_rlhf.cluster.worker import CallResult
from async_rlhf.cluster.workers import WorkerGroup
from async_rlhf.environments.rewards import as_outcome
from async_rlhf.errors import CheckpointError, WorkerLostError
from async_rlhf.placement.parallelism import Parallelism
from async_rlhf.roles.role import Role, WorkerSettings
from async_rlhf.types import Experience, Failure
from async_rlhf.weight_sync.checksum import WeightChecksum
from async_rlhf.worker import worker
from async_rlhf.worker.messages import FirstReplies, Scores, Selection, StepSamples

T = TypeVar("T")


class ModelRole(Role):
    """One of the algorithm's models, such as the actor or the reference."""

    def __init__(
        self, name: str, devices: Devices, settings: WorkerSettings, workers: WorkerGroup, alone: bool
    ) -> None:
        super().__init__(name, devices, settings)
        self._algorithm = algorithm_of(settings.config)
        self.spec = self._algorithm.roles[name]
        self.workers = workers
        self.version = 0  # the steps that it has been trained for
        # A frozen model with processes of its own loses nothing when they die.
        self._restartable = alone and not self.spec.trained
        self._restarting = asyncio.Lock()
        self._loaded = False
        self._half_trained = False  # during an update, and for good if that fails

    async def load(self) -> None:
        await self._run("load", self.workers.each(Call.of(worker.load, self.name)), self.settings.timeline.step)
        self._loaded = True

    async def score(self, groups: Sequence[PromptGroup], step: int, *, averaged: bool = False) -> list[Scores]:
        """Log-probs and values stay with the workers. A reward model's rewards are put into the responses instead.

        With `averaged`, a trained role scores with its moving average, if it keeps one.
        """
        if self.spec.summed:
            return [await self._sums(groups, step)]
        if self.spec.output != "reward":
            forward = worker.forward_average if averaged and self.spec.trained else worker.forward
            replies = await self._forward(lambda share: Call.keeping(forward, self.name, share), groups, step)
            return [reply.stored for reply in replies if reply.stored]
        if groups := [group for group in groups if group.uses_reward_model and group.responses]:
            parts = await self._forward(lambda share: Call.of(worker.compute_rewards, self.name, share), groups, step)
            results = {key: result for part in parts for key, result in part.value.items()}
            for group in groups:
                for index, response in enumerate(group.responses):
                    reward, response.cut = results[group.id, index]
                    response.outcomes["model"] = reward if isinstance(reward, Failure) else as_outcome(reward)
        return []

    async def prepare(self, samples: StepSamples) -> tuple[dict[str, float], RemoteValue[list[Experience]]]:
        """Have the first rank make the training targets. That is work for its CPU, so it takes no turn."""
        [reply] = await self.workers.call({0: Call.keeping(worker.prepare, samples)}, label="Computing advantages")
        assert reply.stored
        return reply.value, reply.stored

    async def train(self, experiences: RemoteValue[list[Experience]], step: int, kl_coef: float) -> dict[str, float]:
        if not self._algorithm.updates(self.name, step):
            self.version = step
            return {}
        async with self.lease(step) as lease:
            every = self.workers.each(Call.of(worker.train, self.name, experiences, kl_coef))
            self._half_trained = True
            with self.settings.timeline.phases["ppo_train"]:
                replies = await self.call(lease, self.workers, every, name=f"{self.name}.train", step=step)
            self._half_trained = False
            self.version = step  # inside the turn, so that a weight sync never sees one without the other
        return replies[0].value

    async def evaluate(self, experiences: RemoteValue[list[Experience]], step: int) -> dict[str, float]:
        every = self.workers.each(Call.of(worker.evaluate, self.name, experiences))
        return (await self._run("evaluate", every, step))[0].value

    async def export(self, folder: Path) -> None:
        if self._half_trained and not self.workers.lost:  # a death has an error of its own
            raise CheckpointError(
                f"The {self.name}'s update of step {self.version + 1} failed halfway, so it is not exported. "
                "`async-rlhf export` makes a model from a checkpoint."
            )
        await self._run("export", self.workers.each(Call.of(worker.export, self.name, folder)), self.version)

    async def first_replies(self, prompts: list[list[int]]) -> FirstReplies:
        every = self.workers.each(Call.of(worker.first_replies, prompts))
        return (await self._run("check", every, self.version))[0].value

    async def find_collapse(self, first: FirstReplies, trained: RemoteValue[list[Experience]] | None) -> str | None:
        """What is wrong with its replies, to the built-in questions and to the prompts it was just `trained` on."""
        every = self.workers.each(Call.of(worker.find_collapse, first, trained))
        return (await self._run("check", every, self.version))[0].value

    async def save_version(self, folder: Path, vllm: bool, last: Path | None) -> WeightChecksum:
        """The weights as an engine takes them."""
        every = self.workers.each(Call.of(worker.save_version, folder, self.version, vllm, last))
        return (await self._run("publish", every, self.version))[0].value

    async def checkpoint_needs(self, folder: Path) -> list[RankNeeds]:
        every = self.workers.each(Call.of(worker.checkpoint_needs, self.name, folder))
        return [reply.value for reply in await self._run("checkpoint", every, self.version)]

    async def start_saving(self, folder: Path) -> None:
        every = self.workers.each(Call.of(worker.start_saving, self.name, folder / self.name))
        await self._run("checkpoint", every, self.version)

    async def finish_saving(self) -> None:
        """Writing needs no device, so it takes no turn."""
        every = self.workers.each(Call.of(worker.finish_saving, self.name))
        await self.workers.call(every, label=f"Saving the {self.name}")

    async def resume(self, folder: Path, step: int, updates_left: int) -> None:
        call = Call.of(worker.resume, self.name, folder / self.name, updates_left)
        await self._run("resume", self.workers.each(call), step)
        self.version = step

    async def _sums(self, groups: Sequence[PromptGroup], step: int) -> Scores:
        """Only the groups that it has not seen in an earlier epoch are computed."""
        sums = {group.id: group.sums for group in groups if group.sums is not None}
        if unseen := [group for group in groups if np.isnan(sums[group.id]).any()]:
            for part in await self._forward(lambda share: Call.of(worker.sum_scores, self.name, share), unseen, step):
                for (group_id, index), total in part.value.items():
                    sums[group_id][index] = total
        return RemoteValue(value={(key, i): own[i : i + 1] for key, own in sums.items() for i in range(len(own))})

    async def _forward(
        self, call: Callable[[Selection], Call[T]], groups: Sequence[PromptGroup], step: int
    ) -> list[CallResult[T]]:
        """Share the groups out. Ranks that split layers or tokens get the same share, and one of them answers."""
        width = Parallelism.of(self.settings.config, self.workers.size).width
        shares = share_out(groups, self.workers.size // width, chats=self.spec.output == "reward")
        by_rank = {rank: call(shares[rank // width]) for rank in range(self.workers.size)}
        while True:
            try:
                await self._revive()
                return (await self._run("forward", by_rank, step))[::width]
            except WorkerLostError as error:
                if isinstance(error, SamplesLostError) or not self._restartable:
                    raise

    async def _revive(self) -> None:
        async with self._restarting:
            if self._restartable and (self.workers.lost or not self._loaded):
                self._loaded = False
                self.settings.count_restart(f"Restarting the {self.name} model.", self.workers.lost)
                self.group.forget(self.member)
                await self.settings.start(self.workers)
                await self.load()

    async def _run(self, what: str, by_rank: Mapping[int, Call[T]], step: int) -> list[CallResult[T]]:
        async with self.lease(step) as lease:
            if not self._loaded and what != "load":
                raise WorkerLostError(f"The {self.name} model is being restarted.")
            return await self.call(lease, self.workers, by_rank, name=f"{self.name}.{what}", step=step)

    async def _vacate(self) -> None:
        await self.hand_over(self.workers, Call.of(worker.vacate, self.name), "vacate")

    async def _restore(self) -> None:
        await self.hand_over(self.workers, Call.of(worker.restore, self.name), "restore")
