"""The prompts of several environments as one feed, in which every stretch has each environment's share.

An epoch lasts until the environment that takes longest has given all of its prompts. The others start again
meanwhile, each in a new order, and carry on in the next epoch from where they stand.
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from async_rlhf.config import Config
from async_rlhf.data.feed import READING, START_AFRESH, check_same
from async_rlhf.data.ordering import Order, shuffled
from async_rlhf.data.prompt_set import PromptSet
from async_rlhf.errors import FolderError
from async_rlhf.tasks import in_thread
from async_rlhf.types import Prompt

STATE_VERSION = 1


class Pick(NamedTuple):
    """One prompt of a mixed feed, named by its environment and its row there."""

    epoch: int
    environment: str
    repeat: int
    row: int


@dataclass
class Cursor:
    """One environment's position in its prompts."""

    position: int = 0  # prompts taken in the whole run
    taken: int = 0  # in this epoch


def quotas(sizes: Mapping[str, int], weights: Mapping[str, float]) -> dict[str, int]:
    """How many prompts each environment gives in an epoch."""
    longest = max(size / weights[name] for name, size in sizes.items())
    return {name: max(size, round(longest * weights[name])) for name, size in sizes.items()}


class MixedFeed:
    """A `PromptFeed` over environments whose weights are above 0."""

    def __init__(self, sets: Mapping[str, PromptSet], weights: Mapping[str, float], config: Config) -> None:
        self._sets = sets
        self._quotas = quotas({name: len(prompts) for name, prompts in sets.items()}, weights)
        self.size: int | None = sum(self._quotas.values())
        self.bad_rows = sum(prompts.bad_rows for prompts in sets.values())
        self.too_long = sum(prompts.misfits.count for prompts in sets.values())
        self.rereads = False
        self._seed = config.train.seed
        self._shuffle = not config.data.no_shuffle
        self._epochs = config.train.num_episodes
        self._epoch = 0
        self._cursors = {name: Cursor() for name in sets}
        self._absent: dict[str, dict[str, Any]] = {}  # the saved positions of those that a resumed run leaves out
        self._again: list[Pick] = []  # restored prompts, which come first
        self._orders: dict[str, tuple[int, Order]] = {}  # of each environment's latest repeat
        self._taking = asyncio.Lock()

    @property
    def given(self) -> int:
        taken = sum(cursor.taken for cursor in self._cursors.values())
        return self._epoch * sum(self._quotas.values()) + taken - len(self._again)

    async def take(self, limit: int) -> list[Prompt]:
        # The position moves only after the last await, so a cancelled call has taken nothing.
        async with self._taking:
            if self._again:
                picks = [pick for pick in self._again[:limit] if pick.epoch == self._again[0].epoch]
                prompts = await in_thread(self._read, picks)
                del self._again[: len(prompts)]
            else:
                prompts, self._epoch, self._cursors = await in_thread(self._read_next, limit)
            return prompts

    def state(self, pending: Sequence[Prompt]) -> dict[str, Any]:
        waiting = [Pick(p.epoch, p.environment, p.repeat, p.row) for p in pending] + self._again
        return {
            "kind": "environments",
            "version": STATE_VERSION,
            "seed": self._seed,
            "shuffle": self._shuffle,
            "epoch": self._epoch,
            "environments": self._absent
            | {
                name: {"fingerprint": self._sets[name].fingerprint, "reading": READING, "quota": self._quotas[name]}
                | vars(cursor)
                for name, cursor in self._cursors.items()
            },
            "pending": [list(pick) for pick in sorted(waiting, key=lambda pick: pick.epoch)],
        }

    def restore(self, state: Mapping[str, Any], pending: Sequence[Prompt] = ()) -> None:
        """Have each environment go on from its own position. Some may have been added, removed or reweighted."""
        check_same(state, "environments", self._seed, self._shuffle)
        if state["version"] > STATE_VERSION:
            raise FolderError("The checkpoint's environments are in a newer format. Upgrade async_rlhf.")
        saved = state["environments"]
        changed = {
            name for name in saved.keys() & self._sets if saved[name]["fingerprint"] != self._sets[name].fingerprint
        }
        for name in sorted(changed):
            if saved[name].get("reading") == READING:
                raise FolderError(
                    f"The checkpoint was trained with other prompts in the environment {name!r}. Under a new name it "
                    f"starts from its first prompt. Or: {START_AFRESH}"
                )
        same_mix = {name: entry["quota"] for name, entry in saved.items() if entry["quota"]} == self._quotas
        done = sum(entry["taken"] for entry in saved.values()) / sum(entry["quota"] for entry in saved.values())
        self._epoch = state["epoch"]
        self._absent = {name: saved[name] | {"quota": 0, "taken": 0} for name in saved if name not in self._sets}
        for name, quota in self._quotas.items():
            taken = saved[name]["taken"] if same_mix else round(done * quota)
            self._cursors[name] = Cursor(saved[name]["position"] if name in saved else 0, taken)
        for name in changed:
            position = self._cursors[name].position
            self._cursors[name], self.rereads = Cursor(position - position % len(self._sets[name])), True
        picks = (pick for entry in state["pending"] if (pick := Pick(*entry)).environment not in changed)
        self._again = [pick for pick in picks if pick.epoch < self._epochs and pick.environment in self._sets]

    def _read_next(self, limit: int) -> tuple[list[Prompt], int, dict[str, Cursor]]:
        epoch, cursors = self._epoch, {name: replace(cursor) for name, cursor in self._cursors.items()}
        if all(cursors[name].taken >= quota for name, quota in self._quotas.items()):
            epoch, cursors = epoch + 1, {name: Cursor(cursor.position) for name, cursor in cursors.items()}
        if epoch >= self._epochs:
            return [], self._epoch, self._cursors
        picks = []
        for _ in range(limit):
            # The one that is furthest behind its share comes next.
            name = min(cursors, key=lambda name: (cursors[name].taken + 0.5) / self._quotas[name])
            cursor = cursors[name]
            if cursor.taken >= self._quotas[name]:
                break
            repeat, index = divmod(cursor.position, len(self._sets[name]))
            picks.append(Pick(epoch, name, repeat, self._row(name, repeat, index)))
            cursor.position, cursor.taken = cursor.position + 1, cursor.taken + 1
        return self._read(picks), epoch, cursors

    def _row(self, name: str, repeat: int, index: int) -> int:
        if not self._shuffle:
            return index
        if name not in self._orders or self._orders[name][0] != repeat:
            self._orders[name] = repeat, shuffled(len(self._sets[name]), self._seed, repeat)
        return int(self._orders[name][1][index])

    def _read(self, picks: Sequence[Pick]) -> list[Prompt]:
        return [
            replace(self._sets[name][row], epoch=epoch, environment=name, repeat=repeat)
            for epoch, name, repeat, row in picks
        ]
