"""Lets requests for the trained weights and requests for their moving average alternate on one set of engines."""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator

from async_rlhf.tasks import Changes


class Alternation:
    """A lock with two sides. Any number of one side's requests hold it together.

    Once the other side waits, no more are let in. So neither starves, even if one's work depends on the other's, as
    when an evaluation's reward asks the policy.
    """

    def __init__(self) -> None:
        self.averaged = False  # the side that holds it, or held it last
        self._round = 0  # the even ones are those of the trained weights
        self._members: Counter[int] = Counter()  # by round: the requests that hold it or wait for it
        self._changes = Changes()

    @contextlib.asynccontextmanager
    async def side(self, averaged: bool) -> AsyncIterator[None]:
        own = self._round + (averaged != self.averaged)
        if own == self._round and self._members[own + 1]:
            own += 2  # behind the other side
        self._members[own] += 1
        try:
            self._advance()
            await self._changes.until(lambda: self._round == own)
            yield
        finally:
            self._members[own] -= 1
            self._advance()

    def _advance(self) -> None:
        while not self._members[self._round] and self._members.total():
            del self._members[self._round]
            self._round, self.averaged = self._round + 1, not self.averaged
            self._changes.notify()
