"""The driver's handle on a role: every call takes a turn on the role's own device group, and is traced."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from async_rlhf.cluster.cluster import Devices
from async_rlhf.cluster.device_group import Resident, Turn
from async_rlhf.cluster.ledger import Ledger
from async_rlhf.cluster.stored import SamplesLostError, Stored
from async_rlhf.cluster.worker import OutOfMemoryError, Reply
from async_rlhf.cluster.workers import WorkerGroup
from async_rlhf.config import Config
from async_rlhf.driver.batch import Rollout, share_out
from async_rlhf.driver.protocol import Key, Scores
from async_rlhf.errors import WorkerError, WorkerLostError
from async_rlhf.plan import memory_advice
from async_rlhf.samples import Experience, Span

logger = logging.getLogger(__name__)


@dataclass
class Context:
    """What all roles of one run have in common."""

    config: Config
    gpu: bool
    total_updates: int | None
    host: str  # the class that workers host
    ledger: Ledger = field(default_factory=Ledger)
    restarts: int = 0

    async def start(self, workers: WorkerGroup) -> None:
        await workers.start(self.host, self.config, self.gpu, self.total_updates)
        if workers.size > 1:
            label = "Connecting the ranks"
            [meeting] = await workers.call("listen", {0: ()}, label=label)
            await workers.call("join", {r: (meeting.value, r, workers.size) for r in range(workers.size)}, label=label)

    def count_restart(self, what: str, cause: object) -> None:
        """Allow one more restart, or end the run."""
        if self.restarts >= self.config.cluster.max_restarts:
            raise WorkerError(
                f"{cause}\nThe run has had {self.restarts} restart(s), which is all that --cluster.max_restarts allows."
            )
        self.restarts += 1
        logger.warning("%s %s", what, cause)


class Role:
    """What model roles and the generator have in common."""

    def __init__(self, name: str, devices: Devices, context: Context) -> None:
        self.name = name
        self.group = devices.group
        self.place = devices.layout.name  # runs that share a group may each have another name for it
        self.context = context
        self.resident = Resident(self, self._vacate, self._restore)

    @contextlib.asynccontextmanager
    async def turn(self, step: int, *beside: "Role", shared: bool = False) -> AsyncIterator[Turn]:
        residents = [role.resident for role in (self, *beside)]
        async with contextlib.AsyncExitStack() as stack:
            with self.context.ledger.waiting(self.place, self.name, step):
                turn = await stack.enter_async_context(self.group.turn(*residents, shared=shared))
            yield turn

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        try:
            with self.context.ledger.busy[self.place]:
                yield
        except OutOfMemoryError as error:
            advice = memory_advice(self.name, self.context.config)
            raise WorkerError(f"The {self.name} role ran out of memory. {advice}\n{error}") from error

    async def call(
        self,
        turn: Turn | None,
        workers: WorkerGroup,
        method: str,
        args: Mapping[int, tuple[Any, ...]],
        *,
        name: str,
        step: int,
        keep: bool = False,
    ) -> list[Reply]:
        """Without a turn of its own, the call is part of a hand-over."""
        with self.working():
            cover = turn.cover if turn else asyncio.shield
            replies = await workers.call(method, args, label=name, cover=cover, keep=keep)
        for rank, reply in zip(args, replies, strict=True):
            span = Span(
                name, self.place, reply.start, reply.end, step, workers.first + rank, "work" if turn else "handover"
            )
            self.context.ledger.spans.append(span)
        return replies

    async def hand_over(self, workers: WorkerGroup, method: str, verb: str) -> None:
        """A failure here must not reach the next role, which may be another run's. This role finds it later."""
        if workers.lost:
            return
        try:
            name, step = f"{verb}:{self.name}", self.context.ledger.step
            await self.call(None, workers, method, workers.each(), name=name, step=step)
        except WorkerError as error:
            await workers.stop(str(error))

    async def _vacate(self) -> None:
        raise NotImplementedError

    async def _restore(self) -> None:
        """Nothing, unless a role says otherwise."""


class ModelRole(Role):
    """The actor, the critic, the reference or the reward model."""

    def __init__(self, name: str, devices: Devices, context: Context, workers: WorkerGroup, alone: bool) -> None:
        super().__init__(name, devices, context)
        self.workers = workers
        self.version = 0  # the steps that it has been trained for
        # A frozen model with processes of its own loses nothing when they die.
        self._restartable = alone and name in ("ref", "reward")
        self._restarting = asyncio.Lock()
        self._loaded = False

    async def load(self) -> None:
        await self._run("load", "load", self.workers.each(self.name), self.context.ledger.step)
        self._loaded = True

    async def forward(self, rollouts: Sequence[Rollout], step: int) -> list[Scores]:
        """Log-probs or values. They stay with the workers."""
        replies = await self._score("forward", rollouts, step, self.name, keep=True)
        return [reply.stored for reply in replies if reply.stored]

    async def judge(self, rollouts: Sequence[Rollout], step: int) -> dict[Key, tuple[float, bool]]:
        """The reward model's reward for each sample, and whether it had to cut the text."""
        replies = await self._score("judge", rollouts, step, keep=False)
        return {key: result for reply in replies for key, result in reply.value.items()}

    async def advantages(self, step: int, *args: Any) -> tuple[dict[str, float], Stored[list[Experience]]]:
        [reply] = await self._run("advantages", "advantages", {0: args}, step, keep=True)
        assert reply.stored
        return reply.value, reply.stored

    async def train(self, experiences: Stored[list[Experience]], step: int, *args: Any) -> dict[str, float]:
        async with self.turn(step) as turn:
            every = self.workers.each(self.name, experiences, *args)
            with self.context.ledger.phases["ppo_train"]:
                replies = await self.call(turn, self.workers, "train", every, name=f"{self.name}.train", step=step)
            self.version = step  # inside the turn, so that a weight sync never sees one without the other
        return replies[0].value

    async def export(self, folder: Path) -> None:
        await self._run("export", f"{self.name}.export", self.workers.each(folder), self.version)

    async def start_saving(self, folder: Path) -> None:
        await self._run("checkpoint", "start_saving", self.workers.each(self.name, folder / self.name), self.version)

    async def finish_saving(self) -> None:
        """Writing needs no device, so it takes no turn."""
        await self.workers.call("finish_saving", self.workers.each(self.name), label=f"Saving the {self.name}")

    async def resume(self, folder: Path, step: int) -> None:
        await self._run("resume", "resume", self.workers.each(self.name, folder / self.name), step)
        self.version = step

    async def _score(self, method: str, rollouts: Sequence[Rollout], step: int, *args: Any, keep: bool) -> list[Reply]:
        width = self.context.config.ds.tensor_parallel_size
        shares = share_out(rollouts, self.workers.size // width)
        by_rank = {rank: (*args, shares[rank // width]) for rank in range(self.workers.size)}
        while True:
            try:
                await self._revive()
                return (await self._run("forward", method, by_rank, step, keep=keep))[::width]
            except WorkerLostError as error:
                if isinstance(error, SamplesLostError) or not self._restartable:
                    raise

    async def _revive(self) -> None:
        async with self._restarting:
            if self._restartable and (self.workers.lost or not self._loaded):
                self._loaded = False
                self.context.count_restart(f"Restarting the {self.name} model.", self.workers.lost)
                self.group.forget(self.resident)
                await self.context.start(self.workers)
                await self.load()

    async def _run(
        self, what: str, method: str, args: Mapping[int, tuple[Any, ...]], step: int, keep: bool = False
    ) -> list[Reply]:
        async with self.turn(step) as turn:
            if not self._loaded and what != "load":
                raise WorkerLostError(f"The {self.name} model is being restarted.")
            return await self.call(turn, self.workers, method, args, name=f"{self.name}.{what}", step=step, keep=keep)

    async def _vacate(self) -> None:
        await self.hand_over(self.workers, f"{self.name}.vacate", "vacate")

    async def _restore(self) -> None:
        await self.hand_over(self.workers, f"{self.name}.restore", "restore")
