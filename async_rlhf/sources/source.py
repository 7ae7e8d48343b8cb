"""`BatchSource`: where a run's samples come from, and what a checkpoint keeps of that."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterable, Mapping
from typing import Any

from async_rlhf.batch import Batch, Group
from async_rlhf.checkpoints.manifest import RunState
from async_rlhf.tasks import cancel, spawn
from async_rlhf.worker.messages import Selection

Summary = tuple[dict[str, float], list[dict[str, Any]]]  # a step's metrics, and its lines for samples.jsonl


class BatchSource(ABC):
    """Gives the loop a batch for each step. For one step the loop calls `open`, `select` and `retire`, in that order.

    It opens the next step's batch before it retires this one. A rollback makes a new source.
    """

    samples_policy = False  # its samples come from the policy's engines, so the loop gives them each step's weights

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    @abstractmethod
    def open(self, step: int) -> Batch:
        """Return a step's batch, which fills in the background. It closes empty when nothing is left to train on."""

    @abstractmethod
    def select(self, batch: Batch) -> Selection:
        """The samples to train on, with the columns that the algorithm reads, once the batch is closed and scored."""

    @abstractmethod
    async def retire(self, batch: Batch, results: Mapping[str, float]) -> Summary:
        """Count the batch as trained, and summarise its step. `results` are the metrics of all other parts."""

    @abstractmethod
    def state(self) -> tuple[dict[str, Any], dict[str, int]]:
        """For a checkpoint, as JSON: its position, and the counts of dropped prompts that no step has reported yet.

        The position is that after the last retired batch. Anyone who can read the checkpoint can read it.
        """

    def admit(self, version: int) -> None:  # noqa: B027
        """New samples come from the weights after step `version`. Start on all that the staleness bound allows."""

    def end(self, any_trained: bool) -> dict[str, int]:
        """A batch has closed empty. Raise if that is a fault, and else give the counts that no step has reported."""
        return {}

    def rewind(self, state: RunState) -> None:  # noqa: B027
        """For a rollback, after `close`: move the run's iterator over rows, its feed, back to a checkpoint."""

    async def close(self) -> None:
        await cancel(self._tasks)

    def _read_into(self, batch: Batch, reading: Coroutine[Any, Any, Iterable[Group]]) -> Batch:
        """Fill a batch with the groups that `reading` returns, in a task that ends with the source."""
        spawn(self._tasks, batch.fill(reading)).add_done_callback(lambda _: reading.close())  # it may never begin
        return batch
