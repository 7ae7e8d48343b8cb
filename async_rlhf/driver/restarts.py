"""Which restarts count against `cluster.max_restarts`: a run that gets nowhere must end, and a service must not."""

import math
import time

REFILL_STEPS = 10
REFILL_SECONDS = 24 * 3600.0


class RestartBudget:
    """A restart counts until the run is REFILL_STEPS beyond the furthest step that it had reached by then.

    One that is no rollback also lapses with time, since a service may go on answering without training.
    """

    def __init__(self) -> None:
        self.total = 0
        self._furthest = 0
        self._counting: list[tuple[int, float]] = []  # the step and the time at which each lapses

    def reached(self, step: int) -> None:
        self._furthest = max(self._furthest, step)

    def recent(self) -> int:
        now = time.monotonic()
        self._counting = [(step, end) for step, end in self._counting if self._furthest < step and now < end]
        return len(self._counting)

    def spend(self, rollback: bool) -> None:
        self.total += 1
        end = math.inf if rollback else time.monotonic() + REFILL_SECONDS
        self._counting.append((self._furthest + REFILL_STEPS, end))
