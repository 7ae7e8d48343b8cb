"""The training of a run: its steps one at a time, its rollbacks, and what is kept when it fails."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from async_rlhf.data.stream import StreamFeed
from async_rlhf.errors import AsyncRLHFError, DivergedError, WorkerError, WorkerLostError
from async_rlhf.run.attempt import Attempt
from async_rlhf.run.resources import RunResources
from async_rlhf.run.status import is_storage_failure
from async_rlhf.tasks import cancel, gather, in_thread, spawn
from async_rlhf.tracking.listening import warnings_to

T = TypeVar("T")

NOT_RUNNING = "The Trainer is not running. Use it inside `async with Trainer(...) as trainer:`, or await its `start`."


@dataclass(frozen=True)
class Step:
    """One finished step of training, with its metrics."""

    number: int  # from 1; after a rollback, numbers come again
    metrics: dict[str, float]


class Training:
    """Runs the loop in tasks of its own, so that a caller's cancellation cannot leave work half done."""

    def __init__(self, run: RunResources[Any], new_attempt: Callable[[], Attempt]) -> None:
        self._run, self._new_attempt = run, new_attempt
        self.attempt = new_attempt()  # a rollback replaces it
        self.complete = False  # it has trained to the end
        self.finished = False  # and `Trainer.run` has exported its model
        self.owes_export = False  # `Trainer.run` or the last `save` has begun, and the model is not on disk yet
        self._tasks: set[asyncio.Task[Any]] = set()
        self.diverged: DivergedError | None = None
        self.stopping: asyncio.Task[Path] | None = None
        self._starting: asyncio.Task[None] | None = None
        self._stepping: asyncio.Task[Step | None] | None = None
        self._consuming = asyncio.Lock()
        self._recovering = asyncio.Lock()
        self._closed = False

    def start_in_background(self) -> None:
        """Start the workers without waiting, so that a restarted service can answer while its trained roles load."""

        async def start() -> None:
            try:
                try:
                    await self.attempt.start()
                except Exception as error:
                    if not self._can_recover(error):
                        raise
                    await self._recover(error)
            except Exception as error:
                self.note_failure(error)
                raise

        self._starting = self.spawn(start())

    async def steps(self) -> AsyncIterator[Step]:
        while True:
            async with self._consuming:
                if self.stopping and not self._stepping:
                    return
                if not self._stepping:
                    self._stepping, self._run.status.failed = self.on_attempt(self._step), False
                    self._run.status_file.begin_step()
                    self._stepping.add_done_callback(self._note_outcome)
                await asyncio.wait([self._stepping])
                with self._run.settings.timeline.breakdown.spending("records"):
                    await self.write_status()
                if self.stopping and self._stepping.cancelled():
                    return
                step = await join(self._stepping)  # a failed step stays, so that the run stays failed
                self._stepping = None
            if not step:
                return
            yield step

    async def stop(self) -> Path:
        async def last_checkpoint(attempt: Attempt) -> Path:
            try:
                await attempt.source.close()  # first, since a weight sync in progress may wait for its rollouts
                return await attempt.saver.checkpoint(before=self._halt)
            except Exception as error:
                self._run.status_file.fail(error)
                raise
            finally:
                self._run.status_file.stop()
                await self.write_status()

        self._run.status.stop_retrying()
        self.stopping = self.stopping or self.on_attempt(last_checkpoint)
        return await join(self.stopping)

    async def leave(self, kind: type[BaseException] | None, error: BaseException | None) -> None:
        """Settle the run's state and its last checkpoint, as its `async with` ends with this exception or with none."""
        status_file = self._run.status_file
        self._run.status.stop_retrying()
        if isinstance(error, Exception) and status_file.state == "running":
            status_file.fail(error)
        # A checkpoint is worth waiting for, unless the caller is in a hurry.
        if kind is None and not self.diverged:
            await self.attempt.saver.finish()
            if self.complete and status_file.state == "running" and not self.owes_export:
                status_file.finish()
        elif kind is None or issubclass(kind, Exception):
            await self.keep_progress(halt=True)
            with contextlib.suppress(Exception):
                await self._run.checkpointer.wait()

    async def keep_progress(self, *, halt: bool = False) -> None:
        """Save a checkpoint after a failure outside a step, if the weights are usable. It raises nothing of its own."""

        async def keep(attempt: Attempt) -> None:
            if halt:
                await attempt.source.close()
            await attempt.saver.keep(before=self._halt if halt else None)

        with contextlib.suppress(AsyncRLHFError):
            if not self._starting or self._starting.done():
                await join(self.on_attempt(keep))

    def on_attempt(self, work: Callable[[Attempt], Awaitable[T]], *, may_end_run: bool = True) -> asyncio.Task[T]:
        """Start `work` on the current attempt, once no start or rollback is in progress."""

        async def after_recovery() -> T:
            if self._starting:
                await join(self._starting)
            async with self._recovering:
                attempt = self.attempt
            if self.diverged:
                raise self.diverged
            try:
                return await work(attempt)
            except DivergedError as error:
                if not may_end_run:
                    raise
                raise await self._give_up(error) from error

        return self.spawn(after_recovery())

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that ends with the run."""
        if self._closed:
            work.close()
            raise RuntimeError(NOT_RUNNING)
        with warnings_to(self._run.status_file.warn):  # whoever the caller is
            return spawn(self._tasks, work)

    def note_failure(self, error: BaseException) -> None:
        self._run.status.note_failure()
        self._run.status_file.fail(error)

    async def write_status(self) -> None:
        """Bring status.json up to date, before a caller hears of a change."""
        await in_thread(self._run.status_file.flush)

    async def roll_back(self, cause: Exception | None) -> None:
        """Start all workers again, from the last checkpoint. A `cause` is a death, which counts as a restart."""
        run = self._run
        async with self._recovering:
            while True:
                await self.attempt.loop.halt()  # its workers stay for now, so that a surviving actor can still be saved
                with contextlib.suppress(WorkerError):
                    await run.checkpointer.wait()  # it may have been written before the death
                if not (checkpoint := run.checkpointer.latest):
                    raise WorkerError(
                        f"{cause}\nThere is no checkpoint to roll back to. --ckpt.save_steps N saves one every N steps."
                    ) from cause
                if cause:
                    run.settings.count_restart(f"Rolling back to step {checkpoint.state.step}.", cause, rollback=True)
                await self.attempt.close()
                self.attempt.source.rewind(checkpoint.state)
                run.settings.timeline.spans.clear()
                await in_thread(run.recorder.rewind, checkpoint.state.step)
                self.complete = False
                run.status_file.go_back(checkpoint.state.step)
                self.attempt = self._new_attempt()
                try:
                    return await self.attempt.start()
                except WorkerLostError as error:
                    cause = error

    async def close(self) -> None:
        self._closed = True
        await cancel(self._tasks)
        await self._run.checkpointer.abandon()
        await self.attempt.close()

    async def _step(self, _: Attempt) -> Step | None:
        while True:
            try:
                metrics = await self.attempt.run_step()
                return Step(self.attempt.progress.step, metrics) if metrics else None
            except Exception as error:
                if self.stopping and self._can_recover(error):  # the stop's own checkpoint reports what is wrong
                    return None
                if self._can_recover(error):
                    await self._recover(error)
                    self._run.status_file.begin_step()
                    continue
                await self.attempt.loop.halt()  # a failed run leaves the devices to others, and can still be saved
                if not isinstance(error, DivergedError) or self._is_from_stream(error):
                    await self.attempt.saver.keep()
                raise

    def _can_recover(self, error: Exception) -> bool:
        mendable = isinstance(error, WorkerLostError) or (
            self._run.status.retries_storage_errors and is_storage_failure(error)
        )
        return bool(mendable) and not self._is_from_stream(error)

    async def _recover(self, error: Exception) -> None:
        """Roll back after a death, or after a failure of the storage that could not be tried again on the spot."""
        deaths = iter([error] if isinstance(error, WorkerLostError) else [])  # one restart, however many tries
        storage_error = None if isinstance(error, WorkerLostError) else error
        await self._run.status.retry(lambda: self.roll_back(next(deaths, None)), after=storage_error)

    def _note_outcome(self, step: asyncio.Task[Step | None]) -> None:
        status_file, done = self._run.status_file, self.attempt.progress.step
        status_file.note_done(done)
        if step.cancelled():
            return
        if error := step.exception():
            self.complete = False
            self.note_failure(error)
            return
        self._run.status.note_step()
        if not step.result():
            status_file.note_no_step()
        self.complete = done == self._run.planned_steps or not (step.result() or self.stopping)

    async def _halt(self) -> None:
        await gather(cancel([self._stepping] if self._stepping else []), self.attempt.loop.halt())

    def _is_from_stream(self, error: Exception) -> bool:
        feed = self._run.inputs.feed
        return isinstance(feed, StreamFeed) and error is feed.error

    async def _give_up(self, cause: DivergedError) -> DivergedError:
        """From now on the run trains, saves and serves nothing. Gives the error that says so."""
        with contextlib.suppress(AsyncRLHFError):
            await self._run.checkpointer.wait()
        self.diverged = DivergedError(f"{cause}\nNo model is exported. {self._run.checkpointer.way_back()}")
        self._run.status_file.fail(self.diverged)
        return self.diverged


async def join(task: asyncio.Task[T]) -> T:
    """The result of one of the run's tasks, which goes on if the caller is cancelled."""
    await asyncio.wait([task])
    if task.cancelled():
        raise WorkerError("The run has ended.")
    return task.result()
