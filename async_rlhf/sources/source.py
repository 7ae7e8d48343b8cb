"""The batch source: where a run's samples come from, how stale they may be, and what a checkpoint keeps of that."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from async_rlhf.batch import Batch, SampleRef, Scored
from async_rlhf.checkpoints.manifest import RunState
from async_rlhf.roles.role_set import RoleSet
from async_rlhf.run.resources import RunResources
from async_rlhf.types import Reward


class BatchSource(Protocol):
    """The loop opens one batch ahead of the step that it trains, and retires batches in the order of opening."""

    def open(self) -> Batch:
        """Begin the next batch, which fills while it is scored. It closes empty when nothing is left."""

    def request(self, step: int) -> None:
        """The loop is waiting for this step's batch."""

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition on the open batch. It raises if the source fails."""

    def rewarded(self, batch: Batch) -> tuple[list[SampleRef], list[Reward]]:
        """The samples to train on and their rewards, once the batch has closed and the roles have scored it."""

    async def weights_changed(self) -> None:
        """The actor has been updated. The next step may begin once this returns."""

    def retire(self, batch: Batch) -> None:
        """The batch has been trained on."""

    def take_counts(self) -> dict[str, int]:
        """The failures and drops since the last call, by the name of their metric."""

    def summarise(
        self, scored: Scored, counts: Mapping[str, int], results: Mapping[str, float]
    ) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """A step's metrics, with those of the workers in `results`, and the samples to log. Blocking."""

    def check_end(self, trained: bool) -> None:
        """A batch has closed empty. Raise if that is a fault, and not the end of the data."""

    def state(self) -> tuple[dict[str, Any], dict[str, int]]:
        """For a checkpoint: the position as JSON, and the counts that have not been taken."""

    def rewind(self, state: RunState) -> None:
        """After `close`: hand back what was not trained, for the source that starts again from `state`."""

    async def close(self) -> None: ...


# It is given the state of the checkpoint that the run goes on from, if there is one.
OpenSource = Callable[[RunResources, RoleSet, RunState | None], BatchSource]
