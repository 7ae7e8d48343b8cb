"""The experts that one completion's tokens have taken in an engine."""

import numpy as np

from async_rlhf.routing import routing_arrays
from async_rlhf.token_arrays import Array, TokenArrays


class ExpertTrace:
    """A row's routing so far.

    When its cache is rebuilt, after a preemption or under new weights, its tokens may take other experts. Each token
    is reported with its first ones, since those gave the distribution that the next token was drawn from.
    """

    def __init__(self) -> None:
        self._parts: list[Array] = []  # of the tokens in its cache
        self._first: Array | None = None  # of those in its earlier caches

    def add(self, routing: Array) -> None:
        self._parts.append(routing)

    def start_over(self, *parts: Array) -> None:
        """Note that its cache has been made anew, from tokens with these routings."""
        self._first, self._parts = self._sampled_with(), list(parts)

    def cached(self) -> Array | None:
        return np.concatenate(self._parts) if self._parts else None

    def arrays(self, generated: int, context: int) -> TokenArrays:
        """The arrays of the row's reply, with the experts of so many tokens before its first read."""
        if (routing := self._sampled_with()) is None:
            return {}
        return routing_arrays(routing[-(context + generated) :], context + np.arange(generated))

    def _sampled_with(self) -> Array | None:
        if (routing := self.cached()) is not None and self._first is not None:
            routing[: len(self._first)] = self._first
        return routing
