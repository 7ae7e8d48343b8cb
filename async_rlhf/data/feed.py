"""Hands out prompts in training order, and can say and restore where it stands."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from async_rlhf.config import Config
from async_rlhf.data.ordering import Order, shuffled
from async_rlhf.data.prompt_set import PromptSet
from async_rlhf.errors import CheckpointError
from async_rlhf.tasks import in_thread
from async_rlhf.types import Prompt

READING = 2  # counts the changes in what rows mean, so that a checkpoint can tell them from a change of the data
START_AFRESH = "Resume with the same data, or start afresh with --ckpt.overwrite and without --ckpt.load_enable."
_KINDS: dict[object, str] = {"set": "a data set", "stream": "a stream of prompts", "environments": "environments"}


class PromptFeed(Protocol):
    """Hands out a run's prompts, and keeps its position among them for checkpoints."""

    size: int | None  # prompts per epoch; None for a stream
    bad_rows: int  # rows that were left out, but not for their length
    too_long: int
    rereads: bool  # the restored position is among rows that an earlier release read in another way

    @property
    def given(self) -> int:
        """How many prompts into its epochs it stands. Those that will come again do not count."""

    async def take(self, limit: int) -> list[Prompt]:
        """Up to `limit` prompts of one epoch, as soon as there is one, or [] at the end. Cancelling loses none."""

    def state(self, pending: Sequence[Prompt]) -> dict[str, Any]:
        """The position as JSON. `pending` were taken but have not been trained."""

    def restore(self, state: Mapping[str, Any], pending: Sequence[Prompt] = ()) -> None:
        """Go back to `state`, while no `take` runs. A stream cannot rewind, and gives `pending` again instead."""


class SetFeed:
    """A `PromptFeed` that goes through a prompt set once per epoch."""

    def __init__(self, prompt_set: PromptSet, config: Config) -> None:
        self.size: int | None = len(prompt_set)
        self.bad_rows, self.too_long = prompt_set.bad_rows, prompt_set.misfits.count
        self.rereads = False
        self._prompts = prompt_set
        self._seed = config.train.seed
        self._shuffle = not config.data.no_shuffle
        self._epochs = config.kind.epochs
        self._position = 0  # counts on through the epochs
        self._again: list[tuple[int, int]] = []  # the epoch and row of restored prompts, which come first
        self._order: tuple[int, Order] | None = None  # of the latest epoch
        self._taking = asyncio.Lock()

    @property
    def given(self) -> int:
        return self._position - len(self._again)

    async def take(self, limit: int) -> list[Prompt]:
        # The position moves only after the last await, so a cancelled call has taken nothing.
        async with self._taking:
            if self._again:
                epoch = self._again[0][0]
                rows = [row for its_epoch, row in self._again[:limit] if its_epoch == epoch]
                prompts = await in_thread(self._read, epoch, rows)
                del self._again[: len(prompts)]
            else:
                prompts = await in_thread(self._read_next, limit)
                self._position += len(prompts)
            return prompts

    def state(self, pending: Sequence[Prompt]) -> dict[str, Any]:
        waiting = [(prompt.epoch, prompt.row) for prompt in pending] + self._again
        return {
            "kind": "set",
            "fingerprint": self._prompts.fingerprint,
            "reading": READING,
            "seed": self._seed,
            "shuffle": self._shuffle,
            "position": self._position,
            "pending": [list(entry) for entry in sorted(waiting, key=lambda entry: entry[0])],
        }

    def restore(self, state: Mapping[str, Any], pending: Sequence[Prompt] = ()) -> None:
        check_same(state, "set", self._seed, self._shuffle)
        self._position, waiting, size = state["position"], state["pending"], len(self._prompts)
        if state["fingerprint"] != self._prompts.fingerprint:
            if state.get("reading") == READING:
                raise other_prompts()
            self.rereads = True
            if waiting or self._position != self._epochs * size:  # a finished run has no pass to start again
                first = min([self._position // size, self._epochs - 1, *(epoch for epoch, _ in waiting)])
                self._position, waiting = first * size, []
        self._again = [(epoch, row) for epoch, row in waiting if epoch < self._epochs]

    def _read_next(self, limit: int) -> list[Prompt]:
        size = len(self._prompts)
        epoch, start = divmod(self._position, size)
        if epoch >= self._epochs:
            return []
        if not self._shuffle:
            return self._read(epoch, range(size)[start : start + limit])
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, shuffled(size, self._seed, epoch)
        return self._read(epoch, self._order[1][start : start + limit].tolist())

    def _read(self, epoch: int, rows: Sequence[int]) -> list[Prompt]:
        return [replace(self._prompts[row], epoch=epoch) for row in rows]


def check_kind(state: Mapping[str, Any], kind: str) -> None:
    """Refuse a checkpoint's position if it is that of another kind of feed."""
    if state.get("kind") != kind:
        trained = _KINDS.get(state.get("kind"), "other data, such as feedback (--live.enable)")
        raise _other(f"{trained}, not {_KINDS[kind]}")


def check_same(state: Mapping[str, Any], kind: str, seed: int, shuffle: bool) -> None:
    """Refuse a checkpoint's position if it is of another kind of feed, or its prompts came in another order."""
    check_kind(state, kind)
    if state["seed"] != seed:
        raise _other(f"--train.seed {state['seed']}")
    if state["shuffle"] != shuffle:
        raise _other("the opposite setting of --data.no_shuffle")


def other_prompts() -> CheckpointError:
    return _other("other prompts (--data.prompt_dataset, how it is read, or the rows that fit --data.max_len)")


def _other(difference: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint was trained with {difference}. {START_AFRESH}")
