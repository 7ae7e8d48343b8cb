"""Hands out prompts in training order, and can say and restore where it stands."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from async_rlhf.config import Config
from async_rlhf.data.ordering import Order, shuffled
from async_rlhf.data.prompt_set import PromptSet
from async_rlhf.errors import CheckpointError
from async_rlhf.samples import Prompt
from async_rlhf.tasks import in_thread

START_AFRESH = "Resume with the same data, or start afresh with --ckpt.overwrite and without --ckpt.load_enable."


class PromptFeed(Protocol):
    size: int | None  # prompts per episode; None for a stream
    bad_rows: int

    async def take(self, limit: int) -> list[Prompt]:
        """Up to `limit` prompts of one episode, as soon as there is one, or [] at the end. Cancelling loses none."""

    def state(self, pending: Sequence[Prompt]) -> dict[str, Any]:
        """The position as JSON. `pending` were taken but have not been trained."""

    def restore(self, state: Mapping[str, Any], pending: Sequence[Prompt] = ()) -> None:
        """Go back to `state`, while no `take` runs. A stream cannot rewind, and gives `pending` again instead."""


class SetFeed:
    """Goes through a prompt set once per episode."""

    def __init__(self, prompt_set: PromptSet, config: Config) -> None:
        self.size: int | None = len(prompt_set)
        self.bad_rows = prompt_set.bad_rows
        self._prompts = prompt_set
        self._seed = config.train.seed
        self._shuffle = not config.data.no_shuffle
        self._episodes = config.train.num_episodes
        self._position = 0  # counts on through the episodes
        self._again: list[tuple[int, int]] = []  # the episode and row of restored prompts, which come first
        self._order: tuple[int, Order] | None = None  # of the latest episode
        self._taking = asyncio.Lock()

    async def take(self, limit: int) -> list[Prompt]:
        # The position moves only after the last await, so a cancelled call has taken nothing.
        async with self._taking:
            if self._again:
                episode = self._again[0][0]
                rows = [row for its_episode, row in self._again[:limit] if its_episode == episode]
                prompts = await in_thread(self._read, episode, rows)
                del self._again[: len(prompts)]
            else:
                prompts = await in_thread(self._read_next, limit)
                self._position += len(prompts)
            return prompts

    def state(self, pending: Sequence[Prompt]) -> dict[str, Any]:
        waiting = [(prompt.episode, prompt.row) for prompt in pending] + self._again
        return {
            "kind": "set",
            "fingerprint": self._prompts.fingerprint,
            "seed": self._seed,
            "shuffle": self._shuffle,
            "position": self._position,
            "pending": [list(entry) for entry in sorted(waiting, key=lambda entry: entry[0])],
        }

    def restore(self, state: Mapping[str, Any], pending: Sequence[Prompt] = ()) -> None:
        for key, value, difference in (
            ("kind", "set", "a stream of prompts"),
            ("seed", self._seed, f"--train.seed {state.get('seed')}"),
            ("shuffle", self._shuffle, "the opposite setting of --data.no_shuffle"),
            ("fingerprint", self._prompts.fingerprint, "other prompts (--data.prompt_dataset, or how it is read)"),
        ):
            if state.get(key) != value:
                raise CheckpointError(f"The checkpoint was trained with {difference}. {START_AFRESH}")
        self._position = state["position"]
        self._again = [(episode, row) for episode, row in state["pending"] if episode < self._episodes]

    def _read_next(self, limit: int) -> list[Prompt]:
        size = len(self._prompts)
        episode, start = divmod(self._position, size)
        if episode >= self._episodes:
            return []
        if not self._shuffle:
            return self._read(episode, range(size)[start : start + limit])
        if self._order is None or self._order[0] != episode:
            self._order = episode, shuffled(size, self._seed, episode)
        return self._read(episode, self._order[1][start : start + limit].tolist())

    def _read(self, episode: int, rows: Sequence[int]) -> list[Prompt]:
        return [replace(self._prompts[row], episode=episode) for row in rows]
