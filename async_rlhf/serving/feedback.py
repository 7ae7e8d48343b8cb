"""The way into the journal, from any thread's event loop: replies, ratings and deletions, checked and in order."""

import asyncio
import contextlib
import logging
import math
import sqlite3
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from async_rlhf.engines.engine import Request
from async_rlhf.errors import CheckpointError, JournalError, WorkerError
from async_rlhf.options.live import LiveOptions
from async_rlhf.serving.choice import Delivery
from async_rlhf.serving.digests import digests
from async_rlhf.serving.journal import Journal, ServedReply
from async_rlhf.serving.query import Refusal, real_number
from async_rlhf.tasks import Changes, cancel, in_thread
from async_rlhf.types import Chat

logger = logging.getLogger(__name__)

T = TypeVar("T")

LARGEST_REWARD = 1e6
MOST_UNWRITTEN = 10_000  # replies that wait for a slow disk
SWEEP_SECONDS = 1.0


class Feedback:
    """One thread does all work on the journal, in order of arrival. So a rating always finds the reply before it."""

    def __init__(self) -> None:
        self.changes = Changes()  # of `ratings`, on the run's own loop
        self.ratings = 0  # it grows whenever there may be new ones
        self.unrecorded = 0
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "async-rlhf-journal")
        self._room = threading.Semaphore(MOST_UNWRITTEN)
        self._failure: str | None = None  # why the last reply was not recorded
        self._journal: Journal

    @classmethod
    async def open(cls, stack: contextlib.AsyncExitStack, path: Path, options: LiveOptions, place: int) -> "Feedback":
        """`place` is how far the checkpoint has trained."""
        self = cls()

        def connect() -> None:
            try:
                self._journal = Journal(path, options, place)
            except (OSError, sqlite3.Error) as error:
                raise CheckpointError(f"Cannot open the journal {path}: {error}.") from error

        stack.push_async_callback(in_thread, self._close)
        await asyncio.wrap_future(self._thread.submit(connect))
        stack.push_async_callback(cancel, [asyncio.create_task(self._sweep(), name="async_rlhf journal")])
        return self

    async def run(self, work: Callable[[Journal], T]) -> T:
        try:
            future = self._thread.submit(work, self._journal)
        except RuntimeError:
            raise WorkerError("The run has ended.") from None
        try:
            return await asyncio.wrap_future(future)
        except sqlite3.Error as error:
            raise JournalError(f"The journal cannot be used, so nothing was stored: {_cause(error)}.") from error

    def record(self, reply_id: str, index: int, request: Request, chat: Chat | None, given: Delivery) -> Future[None]:
        """It never fails, since serving must go on."""
        if self._room.acquire(blocking=False):
            with contextlib.suppress(RuntimeError):  # the run has ended
                return self._thread.submit(self._record, reply_id, index, request, chat, given)
        self._not_recorded("the disk is too slow")
        skipped: Future[None] = Future()
        skipped.set_result(None)
        return skipped

    async def rate(self, reply_id: Any, reward: Any, index: int = 0, conversation: bool = True) -> None:
        if not (math.isfinite(value := real_number(reward)) and abs(value) <= LARGEST_REWARD):
            raise Refusal(f"reward must be a number from {-LARGEST_REWARD:,.0f} to {LARGEST_REWARD:,.0f}.", "reward")
        if not ((choice := real_number(index)).is_integer() and 0 <= choice < 2**31):
            raise Refusal("index must be the number of a choice, from 0.", "index")
        reply_id = _checked(reply_id)

        def rate(journal: Journal) -> bool:
            if found := journal.rate(reply_id, int(choice), value, bool(conversation)):
                self._loop.call_soon_threadsafe(self._announce)  # also if the caller has left meanwhile
            return found

        if not await self.run(rate):
            if failure := self._failure:
                raise JournalError(f"The journal is not recording replies, so nothing was stored: {failure}.")
            raise unknown_reply()

    async def forget(self, reply_id: Any) -> bool:
        reply_id = _checked(reply_id)
        return await self.run(lambda journal: journal.forget(reply_id))

    def _record(self, reply_id: str, index: int, request: Request, chat: Chat | None, given: Delivery) -> None:
        self._room.release()
        ids, log_probs, versions = zip(*given.tokens, strict=True)
        sampling, truncated = request.sampling, given.finish_reason != "stop"
        arrays = request.prompt_ids, np.array(ids, np.int32), np.array(log_probs, np.float32), np.array(versions)
        reply = ServedReply(reply_id, index, sampling.temperature, sampling.top_p, truncated, *arrays, request.images)
        try:
            self._journal.record(reply, *(_links(chat, given) if chat else ()))
        except sqlite3.Error as error:
            self._not_recorded(_cause(error))
        else:
            self._failure = None

    def _not_recorded(self, cause: str) -> None:
        self._failure = cause
        self.unrecorded += 1
        if self.unrecorded.bit_count() == 1:  # ever more rarely
            logger.warning("A reply was served but not recorded (%d so far): %s.", self.unrecorded, cause)

    def _announce(self) -> None:
        self.ratings += 1
        self.changes.notify()

    async def _sweep(self) -> None:
        while True:
            with contextlib.suppress(JournalError):  # callers hear of it, and the next sweep tries again
                while await self.run(Journal.expire):
                    pass
                while await self.run(Journal.rate_unrated):
                    self._announce()
            await asyncio.sleep(SWEEP_SECONDS)

    def _close(self) -> None:
        self._thread.submit(lambda: self._journal.close())
        self._thread.shutdown()


def unknown_reply() -> Refusal:
    message = "No such reply is in the journal. It may have expired, been forgotten, or been served with store off."
    return Refusal(message, "id", status=404, code="not_found")


def _checked(reply_id: Any) -> str:
    if not isinstance(reply_id, str):
        raise Refusal(f"The id must be a reply's id, which is a string, and not {type(reply_id).__name__}.", "id")
    return reply_id if reply_id.isascii() else ""  # none of ours, and maybe not even Unicode


def _links(chat: Chat, given: Delivery) -> tuple[bytes, bytes | None]:
    """The digest of the chat with this reply, and with the reply before it."""
    own = {"role": "assistant", "content": given.text, "tool_calls": given.tool_calls}
    after: Sequence[bytes] = list(digests(replace(chat, messages=[*chat.messages, own])))[1:]
    earlier = [digest for message, digest in zip(chat.messages, after, strict=False) if message["role"] == "assistant"]
    return after[-1], earlier[-1] if earlier else None


def _cause(error: sqlite3.Error) -> str:
    if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
        return f"the disk is full or failing ({error}). Free some space in the output folder, and try again"
    return str(error)
