"""Holds replies to their grammars. Both engines use this, so they allow the same tokens."""

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence

from async_rlhf.errors import DataError
from async_rlhf.text.grammar import Matcher


class Guide:
    """Says which tokens one reply may go on with.

    Until the reply has `least` tokens it may not stop, unless its grammar allows nothing else.
    """

    def __init__(self, start: Matcher, begun: Iterable[int], least: int, stop_ids: Collection[int]) -> None:
        self._matcher, self._least, self._stop_ids = start.copy(), least, stop_ids
        self._unread = list(begun)  # the matcher reads a token only if another follows, so never the end token
        self._length = 0

    def advance(self, token: int) -> None:
        self._unread.append(token)

    @staticmethod
    def allowed(guides: Sequence["Guide"]) -> list[bytes | DataError]:
        """For each reply, a bit for each token that may come next, or why it cannot go on. Blocking."""
        found = Matcher.allowed_after([(guide._matcher, guide._unread) for guide in guides])
        for guide in guides:
            guide._length, guide._unread = guide._length + len(guide._unread), []
        pairs = zip(guides, found, strict=True)
        return [guide._going_on(bits) if isinstance(bits, bytes) else bits for guide, bits in pairs]

    def allowed_along(self, bits: bytes, draft: Iterable[int]) -> Iterator[bytes]:
        """What `allowed` would give after each token of a draft, for as long as the reply could go on so. Blocking.

        `bits` is what it gave last. The guide stays where it is.
        """
        ahead = copy.copy(self)
        for token in draft:
            if token < 0 or token in self._stop_ids or not bits[token // 8] >> token % 8 & 1:
                return
            if ahead._matcher is self._matcher:
                ahead._matcher = self._matcher.copy()
            ahead._unread = [token]
            [found] = Guide.allowed([ahead])
            if isinstance(found, DataError):
                return
            yield (bits := found)

    def _going_on(self, bits: bytes) -> bytes:
        if self._length >= self._least:
            return bits
        others = int.from_bytes(bits, "little") & ~sum(1 << token for token in self._stop_ids)
        return others.to_bytes(len(bits), "little") if others else bits
