"""The routing of an episode's turns. A prompt repeats the earlier turns, whose experts an engine sends only once."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from async_rlhf.engines.engine import Completion, Request
from async_rlhf.environments.agents.turns import Generate
from async_rlhf.models.compute.prefixes import common_length
from async_rlhf.routing import CONTEXT, Routing, routing_arrays
from async_rlhf.tasks import in_thread
from async_rlhf.token_arrays import Array
from async_rlhf.types import Response, TokenSequence, Trajectory, with_images


class RoutingLog:
    """Stands between an episode and its engine, and keeps the experts of the tokens that the agent did not sample."""

    def __init__(self, generate: Generate) -> None:
        self._generate = generate
        self._paths: list[tuple[Array, Array]] = []  # tokens, and their routing

    async def generate(self, request: Request) -> list[Completion]:
        if not request.sampling.routed or request.known_experts is not None:
            return await self._generate(request)
        prompt = with_images(request.prompt_ids, request.images)
        known = self._known(prompt[:-1]) if self._paths else None
        completions = await self._generate(replace(request, known_experts=0 if known is None else len(known)))
        for each in completions:
            if own := Routing.of(each.arrays, len(prompt) - 1 + np.arange(len(each.token_ids))):
                routing = own.whole()
                if known is not None:
                    routing[: len(known)] = known
                self._add(np.concatenate([prompt, each.token_ids[:-1]]), routing)
        return [replace(each, arrays={n: a for n, a in each.arrays.items() if n != CONTEXT}) for each in completions]

    async def complete(self, players: Sequence[Response]) -> None:
        """Give the episode's sequences the experts of the tokens between their actions."""
        for each in players:
            if each.trajectory and self._paths:
                each.trajectory = Trajectory(await in_thread(list, map(self._completed, each.trajectory.sequences)))

    def _completed(self, sequence: TokenSequence) -> TokenSequence:
        if not (own := Routing.of(sequence.arrays, sequence.reads)):
            return sequence
        routing = own.whole()
        known = self._known(sequence.content[: len(routing)])
        np.copyto(routing[: len(known)], known, where=routing[: len(known)] < 0)
        return replace(sequence, arrays={**sequence.arrays, **routing_arrays(routing, own.reads)})

    def _known(self, tokens: Array) -> Array:
        """The routing of as many of the first tokens as any turn has had."""
        return max((routing[: common_length(own, tokens)] for own, routing in self._paths), key=len)

    def _add(self, tokens: Array, routing: Array) -> None:
        self._paths = [path for path in self._paths if common_length(path[0], tokens) < len(path[0])]
        self._paths.append((tokens, routing))
