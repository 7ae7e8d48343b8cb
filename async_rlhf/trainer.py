"""`Trainer` and `train`: a run's lifetime and its public calls. The steps themselves are in `loop`."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel

from async_rlhf.algorithms import UserFunctions, algorithm_of
from async_rlhf.algorithms.plugin import UserFunction
from async_rlhf.cluster.cluster import Cluster
from async_rlhf.config import Config
from async_rlhf.environments.agents import Agent
from async_rlhf.environments.environment import Environment
from async_rlhf.environments.rewards import GroupRewardFunction, RewardFunction
from async_rlhf.errors import (
    OptionsError,
    WorkerLostError,
)
from async_rlhf.inputs.given import UserInputs
from async_rlhf.kinds import parts_of
from async_rlhf.pool.attachment import Attachment
from async_rlhf.pool.policy import Policy
from async_rlhf.run.attempt import Attempt
from async_rlhf.run.folder.claim import check_export
from async_rlhf.run.opening import open_run
from async_rlhf.run.resources import RunResources
from async_rlhf.run.service import Service
from async_rlhf.run.training import NOT_RUNNING, Step, Training, join
from async_rlhf.run.workers import OwnWorkers, RunWorkers
from async_rlhf.serving.choice import Chunk
from async_rlhf.serving.keys import read_key
from async_rlhf.serving.pacing import Pacer
from async_rlhf.serving.responder import PolicyResponder
from async_rlhf.tasks import finish, in_thread
from async_rlhf.tracking.listening import listening, warnings_to
from async_rlhf.tracking.notebook import progress_bar
from async_rlhf.tracking.status_writer import StatusWriter
from async_rlhf.types import Reply

if TYPE_CHECKING:
    from starlette.types import ASGIApp


@dataclass(frozen=True)
class Result:
    """What a run has produced: the folder of its model, the steps that it has trained, and its last metrics."""

    output_dir: Path
    steps: int
    metrics: dict[str, float]  # of the last step


class Trainer:
    """One training run. Its workers live inside its `async with`, or between `start` and `close`.

    `prompts` and `eval_prompts` are strings, chat messages or dict rows, in place of the data sets that the options
    name, and `prompts` may be an async iterable. `reward` is a plain or async function of one `Sample`. `agent` is
    an async function of one `Episode`. `group_reward` gets the list of a prompt's samples, and returns their rewards.
    `environments` mixes several tasks, each with its own prompts and rewards.

    With an `algo.name` other than rl, `prompts` and `eval_prompts` are rows that hold their responses too.

    With `live.enable` it learns from `feedback` on the replies that it serves, and needs no prompts and no reward.

    `advantage` turns one group's rewards into relative ones, and `loss` gives a loss for each sampled token. Both
    replace the built-in ones, and run in the workers. Runs that are given the same `cluster` share its devices.

    With a pool's `policy`, it trains that one from its present weights, on the pool's model and devices.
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
        policy: Policy | None = None,
    ) -> None:
        if not isinstance(config, Config):
            raise OptionsError(f"config must be a Config, not a {type(config).__name__}. Try Config(**options).")
        self.config = config  # once it is entered, with all that the run has worked out for itself
        self._given = UserInputs(
            prompts, eval_prompts, reward, agent, group_reward, environments, UserFunctions(advantage, loss)
        )
        self._asked, self._parts, self._generates = config, parts_of(config), algorithm_of(config).generates
        self._workers = _workers_of(config, cluster, policy)
        self._stack: contextlib.AsyncExitStack | None = None
        self._opening = asyncio.Lock()  # or closing
        self._status = StatusWriter(config)
        self._run: RunResources[Any]
        self._service: Service
        self._training: Training
        self._pacer: Pacer

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, error: BaseException | None = None, *_: object) -> None:
        async with self._opening:
            stack, self._stack = self._stack, None
            if stack:
                async with self._closing(stack):
                    await self._training.leave(kind, error)

    async def start(self) -> None:
        """Check the inputs, claim the folder and start the workers. With `close`, it does what `async with` does."""
        async with self._opening:
            if hasattr(self, "_run"):
                raise RuntimeError(
                    "The Trainer is already running."
                    if self._stack
                    else "A Trainer is one run. Make a new one, with ckpt.load_enable to go on from a checkpoint."
                )
            async with self._closing(stack := contextlib.AsyncExitStack()):
                stack.enter_context(listening)
                self._run = run = await open_run(
                    stack, self._parts, self._asked, self._given, self._workers, self._status
                )
                self.config, self._pacer = run.config, Pacer()
                self._service = await self._parts.service.open(stack, run)
                self._training = Training(run, partial(self._parts.new_attempt, run, self._service))
                stack.push_async_callback(self._training.close)
                stack.push_async_callback(self._service.responder.close)
                await self._service.start(self._training)
                # Only now, so that a run that cannot begin says so at once.
                run.status.retries = run.status.retries_storage_errors
                self._stack = stack

    async def close(self) -> None:
        """Release the workers and the folder, if it is running. It saves nothing: `save` or `checkpoint` first."""
        await self.__aexit__(None)

    @contextlib.asynccontextmanager
    async def _closing(self, stack: contextlib.AsyncExitStack) -> AsyncIterator[None]:
        """Note what goes wrong inside. Then close the stack, unless it is that of a start that has succeeded."""
        with warnings_to(self._status.warn):
            try:
                yield
            except Exception as error:
                self._status.fail(error)
                raise
            finally:
                if stack is not self._stack:
                    await finish(stack.aclose())

    @property
    def _attempt(self) -> Attempt:
        return self._training.attempt

    @property
    def completed_steps(self) -> int:
        """Steps so far, including those before a resume."""
        return self._attempt.progress.step

    @property
    def planned_steps(self) -> int | None:
        """The run's length if no prompt is dropped, or None for a stream without `max_steps`."""
        return self._run.planned_steps

    @property
    def served_version(self) -> int:
        """How many steps the weights that answer requests have been trained for."""
        self._responder()
        return self._service.version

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
        top_k: int | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        tools: Sequence[Any] | None = None,
        schema: Mapping[str, Any] | type[BaseModel] | None = None,
        store: bool = True,
    ) -> list[Reply]:
        """Sample a `Reply` to each text, chat or row. Settings that are left out are those of training.

        A reply's text ends before the first `stop` string. The chat template shows the `tools`, which are JSON schemas
        or functions, and their calls are in the reply's `tool_calls`. With a JSON `schema` or a pydantic model class,
        the text is JSON that meets it, unless the reply calls a tool or its `finish_reason` is "length". Without
        `store`, a live run records nothing.
        """
        self._check_open()
        if turn := self._pacer.hold():
            await turn
        responder = self._responder()
        numbers = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p, "top_k": top_k}
        settings = responder.settings(seed, stop, tools, store, schema, **numbers)
        with warnings_to(self._status.warn):
            return await responder.generate(prompts, settings)

    def stream(
        self,
        prompt: Any,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        tools: Sequence[Any] | None = None,
        schema: Mapping[str, Any] | type[BaseModel] | None = None,
        store: bool = True,
    ) -> AsyncGenerator[Chunk, None]:
        """The reply that `generate` gives to one text or chat, in chunks as it is sampled. Closing it ends that."""
        responder = self._responder()
        numbers = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p, "top_k": top_k}
        settings = responder.settings(seed, stop, tools, store, schema, **numbers)
        return responder.stream(prompt, settings)

    async def feedback(
        self,
        reply_id: str,
        reward: float | None = None,
        *,
        correction: str | None = None,
        index: int = 0,
        conversation: bool = True,
    ) -> bool:
        """Give a live run's reply a `reward`, a `correction` with the text that its user wanted, or both.

        Once that is on disk, it returns whether the correction will be trained, or without one the reward. With
        `conversation`, the reward also covers the chat's earlier replies, back to one that has feedback of its own.
        `index` picks one of the choices of an HTTP request. An unknown id or an unusable correction raises DataError.
        """
        return await self._running_service().rate(reply_id, reward, index, conversation, correction)

    async def forget(self, reply_id: str) -> bool:
        """Delete a reply, its later turns and their ratings from the run's files. Returns whether it was there."""
        return await self._running_service().forget(reply_id)

    async def pin(self, version: int | None) -> None:
        """Serve one of a live run's kept versions, also after a restart. None goes back to the newest that passed."""
        service = self._running_service()
        await join(self._training.spawn(service.pin(version)))

    def asgi(self, *, api_key: str | None = None) -> "ASGIApp":
        """Give OpenAI's API for the policy, as an ASGI app to mount. The key defaults to ASYNC_RLHF_API_KEY.

        It may be made before the Trainer is entered, and answers with 503 while that is not running.
        """
        from async_rlhf.serving.public import public_app

        self._check_generates()
        self._status.secrets.add(key := read_key(api_key))
        app = public_app(key, lambda: self._service.responder if self._stack else None)
        app.add_middleware(lambda routes: partial(self._answer, routes))
        return app

    async def _answer(self, routes: "ASGIApp", *request: Any) -> None:
        with warnings_to(self._status.warn):
            await routes(*request)

    async def checkpoint(self) -> Path:
        """Save all that is needed to resume, as of the last whole step. Returns the folder, once it is on disk."""
        self._check_open()
        await self._run.status.try_now()
        return await join(self._training.on_attempt(lambda attempt: attempt.saver.checkpoint()))

    async def save(self, folder: str | os.PathLike[str] | None = None) -> Path:
        """Export the policy and its tokenizer for `from_pretrained`, by default to the output folder.

        A live run exports the version that it serves. A model that this run did not write is not replaced.
        """
        self._check_open()
        if not self._training.complete or self._status.state == "finished":
            return await self._export(folder)
        self._training.owes_export = True
        try:
            path = await self._export(folder)
            self._status.finish()
            return path
        except Exception as error:
            self._status.fail(error)
            raise
        finally:
            await self._training.write_status()

    async def _export(self, folder: str | os.PathLike[str] | None = None) -> Path:
        path = Path(self.config.ckpt.output_dir if folder is None else folder)
        await in_thread(check_export, self._asked, self.config, path)
        await self._run.status.try_now()
        await join(self._training.on_attempt(lambda attempt: attempt.export(path)))
        return path

    async def run(self, on_step: Callable[[Step], object] = lambda step: None) -> Result:
        """Train to the end, and export the model. After `stop` it returns early, and exports nothing.

        In a notebook it shows a progress bar.
        """
        self._check_open()
        metrics: dict[str, float] = {}
        self._training.owes_export = True
        show = progress_bar(self.planned_steps, self.completed_steps + 1)
        try:
            while True:
                async for step in self.steps():
                    metrics = step.metrics
                    show(step.number, metrics)
                    on_step(step)
                if self._training.stopping:
                    return Result(Path(self.config.ckpt.output_dir), self.completed_steps, metrics)
                try:
                    folder = await self._export()
                except WorkerLostError as error:
                    with warnings_to(self._status.warn):
                        await self._training.roll_back(error)
                    continue
                await join(self._training.on_attempt(lambda attempt: attempt.saver.supersede()))
                self._training.finished = True
                self._status.finish()
                await self._training.write_status()
                return Result(folder, self.completed_steps, metrics | self._attempt.bookkeeper.closing_metrics)
        except Exception as error:
            self._training.note_failure(error)
            if self._stack:  # the caller may catch the error, and leave as if all were well
                await self._training.keep_progress()
                await self._training.write_status()
            raise

    async def stop(self) -> Path:
        """End training as soon as possible, and save a checkpoint to go on from. Returns its folder.

        An update in progress is finished, and generation is dropped. `steps` and `run` then end, in whichever task.
        """
        self._check_open()
        return await self._training.stop()

    def _responder(self) -> PolicyResponder:
        self._check_open()
        self._check_generates()
        return self._service.responder

    def _running_service(self) -> Service:
        self._check_open()
        return self._service

    def _check_generates(self) -> None:
        if not self._generates:
            raise OptionsError("This run's algorithm has no engine, so it cannot generate.")

    def _check_open(self) -> None:
        if self._stack is None:
            raise RuntimeError(NOT_RUNNING)


def _workers_of(config: Config, cluster: Cluster | None, policy: Policy | None) -> RunWorkers:
    if policy is None:
        return OwnWorkers(cluster or Cluster(config.cluster.address))
    if not isinstance(policy, Policy):
        raise OptionsError(f"policy must be one that `await pool.create(name)` gives, not a {type(policy).__name__}.")
    if cluster:
        raise OptionsError("A policy is trained on its pool's devices. Leave out `cluster`, or give it to the pool.")
    return Attachment(policy._learner)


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
    policy: Policy | None = None,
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
        policy=policy,
    )
    async with trainer:
        return await trainer.run()
