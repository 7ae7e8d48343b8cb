"""Where interactive requests wait for the engines.

Only so many prompts are tokenised and with the engines at a time. Until then, a call costs one future.
"""

import asyncio
import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from async_rlhf.engines.engine import Completion, Request
from async_rlhf.errors import WorkerError
from async_rlhf.serving.collector import frozen_heap, rare_full_collections
from async_rlhf.tasks import Changes, cancel, in_thread

PROMPTS_AT_ONCE = 32  # starting more in one pass would stall the application's loop
LONG_QUEUE = 500  # calls

# Makes the request for a prompt and its index. Blocking.
Prepare = Callable[[Any, int], Request]


@dataclass(slots=True, eq=False)
class GenerateCall:
    """One caller's prompts, and the completions that they have got so far."""

    prompts: tuple[Any, ...]
    prepare: Prepare
    result: asyncio.Future[list[Completion]]
    further: bool
    arrival: int
    taken: int = 0  # prompts
    replies: dict[int, Completion] | None = None
    running: set[asyncio.Task[Completion]] | None = None

    def fail(self, error: BaseException) -> None:
        if not self.result.done():
            self.result.set_exception(error)


class RequestQueue:
    """Passes calls to the engines round-robin, a prompt at a time, so that a large one does not hold up a small one.

    Each reply of an HTTP request is a call, and all but its first are *further* ones. However much of the room those
    take, there is a little more for other calls.
    """

    def __init__(self, room: int, start: Callable[[Request], asyncio.Task[Completion]]) -> None:
        """`room` is how many prompts may be with the engines at a time."""
        self._start = start
        self._room = room
        self._waiting: deque[GenerateCall] = deque()
        self._further: deque[GenerateCall] = deque()
        self._arrivals = itertools.count()
        self._further_running, self._spare = 0, room // 8 + 1
        self._taken: list[tuple[GenerateCall, int]] = []  # being tokenised
        self._changes = Changes()
        self._closed = False
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(frozen_heap)
        self._backlog: contextlib.ExitStack | None = None  # open from when the queue is long until it is empty
        self._pump = asyncio.create_task(self._admit(), name="async_rlhf interactive requests")

    async def complete(self, prompts: tuple[Any, ...], prepare: Prepare, *, further: bool = False) -> list[Completion]:
        if self._closed:
            raise WorkerError("The run has ended.")
        if not prompts:
            return []
        call = GenerateCall(prompts, prepare, asyncio.get_running_loop().create_future(), further, next(self._arrivals))
        (line := self._further if further else self._waiting).append(call)
        if len(line) == 1:
            self._changes.notify()
        elif len(line) > LONG_QUEUE and not self._backlog:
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
        for call in (*self._waiting, *self._further, *(call for call, _ in self._taken)):
            call.fail(WorkerError("The run has ended."))

    async def _admit(self) -> None:
        while True:
            await self._changes.until(lambda: self._open_lines(0))
            self._taken = self._take()
            for (call, index), request in zip(self._taken, await in_thread(self._encode, self._taken), strict=True):
                if isinstance(request, Exception):
                    call.fail(request)
                elif not (call.result.done() or self._closed):
                    self._begin(call, index, request)

    def _open_lines(self, taken: int) -> list[deque[GenerateCall]]:
        """The queues whose next prompt has room, once `taken` others have got theirs."""
        rooms = (self._waiting, self._room + min(self._further_running, self._spare)), (self._further, self._room)
        return [line for line, room in rooms if line and room > taken]

    def _take(self) -> list[tuple[GenerateCall, int]]:
        taken: list[tuple[GenerateCall, int]] = []
        while len(taken) < PROMPTS_AT_ONCE and (lines := self._open_lines(len(taken))):
            line = min(lines, key=lambda line: line[0].arrival)
            if not (call := line.popleft()).result.done():
                taken.append((call, call.taken))
                call.taken += 1
                if call.taken < len(call.prompts):
                    call.arrival = next(self._arrivals)
                    line.append(call)
        if not (self._waiting or self._further):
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
                requests.append(call.prepare(call.prompts[index], index))
            except Exception as error:  # only this caller fails
                requests.append(error)
        return requests

    def _begin(self, call: GenerateCall, index: int, request: Request) -> None:
        try:
            task = self._start(request)
        except RuntimeError:  # the Trainer is being left
            return call.fail(WorkerError("The run has ended."))
        self._room -= 1
        self._further_running += call.further
        call.running = call.running or set()
        call.running.add(task)
        return task.add_done_callback(functools.partial(self._ended, call, index))

    def _ended(self, call: GenerateCall, index: int, task: asyncio.Task[Completion]) -> None:
        assert call.running is not None
        call.running.discard(task)
        self._room += 1
        self._further_running -= call.further
        self._changes.notify()
        if task.cancelled():
            call.fail(WorkerError("The run has ended."))
        elif error := task.exception():
            call.fail(error)
        elif not call.result.done():
            replies = call.replies = call.replies or {}
            replies[index] = task.result()
            if len(replies) == len(call.prompts):
                call.result.set_result([replies[number] for number in range(len(replies))])
