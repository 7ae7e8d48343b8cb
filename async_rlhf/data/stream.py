"""Feeds prompts from the caller's async iterable.

One task, the pump, makes every call to the iterable, its closing included. So a generator may hold a connection or a
cancel scope across its yields, and cancelling `take` never reaches it. The pump asks for a row only while a `take`
wants more than are ready. Users' prompts are private: no warning or state holds a row's text.
"""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from typing import Any

from async_rlhf.data.encoder import PromptEncoder
from async_rlhf.data.feed import check_kind
from async_rlhf.data.lengths import TooLong
from async_rlhf.data.rows import BadRow
from async_rlhf.errors import DataError
from async_rlhf.tasks import Changes, UserTask, in_thread
from async_rlhf.types import Prompt

logger = logging.getLogger(__name__)

PATIENCE = 1000  # a stream with this many bad rows in a row has the wrong shape


class StreamFeed:
    """A `PromptFeed` that numbers rows in order of arrival, the bad ones too."""

    def __init__(self, rows: AsyncIterable[Any], encoder: PromptEncoder) -> None:
        self.size: int | None = None
        self.given = 0  # a stream has no epochs to stand in
        self.bad_rows = 0
        self.too_long = 0
        self.rereads = False
        self._cut = 0
        self._rows = rows
        self._encoder = encoder
        self._arrived = 0
        self._wanted = 0
        self._ready: deque[Prompt] = deque()
        self._ended = False
        self.error: BaseException | None = None
        self._pump: UserTask[None] | None = None
        self._changes = Changes()
        self._taking = asyncio.Lock()

    async def take(self, limit: int) -> list[Prompt]:
        async with self._taking:
            if self._pump is None and not self._ended:
                self._pump = UserTask(self._run_pump(), "The stream of prompts")
            self._wanted = limit
            self._changes.notify()
            try:
                await self._changes.until(lambda: self._ready or self._ended)
            finally:
                self._wanted = 0
            if self.error and not self._ready:
                raise self.error
            return [self._ready.popleft() for _ in range(min(limit, len(self._ready)))]

    def state(self, pending: Sequence[Prompt]) -> dict[str, Any]:
        return {"kind": "stream", "arrived": self._arrived, "pending": len(pending) + len(self._ready)}

    def restore(self, state: Mapping[str, Any], pending: Sequence[Prompt] = ()) -> None:
        check_kind(state, "stream")
        if state["pending"] and self._pump is None and not pending:
            logger.warning("%d prompts of the stream were in flight at the checkpoint, and are lost.", state["pending"])
        self._arrived = max(self._arrived, state["arrived"])  # a row's number seeds its samples, so none is used twice
        self._ready = deque({prompt.row: prompt for prompt in (*pending, *self._ready)}.values())

    async def close(self) -> None:
        self._ended = True
        self._changes.notify()
        if self._pump:
            await self._pump.end()

    async def _run_pump(self) -> None:
        try:
            rows = aiter(self._rows)
            try:
                await self._pull(rows)
            finally:
                if close := getattr(rows, "aclose", None):
                    await close()
        except Exception as error:
            self.error = error
        except asyncio.CancelledError:
            if not self._ended:  # not by `close`, so it must not pass for the end of the data
                self.error = DataError("The stream of prompts was cancelled while the run was reading it.")
            raise
        finally:
            self._ended = True
            self._changes.notify()

    async def _pull(self, rows: AsyncIterator[Any]) -> None:
        any_good = False
        bad_in_a_row, first_bad = 0, ""
        while True:
            await self._changes.until(lambda: len(self._ready) < self._wanted or self._ended)
            if self._ended:  # the iterable swallowed the cancellation
                return
            try:
                value = await anext(rows)
            except StopAsyncIteration:
                if bad_in_a_row and not any_good:
                    raise DataError(f"The stream ended, and all of its rows were bad. {first_bad}") from None
                return
            index = self._arrived
            self._arrived += 1
            try:
                prompt, cut = await in_thread(self._encode, value, index)
            except BadRow as error:
                self.too_long += isinstance(error, TooLong)
                self.bad_rows += not isinstance(error, TooLong)
                _warn(index, f"is dropped, because {error.cause}", self.bad_rows + self.too_long)
                if not bad_in_a_row:
                    first_bad = f"The first was row {index}, where {error.cause}."
                bad_in_a_row += 1
                if bad_in_a_row >= PATIENCE:
                    raise DataError(f"The stream gave {PATIENCE:,} bad rows in a row. {first_bad}") from None
                continue
            if cut:
                self._cut += 1
                _warn(index, f"is longer than {self._encoder.max_tokens} tokens and loses its beginning", self._cut)
            any_good, bad_in_a_row = True, 0
            self._ready.append(prompt)
            self._changes.notify()

    def _encode(self, value: Any, index: int) -> tuple[Prompt, bool]:
        return self._encoder.encode_row(self._encoder.columns.read(value), index)


def _warn(index: int, what: str, count: int) -> None:
    if count <= 10 or count.bit_count() == 1:  # ever more rarely, since a service runs for days
        logger.warning("Row %d of the stream %s (%d so far).", index, what, count)
