"""Loads, counts and checks the rows of SFT, a reward model or DPO. Everything here blocks."""

import hashlib
import json
import pickle
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from async_rlhf.config import Config
from async_rlhf.data import loading
from async_rlhf.data.example_columns import DISLIKED, ExampleColumns, ExampleRow
from async_rlhf.data.example_encoder import Draft, ExampleEncoder, MarkedTokens
from async_rlhf.data.lengths import Misfits, TooLong, too_long
from async_rlhf.data.prompt_images import reading_ahead
from async_rlhf.data.prompt_set import PromptSet
from async_rlhf.data.reading import Reading, Records
from async_rlhf.data.rows import BadRow, Dropped, Form
from async_rlhf.errors import DataError
from async_rlhf.types import Example, Images, TokenSequence, Trajectory

_CUT = "the row is longer than --data.max_len, so it loses its end and gets no end token."
_BATCH_ROWS = 64


class ExampleSet(PromptSet):
    """The tokenised examples of a data set, on disk. Memory holds twenty bytes for each."""

    def __init__(self, reads_last_token: bool) -> None:
        super().__init__()
        self.misfits = Misfits(needs_reply=False)
        self.digests = array("Q")  # of each stored row's tokens
        self._reads_last_token = reads_last_token

    def __getitem__(self, row: int) -> Example:
        sequences, margin = pickle.loads(self._record(row))
        trajectories = tuple(self._trajectory(ids, trained, images) for ids, trained, images, _ in sequences)
        truncated = tuple(cut for *_, cut in sequences)
        return Example(
            row, "", trajectories[0].last.prompt_ids, trajectories=trajectories, truncated=truncated, margin=margin
        )

    def add(self, row: ExampleRow, sequences: Sequence[MarkedTokens], form: Form) -> None:
        stored = [(array("i", s.ids).tobytes(), bytes(s.trained), s.images, s.truncated) for s in sequences]
        images = [placed.image for each in sequences for placed in each.images]
        chats = json.dumps([(chat.messages, chat.tools) for chat in row.chats], sort_keys=True, default=str)
        identity = (row.prompt, row.texts, chats, row.margin, *[row.prefill] * bool(row.prefill))
        self._write(pickle.dumps((stored, row.margin)), identity, images)
        self._note(form, max(len(each.ids) for each in sequences), row.uses)
        digest = hashlib.blake2b(b"".join(ids + trained for ids, trained, *_ in stored), digest_size=8)
        digest.update(b"".join(image.digest for image in images))
        self.digests.append(int.from_bytes(digest.digest()))

    def _trajectory(self, stored_ids: bytes, trained: bytes, images: Images) -> Trajectory:
        ids, start = np.frombuffer(stored_ids, np.int32).copy(), trained.index(1)
        mask = np.frombuffer(trained, np.bool_)[start:].copy()
        if self._reads_last_token:
            mask[:-1] = False
        return Trajectory([TokenSequence(ids[:start], ids[start:], mask, images=images)])


def load_examples(
    config: Config, encoder: ExampleEncoder, rows: Iterable[Any] | None = None, *, evaluation: bool = False
) -> ExampleSet:
    """Read and tokenise `rows`, or else the data set that the options name, and warn about what was changed."""
    reading = loading.reading_of(config, evaluation, ExampleColumns(config))
    examples = ExampleSet(reads_last_token=config.algo.name == "rm")

    def store(name: str, records: Records, room: int) -> None:
        usable = islice(_usable(name, records, reading), room)
        ready = reading_ahead(usable, encoder.with_images) if encoder.images else usable
        while batch := list(islice(ready, _BATCH_ROWS)):
            _store(batch, encoder, examples, reading)

    loading.fill(examples, config, reading, rows, store, encoder.limits, evaluation=evaluation)
    return examples


def count_examples(config: Config) -> int | None:
    """The rows in an epoch before any is left out for its length, or None if they are not in files on this machine."""
    return loading.count_rows(config, ExampleColumns(config), _usable)


def check_example_files(config: Config, on_absent: Callable[[str], object] | None = None) -> None:
    loading.check_rows(config, ExampleColumns(config), _usable, on_absent)


def _usable(name: str, records: Records, reading: Reading) -> Iterator[tuple[str, ExampleRow]]:
    assert isinstance(reading.columns, ExampleColumns)
    found = False
    for where, value in records:
        try:
            row = reading.columns.read_example(value)
        except BadRow as error:
            raise DataError(f"{where}: {error}") from None
        if isinstance(row, Dropped):
            reading.notes.drop(row, where)
            continue
        found = True
        yield where, row
    if not found:
        problem = f"{name} holds nothing to train on: it has no rows, or each has an empty prompt or response"
        raise DataError(f"{problem}, or is labelled false." if reading.notes.count(DISLIKED.remark) else f"{problem}.")


def _store(
    batch: list[tuple[str, ExampleRow]], encoder: ExampleEncoder, examples: ExampleSet, reading: Reading
) -> None:
    where, drafts = "", list[tuple[str, ExampleRow, Draft]]()
    try:
        for where, row in batch:
            if isinstance(draft := encoder.render(row), Dropped):
                reading.notes.drop(draft, where)
            else:
                drafts.append((where, row, draft))
        tokenised = encoder.tokenize([draft for _, _, draft in drafts])
        for where, row, draft in drafts:
            try:
                sequences = next(tokenised)
            except TooLong as error:
                sequences = too_long(encoder.max_len)
                examples.misfits.add(error.length, where)
            if isinstance(sequences, Dropped):
                reading.notes.drop(sequences, where)
                continue
            cut = [_CUT] * any(each.truncated for each in sequences)
            for remark in dict.fromkeys([*row.remarks, *draft.remarks, *cut]):
                reading.notes.add(remark, where)
            examples.add(row, sequences, encoder.form(row.form))
    except BadRow as error:
        raise DataError(f"{where}: {error}") from None
