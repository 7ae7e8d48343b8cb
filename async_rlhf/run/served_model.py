"""A model that is served and not trained. Its workers hold nothing that a restart would lose."""

import asyncio
import contextlib

from async_rlhf.cluster.cluster import Cluster
from async_rlhf.config import Config
from async_rlhf.engines.engine import Completion, Request
from async_rlhf.errors import WorkerError, WorkerLostError
from async_rlhf.run.standalone import OpenModel, open_model
from async_rlhf.serving.responder import PolicyResponder
from async_rlhf.tasks import Changes, cancel, spawn


class ServedModel:
    """Made by `open`. Requests that meet the death of a worker fail, and later ones wait until `watch` replaces it."""

    def __init__(self, model: OpenModel) -> None:
        self._model = model
        self._roles = model.new_roles()
        self._lost: Exception | None = None
        self._changes = Changes()
        self._tasks: set[asyncio.Task[Completion]] = set()
        assert self._roles.generator
        sequences = model.config.rollout.max_sequences * len(self._roles.generator.engines)
        self.policy = PolicyResponder(
            model.inputs.prompter,
            model.config.rollout,
            lambda request: spawn(self._tasks, self._serve(request)),
            sequences,
        )

    @classmethod
    async def open(cls, stack: contextlib.AsyncExitStack, config: Config, cluster: Cluster) -> "ServedModel":
        served = cls(await open_model(stack, config, cluster, "Loading"))
        stack.push_async_callback(served._close)
        await served._roles.start(None, 0)
        return served

    async def watch(self) -> None:
        """Start new workers whenever they are lost. It ends only by raising, when the restarts are used up."""
        while True:
            await self._changes.until(lambda: self._lost)
            self._model.settings.count_restart("Restarting the workers.", self._lost)
            await self._roles.stop()
            self._roles = self._model.new_roles()
            with contextlib.suppress(WorkerLostError):
                await self._roles.start(None, 0)
                self._lost = None
                self._changes.notify()

    async def _serve(self, request: Request) -> Completion:
        await self._changes.until(lambda: not self._lost)
        roles = self._roles
        assert roles.generator
        try:
            return await roles.generator.serve(request, 0)
        except WorkerError as error:
            if roles is self._roles and (isinstance(error, WorkerLostError) or roles.generator.failure):
                self._lost = error
                self._changes.notify()
            raise

    async def _close(self) -> None:
        await self.policy.close()
        await cancel(self._tasks)
        await self._roles.stop()
