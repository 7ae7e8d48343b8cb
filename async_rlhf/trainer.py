"""`Trainer` and `train`: a run's lifetime and its public calls. The steps themselves are in `loop`."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from async_rlhf.algorithms import UserFunctions
from async_rlhf.algorithms.plugin import UserFunction
from async_rlhf.checkpoints.folder import check_export
from async_rlhf.cluster.cluster import Cluster
from async_rlhf.config import Config
from async_rlhf.engines.engine import Completion, Request
from async_rlhf.environments.agents import Agent
from async_rlhf.environments.environment import Environment
from async_rlhf.environments.rewards import GroupRewardFunction, RewardFunction
from async_rlhf.errors import (
    OptionsError,
    WorkerLostError,
)
from async_rlhf.inputs.given import UserInputs
from async_rlhf.kinds import kind_of
from async_rlhf.live.service import LiveService
from async_rlhf.live.source import LiveSource
from async_rlhf.loop import Loop
from async_rlhf.run.resources import RunResources, open_run
from async_rlhf.run.training import NOT_RUNNING, Step, Training, join
from async_rlhf.serving.choice import Chunk
from async_rlhf.serving.pacing import Pacer
from async_rlhf.serving.responder import PolicyResponder
from async_rlhf.sources.dataset import DatasetSource
from async_rlhf.sources.rollouts import RolloutSource
from async_rlhf.sources.source import OpenSource
from async_rlhf.tasks import finish, in_thread, spawn
from async_rlhf.types import Reply

if TYPE_CHECKING:
    from starlette.types import ASGIApp

T = TypeVar("T")


@dataclass(frozen=True)
class Result:
    output_dir: Path
    steps: int
    metrics: dict[str, float]  # of the last step


class Trainer:
    """One training run. Workers start when its `async with` is entered, and are released when that is left.

    `prompts` and `eval_prompts` are strings, chat messages or dict rows, in place of the data sets that the options
    name, and `prompts` may be an async iterable. `reward` is a plain or async function of one `Sample`. `agent` is
    an async function of one `Episode`. `group_reward` gets the list of a prompt's samples, and returns their rewards.
    `environments` mixes several tasks, each with its own prompts and rewards.

    With `algo.name` sft, rm or dpo, `prompts` and `eval_prompts` are rows that hold their responses too.

    With `live.enable` it learns from `feedback` on the replies that it serves, and needs no prompts and no reward.

    `advantage` turns one group's rewards into relative ones, and `loss` gives a loss for each sampled token. Both
    replace the built-in ones, and run in the workers. Runs that are given the same `cluster` take turns on its devices.
    """

    def __init__(
        self,
        config: Config,
        *,
        prompts: Iterable[Any] | AsyncIterable[Any] | None = None,
        eval_prompts: Iterable[Any] | None = None,
        reward: RewardFunction | None = None,
        agent: Agent | None = None,
        cluster: Cluster | None = None,
        group_reward: GroupRewardFunction | None = None,
        environments: Sequence[Environment] | None = None,
        advantage: UserFunction | None = None,
        loss: UserFunction | None = None,
    ) -> None:
        if not isinstance(config, Config):
            raise OptionsError(f"config must be a Config, not a {type(config).__name__}. Try Config(**options).")
        self.config = config
        self._given = UserInputs(
            prompts, eval_prompts, reward, agent, group_reward, environments, UserFunctions(advantage, loss)
        )
        self._source: OpenSource = (
            DatasetSource if config.offline else LiveSource if config.live.enable else RolloutSource
        )
        self._cluster = cluster or Cluster(config.cluster.address)
        self._stack: contextlib.AsyncExitStack | None = None
        self._run: RunResources
        self._training: Training
        self._policy: PolicyResponder
        self._pacer: Pacer
        self._finished = False  # `run` has trained to the end

    async def __aenter__(self) -> Self:
        if hasattr(self, "_run"):
            raise RuntimeError(
                "A Trainer is one run. Make a new one, with ckpt.load_enable to go on from a checkpoint."
            )
        stack = contextlib.AsyncExitStack()
        try:
            self._run = await open_run(stack, kind_of(self.config), self.config, self._given, self._cluster)
            self._training = Training(self._run, self._source)
            layout, live = self._run.layout, self._run.live
            # Engines that train too keep half of their room for the rollouts.
            room = self.config.rollout.max_sequences * (layout.serving_engines or layout.engines / 2)
            prompter, status = self._run.inputs.prompter, self._run.status
            self._policy = PolicyResponder(
                prompter,
                self.config.rollout,
                self._serve,
                max(int(room), 1),
                failure=lambda: self._serving_failure,
                record=live.feedback.begin if live else None,
                traffic=live.traffic if live else None,
                health=status.health,
                metrics=[live.metrics, status.metrics] if live else [status.metrics],
            )
            self._pacer = Pacer()
            stack.push_async_callback(self._close)
            if live and live.served:
                await live.engines.until_up()
                self._training.start_in_background()
            else:
                await self._loop.start()
            status.retries = bool(live)  # only now, since a run that cannot begin should say so at once
        except BaseException:
            await finish(stack.aclose())
            raise
        self._stack = stack
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        assert self._stack
        stack, self._stack = self._stack, None
        self._run.status.stop_retrying()
        try:
            # A checkpoint is worth waiting for, unless the caller is in a hurry.
            if kind is None and not self._training.diverged:
                await self._loop.progress.settle_checkpoints()
            elif kind is None or issubclass(kind, Exception):
                await self._training.keep_progress(halt=True)
                with contextlib.suppress(Exception):
                    await self._run.checkpointer.wait()
        finally:
            await finish(stack.aclose())

    @property
    def _loop(self) -> Loop:
        return self._training.loop

    @property
    def completed_steps(self) -> int:
        """Steps so far, including those before a resume."""
        return self._loop.progress.step

    @property
    def planned_steps(self) -> int | None:
        """The run's length if no prompt is dropped, or None for a stream without `max_steps`."""
        return self._run.planned_steps

    @property
    def served_version(self) -> int:
        """The steps that the weights which answer now had been trained for."""
        self._live_policy()
        if live := self._run.live:
            assert live.served
            return live.served.number
        assert self._loop.roles.generator
        version = self._loop.roles.generator.version
        return self.completed_steps if version is None else version

    @property
    def _serving_failure(self) -> Exception | None:
        """Why no request will be answered again, if that is so. `async-rlhf serve` exits on it."""
        if live := self._run.live:
            return live.engines.failure
        generator, over = self._loop.roles.generator, self._finished or self._run.status.failed
        return self._training.diverged or (generator.failure if generator and over else None)  # or a rollback follows

    async def steps(self) -> AsyncIterator[Step]:
        """Train, a step for each item. Leaving the loop pauses training, and a new call goes on.

        If the caller is cancelled, the step in progress is finished all the same, and the next call yields it.
        """
        self._check_open()
        async for step in self._training.steps():
            yield step

    async def generate(
        self,
        prompts: Iterable[Any],
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        tools: Sequence[Any] | None = None,
        store: bool = True,
    ) -> list[Reply]:
        """A reply to each text or chat, at the generator's next turn. What is left out is as in training.

        A reply's text ends before the first `stop` string. The chat template shows the `tools`, which are JSON schemas
        or functions, and their calls are in the reply's `tool_calls`. Without `store`, a live run records nothing.
        """
        self._check_open()
        if turn := self._pacer.hold():
            await turn
        self._check_generates()
        policy = self._policy
        return await policy.generate(
            prompts, policy.settings(max_new_tokens, temperature, top_p, seed, stop, tools, store)
        )

    def stream(
        self,
        prompt: Any,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        tools: Sequence[Any] | None = None,
        store: bool = True,
    ) -> AsyncGenerator[Chunk, None]:
        """The reply that `generate` gives to one text or chat, in chunks as it is sampled. Closing it ends that."""
        policy = self._live_policy()
        return policy.stream(prompt, policy.settings(max_new_tokens, temperature, top_p, seed, stop, tools, store))

    async def feedback(self, reply_id: str, reward: float, *, index: int = 0, conversation: bool = True) -> bool:
        """Rate a reply of a live run. Returns whether it will be trained, once it is on disk.

        With `conversation`, the rating also covers the chat's earlier replies, back to one that has a rating of its
        own. `index` picks one of the choices of an HTTP request. An unknown id raises DataError.
        """
        return await self._service().feedback.rate(reply_id, reward, index, conversation)

    async def forget(self, reply_id: str) -> bool:
        """Delete a reply, its later turns and their ratings from the run's files. Returns whether it was there."""
        return await self._service().feedback.forget(reply_id)

    async def pin(self, version: int | None) -> None:
        """Serve one of a live run's kept versions, also after a restart. None goes back to the newest that passed."""
        service = self._service()
        await join(spawn(self._training.tasks, service.pin(version)))

    def asgi(self, *, api_key: str | None = None) -> "ASGIApp":
        """OpenAI's API for the live policy, as an app to mount. The key defaults to ASYNC_RLHF_API_KEY.

        It may be made before the Trainer is entered, and answers with 503 while that is not running.
        """
        from async_rlhf.live.routes import feedback_routes
        from async_rlhf.serving.public import public_app, read_key

        self._check_generates()
        routes = feedback_routes(lambda: self._service().feedback) if self.config.live.enable else []
        return public_app(read_key(api_key), lambda: self._policy if self._stack else None, routes)

    async def checkpoint(self) -> Path:
        """Save all that is needed to resume, as of the last whole step. Returns the folder, once it is on disk."""
        self._check_open()
        await self._run.status.try_now()
        return await join(self._own(lambda loop: loop.progress.checkpoint()))

    async def save(self, folder: str | os.PathLike[str] | None = None) -> Path:
        """Export the policy and its tokenizer for `from_pretrained`, by default to the output folder.

        A live run exports the version that it serves. A model that this run did not write is not replaced.
        """
        path = Path(self.config.ckpt.output_dir if folder is None else folder)
        self._check_open()
        await in_thread(check_export, self.config, self._run.config, path)
        await self._run.status.try_now()
        await join(self._own(lambda loop: loop.progress.export(path)))
        return path

    async def run(self, on_step: Callable[[Step], object] = lambda step: None) -> Result:
        """Train to the end, and export the model. After `stop` it returns early, and exports nothing."""
        self._check_open()
        metrics: dict[str, float] = {}
        try:
            while True:
                async for step in self.steps():
                    metrics = step.metrics
                    on_step(step)
                if self._training.stopping:
                    return Result(Path(self.config.ckpt.output_dir), self.completed_steps, metrics)
                try:
                    folder = await self.save()
                except WorkerLostError as error:
                    await self._training.roll_back(error)
                    continue
                await self._run.checkpointer.drop_rolling()
                self._finished = True
                return Result(folder, self.completed_steps, metrics | self._loop.progress.closing_metrics)
        except Exception:
            self._run.status.note_failure()
            if self._stack:  # the caller may catch the error, and leave as if all were well
                await self._training.keep_progress()
            raise

    async def stop(self) -> Path:
        """End training as soon as possible, and save a checkpoint to go on from. Returns its folder.

        An update in progress is finished, and generation is dropped. `steps` and `run` then end, in whichever task.
        """
        self._check_open()
        return await self._training.stop()

    def _serve(self, request: Request) -> asyncio.Task[Completion]:
        if live := self._run.live:  # whatever becomes of training
            self._check_open()
            return spawn(self._training.tasks, live.engines.serve(request))

        async def serve(loop: Loop) -> Completion:
            assert loop.roles.generator
            return await loop.roles.generator.serve(request, loop.progress.step)

        return self._own(serve, may_end_run=False)  # a caller's odd prompt proves nothing about the weights

    def _live_policy(self) -> PolicyResponder:
        self._check_open()
        self._check_generates()
        return self._policy

    def _service(self) -> LiveService:
        self._check_open()
        if not self._run.live:
            raise OptionsError("This run records no replies and keeps no versions. Start it with --live.enable.")
        return self._run.live

    def _check_generates(self) -> None:
        if self.config.offline:
            raise OptionsError("This run's algorithm has no engine, so it cannot generate.")

    def _check_open(self) -> None:
        if self._stack is None:
            raise RuntimeError(NOT_RUNNING)

    def _own(self, work: Callable[[Loop], Awaitable[T]], *, may_end_run: bool = True) -> asyncio.Task[T]:
        self._check_open()
        return self._training.own(work, may_end_run=may_end_run)

    async def _close(self) -> None:
        await self._policy.close()
        await self._training.close()


async def train(
    config: Config,
    *,
    prompts: Iterable[Any] | AsyncIterable[Any] | None = None,
    eval_prompts: Iterable[Any] | None = None,
    reward: RewardFunction | None = None,
    agent: Agent | None = None,
    cluster: Cluster | None = None,
    group_reward: GroupRewardFunction | None = None,
    environments: Sequence[Environment] | None = None,
    advantage: UserFunction | None = None,
    loss: UserFunction | None = None,
) -> Result:
    """Run a `Trainer` to the end, and export the final model to the output folder."""
    trainer = Trainer(
        config,
        prompts=prompts,
        eval_prompts=eval_prompts,
        reward=reward,
        agent=agent,
        cluster=cluster,
        group_reward=group_reward,
        environments=environments,
        advantage=advantage,
        loss=loss,
    )
    async with trainer:
        return await trainer.run()
