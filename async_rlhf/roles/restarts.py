"""Which restarts count against `cluster.max_restarts`. A run that makes no progress ends, and a long one goes on."""

import math
import time

REFILL_STEPS = 10
REFILL_SECONDS = 24 * 3600.0


class RestartBudget:
    """Counts a run's recent restarts.

    A restart counts until the run is REFILL_STEPS beyond the furthest step that it had reached by then. One that is no
    rollback also lapses with time, since a service may go on answering without training. A live run's serving engines
    are counted apart, so that training's failures cannot use up their restarts.
    """

    def __init__(self) -> None:
        self.total = 0
        self._furthest = 0
        self._counting: list[tuple[int, float, bool]] = []  # the step and the time at which each lapses, and whose

    def note_step(self, step: int) -> None:
        self._furthest = max(self._furthest, step)

    def recent(self, serving: bool = False) -> int:
        now = time.monotonic()
        self._counting = [each for each in self._counting if self._furthest < each[0] and now < each[1]]
        return sum(own == serving for _, _, own in self._counting)

    def spend(self, rollback: bool, serving: bool = False) -> None:
        self.total += 1
        end = math.inf if rollback else time.monotonic() + REFILL_SECONDS
        self._counting.append((self._furthest + REFILL_STEPS, end, serving))
