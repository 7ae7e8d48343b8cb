"""The experts that a sampler took, as the two per-token arrays that carry them from an engine to the update.

A sequence's *routing* is an array [tokens, layers, experts per token], with -1 for a token whose experts are not known.
Arrays have an entry only per sampled token, so it is divided at the *reads*, whose outputs were sampled from:

- "experts" has the experts of the token before each sampled one.
- "context_experts" has those of the tokens that lead up to that read, such as a prompt's or a tool's. They are bytes,
  so the samples of one prompt hold and send them once.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from async_rlhf.token_arrays import Array, Ragged, TokenArrays

EXPERTS, CONTEXT = "experts", "context_experts"


def expert_dtype(experts: int) -> np.dtype[Any]:
    """The narrowest type for the numbers of so many experts, and for a gap."""
    return np.dtype(np.int8 if experts <= 128 else np.int16)


def unknown(tokens: int, like: Array) -> Array:
    """The routing of tokens whose experts are not known."""
    return np.full((tokens, *like.shape[1:]), -1, like.dtype)


def routing_arrays(routing: Array, reads: Array) -> TokenArrays:
    """The arrays of the tokens that were sampled from these positions of a routing."""
    context, starts = np.full(len(reads), None, object), np.append(0, reads[:-1] + 1)
    for index in np.flatnonzero(starts < reads):
        context[index] = routing[starts[index] : reads[index]].tobytes()
    return {EXPERTS: routing[reads], CONTEXT: context}


def share_contexts(replies: Iterable[TokenArrays]) -> None:
    """Make the equal routings of these replies' prompts one object."""
    seen: dict[bytes | None, bytes | None] = {}
    for context in (arrays[CONTEXT] for arrays in replies if CONTEXT in arrays):
        context[0] = seen.setdefault(context[0], context[0])


@dataclass(frozen=True, eq=False)
class Routing:
    """A sequence's routing up to its last read. It is put together only where it is needed."""

    arrays: TokenArrays
    reads: Array

    @classmethod
    def of(cls, arrays: TokenArrays, reads: Array) -> Self | None:
        """None if no read has its experts."""
        own = arrays.get(EXPERTS, ())
        return cls(arrays, reads) if len(own.values if isinstance(own, Ragged) else own) else None

    def whole(self) -> Array:
        """Where a later turn has computed a token again, the token keeps its first experts."""
        own = self.arrays[EXPERTS]
        own = own.padded() if isinstance(own, Ragged) else own
        routing = unknown(self.reads[-1] + 1, own)
        contexts = self.arrays.get(CONTEXT, np.zeros(0, object))
        for index in np.flatnonzero(contexts)[::-1]:
            context = np.frombuffer(contexts[index], own.dtype).reshape(-1, *own.shape[1:])
            routing[self.reads[index] - len(context) : self.reads[index]] = context
        known = own[:, 0, 0] >= 0
        routing[self.reads[known]] = own[known]
        return routing

    @cached_property
    def digests(self) -> Array:
        """A hash of 32 bits for each token's experts."""
        data = self.whole().reshape(self.reads[-1] + 1, -1).view(np.uint8)
        words = data.view(f"u{np.gcd(data.shape[1], 4)}")
        factors = np.random.PCG64(0).random_raw(words.shape[1])
        return (np.einsum("tw,w->t", words, factors) >> np.uint64(32)).astype(np.int64)
