"""Generation for the caller, from the live policy. None of it is trained on.

Every call is checked here, so that no odd value reaches an engine. It then waits in a queue, where it costs one
future, until there is room: only so many prompts are tokenised and with the engines at a time.
"""

import asyncio
import contextlib
import functools
import math
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from async_rlhf.config import RolloutOptions
from async_rlhf.driver.collector import frozen_heap, rare_full_collections
from async_rlhf.driver.inputs import Inputs
from async_rlhf.engines.engine import Completion, Request, Sampling
from async_rlhf.errors import DataError, OptionsError, WorkerError
from async_rlhf.tasks import Changes, cancel, in_thread
from async_rlhf.types import FinishReason

PROMPTS_AT_ONCE = 32  # starting more in one pass would stall the host's loop
LONG_QUEUE = 500  # calls
_ONE_PROMPT = "generate takes a list of prompts. Put a single prompt, or a single chat, in a list."


@dataclass(frozen=True)
class Reply:
    """What `Trainer.generate` gives for one prompt."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    policy_version: int  # how many steps the weights had been trained for when the reply began

    @classmethod
    def of(cls, completion: Completion) -> "Reply":
        ids = completion.token_ids.tolist()
        return cls(completion.text, ids, completion.finish_reason, int(completion.versions[0]))


@dataclass(slots=True, eq=False)
class GenerateCall:
    prompts: tuple[Any, ...]
    sampling: Sampling
    seed: int | None
    result: asyncio.Future[list[Reply]]
    taken: int = 0  # prompts
    replies: dict[int, Reply] | None = None
    running: set[asyncio.Task[Completion]] | None = None

    def fail(self, error: BaseException) -> None:
        if not self.result.done():
            self.result.set_exception(error)


class LiveQueue:
    """Calls take turns, a prompt at a time, so that a large one does not hold up a small one."""

    def __init__(
        self,
        inputs: Inputs,
        options: RolloutOptions,
        engines: int,
        start: Callable[[Request], asyncio.Task[Completion]],
    ) -> None:
        self._inputs, self._start = inputs, start
        self._default = Sampling(options.max_new_tokens or inputs.max_len, options.temperature, options.top_p)
        self._room = max(options.max_sequences * engines // 2, 1)  # the other half is the rollouts'
        self._waiting: deque[GenerateCall] = deque()
        self._taken: list[tuple[GenerateCall, int]] = []  # being tokenised
        self._changes = Changes()
        self._closed = False
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(frozen_heap)
        self._backlog: contextlib.ExitStack | None = None  # open from when the queue is long until it is empty
        self._pump = asyncio.create_task(self._admit(), name="async_rlhf live requests")

    async def generate(
        self, prompts: Iterable[Any], max_new_tokens: Any, temperature: Any, top_p: Any, seed: int | None
    ) -> list[Reply]:
        sampling = _sampling(self._default, max_new_tokens, temperature, top_p)
        rows = tuple(prompts) if isinstance(prompts, list | tuple) else await in_thread(_listed, prompts)
        if self._closed:
            raise WorkerError("The run has ended.")
        if not rows:
            return []
        call = GenerateCall(rows, sampling, seed, asyncio.get_running_loop().create_future())
        self._waiting.append(call)
        if len(self._waiting) == 1:
            self._changes.notify()
        elif len(self._waiting) > LONG_QUEUE and not self._backlog:
            self._backlog = contextlib.ExitStack()
            self._backlog.enter_context(rare_full_collections)
        try:
            return await call.result
        finally:
            if call.running:  # the engine lets go of a reply that nobody waits for
                await cancel(call.running)

    async def close(self) -> None:
        self._closed = True
        self._cleanup.close()
        self._end_backlog()
        await cancel([self._pump])
        for call in (*self._waiting, *(call for call, _ in self._taken)):
            call.fail(WorkerError("The run has ended."))

    async def _admit(self) -> None:
        while True:
            await self._changes.until(lambda: self._waiting and self._room)
            self._taken = self._take(min(self._room, PROMPTS_AT_ONCE))
            for (call, index), request in zip(self._taken, await in_thread(self._encode, self._taken), strict=True):
                if isinstance(request, Exception):
                    call.fail(request)
                elif not (call.result.done() or self._closed):
                    self._begin(call, index, request)

    def _take(self, limit: int) -> list[tuple[GenerateCall, int]]:
        taken: list[tuple[GenerateCall, int]] = []
        while self._waiting and len(taken) < limit:
            if not (call := self._waiting.popleft()).result.done():
                taken.append((call, call.taken))
                call.taken += 1
                if call.taken < len(call.prompts):
                    self._waiting.append(call)
        if not self._waiting:
            self._end_backlog()
        return taken

    def _end_backlog(self) -> None:
        if self._backlog:
            self._backlog.close()
            self._backlog = None

    def _encode(self, taken: list[tuple[GenerateCall, int]]) -> list[Request | Exception]:
        """Blocking."""
        requests: list[Request | Exception] = []
        for call, index in taken:
            try:
                requests.append(self._request(call, index))
            except Exception as error:  # it is this caller's alone
                requests.append(error)
        return requests

    def _request(self, call: GenerateCall, index: int) -> Request:
        row, max_len = call.prompts[index], self._inputs.max_len
        if isinstance(row, Mapping) and "role" in row:
            raise DataError(_ONE_PROMPT)
        prompt = self._inputs.encoder.encode(row, index)
        if (room := max_len - len(prompt.token_ids)) < 1:
            raise DataError(f"Prompt {index} leaves no room for a reply within {max_len} tokens.")
        sampling = replace(call.sampling, max_new_tokens=min(call.sampling.max_new_tokens, room))
        seed = secrets.randbits(63) if call.seed is None else prompt.seed(call.seed, 0)
        return Request(prompt.token_ids, (seed,), sampling)

    def _begin(self, call: GenerateCall, index: int, request: Request) -> None:
        try:
            task = self._start(request)
        except RuntimeError:  # the Trainer is being left
            return call.fail(WorkerError("The run has ended."))
        self._room -= 1
        call.running = call.running or set()
        call.running.add(task)
        return task.add_done_callback(functools.partial(self._ended, call, index))

    def _ended(self, call: GenerateCall, index: int, task: asyncio.Task[Completion]) -> None:
        assert call.running is not None
        call.running.discard(task)
        self._room += 1
        self._changes.notify()
        if task.cancelled():
            call.fail(WorkerError("The run has ended."))
        elif error := task.exception():
            call.fail(error)
        elif not call.result.done():
            replies = call.replies = call.replies or {}
            replies[index] = Reply.of(task.result())
            if len(replies) == len(call.prompts):
                call.result.set_result([replies[number] for number in range(len(replies))])


def _listed(prompts: Any) -> tuple[Any, ...]:
    """Blocking, since an iterable may read a file."""
    if isinstance(prompts, str | bytes | Mapping):
        raise DataError(_ONE_PROMPT)
    if hasattr(prompts, "iterrows"):  # it would give the names of its columns
        raise DataError("generate takes a list of prompts. A DataFrame gives its rows with .to_dict('records').")
    try:
        rows = iter(prompts)
    except TypeError:
        raise DataError(
            f"generate takes a list of prompts, or another iterable, not {type(prompts).__name__}."
        ) from None
    return tuple(rows)


def _sampling(default: Sampling, max_new_tokens: Any, temperature: Any, top_p: Any) -> Sampling:
    """What is None is as in `default`. The result holds plain numbers, whatever kind was given."""
    tokens = default.max_new_tokens if max_new_tokens is None else _number(max_new_tokens)
    heat = default.temperature if temperature is None else _number(temperature)
    share = default.top_p if top_p is None else _number(top_p)
    if not (tokens >= 1 and tokens % 1 == 0):
        raise OptionsError(f"max_new_tokens must be a whole number of at least 1, not {max_new_tokens!r}.")
    if not (heat == 0 or 1e-4 <= heat <= 1e4):  # beyond these the logits overflow
        raise OptionsError(f"temperature must be 0, or from 0.0001 to 10,000, not {temperature!r}.")
    if not 0 < share <= 1:
        raise OptionsError(f"top_p must be above 0 and at most 1, not {top_p!r}.")
    return _shared_sampling(int(tokens), heat, share)


_shared_sampling = functools.lru_cache(maxsize=64)(Sampling)  # a burst of calls has few settings


def _number(value: Any) -> float:
    """NaN for anything that is no real number."""
    if isinstance(value, int):
        return float(max(min(value, 2**53), -1))
    try:
        return math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan
