"""`TrainingStatus`: whether training is down, and the new tries after a failed write."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from async_rlhf.cluster.worker import OutOfFilesError
from async_rlhf.errors import CheckpointError
from async_rlhf.serving.traffic import Metric
from async_rlhf.tasks import Changes

logger = logging.getLogger(__name__)

T = TypeVar("T")

FIRST_PAUSE = 1.0  # seconds; it doubles with each failure in a row
LONGEST_PAUSE = 30.0


def is_storage_failure(error: BaseException) -> bool:
    """Whether it is a failure that can pass by itself, such as a full disk or too many open files."""
    if isinstance(error, OSError):
        return error.errno is not None
    return isinstance(error, CheckpointError | OutOfFilesError)


class TrainingStatus:
    """Says whether training is down, and tries failed writes again. Use it only on the run's own event loop."""

    def __init__(self, retries_storage_errors: bool = False) -> None:
        self.retries_storage_errors = retries_storage_errors  # a failure of the storage does not end the run
        self.retries = False  # such a run does, from when it is open until it is told to stop
        self.failed = False  # for good
        self._causes: dict[object, Exception] = {}  # of the work that will be tried again
        self._failures = 0
        self._in_a_row = 0
        self._urged = 0  # grows when a pause should end
        self._changes = Changes()

    @property
    def retrying(self) -> bool:
        return bool(self._causes)

    async def retry(
        self, work: Callable[[], Awaitable[T]], after: Exception | None = None, only: type[Exception] = Exception
    ) -> T:
        """Do `work`, which must be safe to repeat, until the storage lets it. It pauses first `after` a failure."""
        key, took = object(), 0.0
        try:
            while True:
                if after and not self.retries:
                    raise after
                if after:
                    self._causes[key] = after
                    await self._pause(after, took)
                began = time.monotonic()
                try:
                    result = await work()
                except only as error:
                    if not (self.retries and is_storage_failure(error)):
                        raise
                    after, took = error, time.monotonic() - began
                else:
                    if after:
                        logger.warning("Training goes on.")
                    return result
        finally:
            if self._causes.pop(key, None):
                self._changes.notify()

    async def try_now(self) -> None:
        """End any pause, and raise if that try fails too. For a caller who would otherwise wait without end."""
        failures = self._failures
        self._urge()
        await self._changes.until(lambda: not self._causes or self._failures > failures)
        for cause in self._causes.values():
            raise CheckpointError(f"Training waits for its storage, and tries again by itself. {cause}") from cause

    def stop_retrying(self) -> None:
        """Work that has failed gets one last try, at once."""
        self.retries = False
        self._urge()

    def note_step(self) -> None:
        self._in_a_row = 0

    def note_failure(self) -> None:
        self._failures += not self.failed
        self.failed = True

    def health(self) -> dict[str, object]:
        """The fields for /health. They give no cause, since anyone may read them."""
        return {"training": "down", "retrying": not self.failed} if self.failed or self.retrying else {}

    async def metrics(self) -> list[Metric]:
        return [
            Metric("training_up", "0 while training has failed, or waits to try again.", not self.health()),
            Metric("training_retrying", "1 while it waits for its storage.", self.retrying),
            Metric("training_failures_total", "Failed tries, and failures for good.", self._failures),
        ]

    def _urge(self) -> None:
        self._urged += 1
        self._changes.notify()

    async def _pause(self, cause: Exception, took: float) -> None:
        """Waits at least as long as the try took, since a large write may fill the disk that the journal needs."""
        seconds = max(min(FIRST_PAUSE * 2 ** min(self._in_a_row, 10), LONGEST_PAUSE), took)
        self._failures += 1
        self._in_a_row += 1
        self._changes.notify()
        if self._in_a_row.bit_count() == 1:  # ever more rarely
            logger.warning("Training is down, and tries again by itself (%d so far). %s", self._in_a_row, cause)
        urged = self._urged
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changes.until(lambda: self._urged > urged or not self.retries), seconds)
