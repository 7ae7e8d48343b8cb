"""Sizes the slices of a long computation that others wait behind."""

import math

SLICE_SECONDS = 0.15
_GROWTH = 4


class Pace:
    """How much work fits in a short slice of time, learnt from the slices so far."""

    def __init__(self, least: int, most: float = math.inf) -> None:
        self.amount = self._least = int(min(least, most))
        self._most = most
        self._quickest = math.inf

    def note(self, seconds: float, *, full: bool) -> None:
        """Record how long a slice took. Only a `full` one, which was cut short at the amount, shows how much fits."""
        self._quickest = min(self._quickest, seconds)
        if full:
            # Where even the least work is slow, smaller slices would cost speed and spare nobody much.
            wanted = max(SLICE_SECONDS, 1.5 * self._quickest)
            factor = min(wanted / max(seconds, 1e-9), _GROWTH)
            self.amount = int(min(max(self.amount * factor, self._least), self._most))
