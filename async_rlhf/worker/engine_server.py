"""An engine's side of generation. Requests come in and results go out in batches.

A remote call costs the driver about a millisecond, which is too much to spend on each of thousands of requests.
"""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from async_rlhf.cluster.worker import portable
from async_rlhf.engines.engine import Completion, Engine
from async_rlhf.errors import WorkerLostError
from async_rlhf.routing import share_contexts
from async_rlhf.tasks import Changes, cancel
from async_rlhf.token_arrays import SampledTokens
from async_rlhf.types import TokenSequence, Trajectory, TrajectoryStats
from async_rlhf.worker.images import HeldImages
from async_rlhf.worker.messages import EngineNews, EngineRequest, EngineResult, SampledReply

LINGER = 0.005  # a result waits for company for this share of the time that it took, unless it is the last
STREAM_INTERVAL = 0.025  # seconds; a fast engine's streamed tokens go out several at a time


class EngineServer:
    """Runs the driver's requests on an engine, and holds their results until the driver collects them."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._images = HeldImages()
        self._running: dict[int, asyncio.Task[list[Completion]]] = {}
        self._pauses: dict[int, threading.Event] = {}
        self._results: dict[int, EngineResult] = {}
        self._tokens: dict[int, list[Trajectory]] = {}
        self._streamed: deque[tuple[int, SampledTokens]] = deque()  # the engine's thread appends to it
        self._announced = self._stream_due = False
        self._last_streamed = 0.0
        self._loop: asyncio.AbstractEventLoop
        self._lost: WorkerLostError | None = None  # the driver then kills the process, and sends the requests again
        self._changes = Changes()

    async def submit(
        self, requests: Mapping[int, EngineRequest], cancelled: Sequence[int], paused: Sequence[int]
    ) -> None:
        """Start, cancel and pause requests. Each gets one result, also if it fails, is cancelled or is paused."""
        self._loop = asyncio.get_running_loop()
        for number, sent in requests.items():
            request = self._images.restore(sent)
            asked = request.request
            if request.streamed:
                asked = replace(asked, listener=partial(self._hear, number))
            if asked.interactive:
                self._pauses[number] = threading.Event()
                asked = replace(asked, pause=self._pauses[number])
            task = self._running[number] = asyncio.create_task(self._engine.generate(asked))
            task.add_done_callback(partial(self._finished, number, request, time.time()))
        for number in self._running.keys() & cancelled:
            self._running[number].cancel()
        for number in self._pauses.keys() & paused:
            self._pauses[number].set()

    async def collect(self) -> tuple[EngineNews, dict[int, list[Trajectory]]]:
        """Wait for results or streamed tokens. The second part, the tokens to train on, stays with the workers."""
        await self._changes.until(lambda: self._results or self._stream_due or self._lost)
        longest = max((result.end - result.start for result in self._results.values()), default=0.0)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LINGER * longest):
                await self._changes.until(lambda: self._stream_due or not self._running)
        if self._lost:
            raise self._lost
        collected = EngineNews(self._results, self._take_streamed()), self._tokens
        self._results, self._tokens = {}, {}
        return collected

    async def close(self) -> None:
        self._lost = WorkerLostError("The engine has been stopped.")
        await cancel(self._running.values())
        self._changes.notify()

    def _hear(self, number: int, tokens: SampledTokens) -> None:
        """Queue a request's streamed tokens for the driver. The engine's thread calls this."""
        self._streamed.append((number, tokens))
        if not self._announced:
            self._announced = True
            self._loop.call_soon_threadsafe(self._loop.call_at, self._last_streamed + STREAM_INTERVAL, self._send_soon)

    def _send_soon(self) -> None:
        self._announced = False  # first, so that no token is left without an announcement
        self._stream_due = bool(self._streamed)
        self._changes.notify()

    def _take_streamed(self) -> dict[int, SampledTokens]:
        streamed: dict[int, SampledTokens] = {}
        while self._streamed:
            number, tokens = self._streamed.popleft()
            streamed.setdefault(number, SampledTokens()).extend(tokens)
        if streamed:
            self._stream_due, self._last_streamed = False, self._loop.time()
        return streamed

    def _finished(
        self, number: int, request: EngineRequest, start: float, task: asyncio.Task[list[Completion]]
    ) -> None:
        del self._running[number]
        self._pauses.pop(number, None)
        if task.cancelled():
            self._results[number] = EngineResult(start, time.time(), [])
        elif isinstance(error := task.exception(), WorkerLostError):
            self._lost = self._lost or error
        elif error:
            self._results[number] = EngineResult(start, time.time(), [], portable(error))
        elif request.for_training:
            completions = task.result()
            share_contexts(completion.arrays for completion in completions)
            tokens = self._tokens[number] = [_trajectory(request, completion) for completion in completions]
            self._results[number] = EngineResult(start, time.time(), _replies(completions, tokens))
        else:
            self._results[number] = EngineResult(start, time.time(), task.result())
        self._changes.notify()


def _replies(completions: list[Completion], trajectories: list[Trajectory]) -> list[SampledReply]:
    tokens = np.concatenate([done.token_ids for done in completions])
    replies, start = [], 0
    for done, trajectory in zip(completions, trajectories, strict=True):
        stats = TrajectoryStats.of(trajectory)
        replies.append(SampledReply(done.text, done.raw_text, done.finish_reason == "length", stats, tokens, start))
        start += stats.response_length
    return replies


def _trajectory(request: EngineRequest, completion: Completion) -> Trajectory:
    asked = request.request
    return Trajectory([TokenSequence.of_reply(asked.prompt_ids, completion.token_ids, completion.arrays, asked.images)])
