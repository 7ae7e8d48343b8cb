"""`Progress`: how far training has come, and whether the workers' state may be saved just now."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

from async_rlhf.checkpoints.manifest import RunState
from async_rlhf.config import Config
from async_rlhf.tasks import Changes


class Progress:
    """The counters of the loop. A step is first *trained*, and is *done* once it has been evaluated and recorded."""

    def __init__(self, config: Config, resumed: RunState | None) -> None:
        kl = config.algo.kl
        self.step = self.trained = resumed.step if resumed else 0  # the last one that is done, and that is trained
        # A fixed coefficient is an option, and may change on resume. An adaptive one is state.
        self.kl_coef = (resumed.kl_coef if resumed and kl.target else 0.0) or kl.init_coef
        # The widest spread of rewards so far, against which the algorithm tells rounding from real differences.
        self.reward_range: float = resumed.data.get("reward_range", 0.0) if resumed else 0.0
        self.update_lock = asyncio.Lock()  # held from a step's first update until all that follows the step is over
        self.consistent = True  # the workers hold the state after `step`; false for good if a step fails halfway
        self.finite = True  # false while the last step had no finite gradient
        self._changes = Changes()

    @contextlib.asynccontextmanager
    async def updating(self) -> AsyncIterator[None]:
        """Nothing can be saved from here until `note_done`."""
        async with self.update_lock:
            self.consistent = False
            yield

    @contextlib.contextmanager
    def with_other_weights(self) -> Iterator[None]:
        """Nothing can be saved inside, or after a failure inside. Use it under the update lock."""
        self.consistent = False
        yield
        self.consistent = True

    def note_trained(self, step: int) -> None:
        self.trained = step
        self._changes.notify()

    def note_done(self) -> None:
        self.step, self.consistent = self.trained, True

    async def until_trained(self, step: int) -> None:
        await self._changes.until(lambda: self.trained == step)
