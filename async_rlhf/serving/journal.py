"""The journal: served replies and their ratings, in SQLite. Every method blocks, and belongs to one thread.

Invariants:
- A reply's first rating gets the next *place*, for good. Places count from 1 and are never used twice. So one number
  says how far a checkpoint has trained, and a missing place is a rating that has expired or been forgotten.
- A rating is flushed to the disk before `rate` returns. A reply is not: it survives a kill, but maybe no power cut.
"""

import contextlib
import functools
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from async_rlhf.errors import CheckpointError
from async_rlhf.options.live import LiveOptions
from async_rlhf.types import Floats, Image, Images, Ints, PlacedImage

ROWS_AT_ONCE = 64  # in a sweep, so that feedback never waits long behind one

# The arrays come last, so that reading the other columns leaves their pages alone.
_FORMAT_1 = """
CREATE TABLE replies (
    row INTEGER PRIMARY KEY AUTOINCREMENT, created REAL NOT NULL, version INTEGER NOT NULL, parent INTEGER, digest BLOB,
    id TEXT NOT NULL, choice INTEGER NOT NULL, temperature REAL NOT NULL, top_p REAL NOT NULL,
    truncated INTEGER NOT NULL, prompt_ids BLOB NOT NULL, response_ids BLOB NOT NULL, log_probs BLOB NOT NULL,
    versions BLOB NOT NULL, UNIQUE (id, choice)
);
CREATE INDEX by_digest ON replies (digest) WHERE digest IS NOT NULL;
CREATE INDEX by_parent ON replies (parent) WHERE parent IS NOT NULL;
CREATE TABLE ratings (
    place INTEGER PRIMARY KEY, reply INTEGER NOT NULL UNIQUE REFERENCES replies ON DELETE CASCADE,
    rated REAL NOT NULL, reward REAL NOT NULL, conversation INTEGER NOT NULL, by_default INTEGER NOT NULL
);
CREATE TABLE totals (
    version INTEGER PRIMARY KEY, replies INTEGER NOT NULL, ratings INTEGER NOT NULL, rewards REAL NOT NULL
);
CREATE TABLE positions (last_place INTEGER NOT NULL, last_swept_row INTEGER NOT NULL);
INSERT INTO positions VALUES (0, 0);
"""
# Every turn of a chat brings its images again, so each is stored once, for as long as a reply shows it.
_FORMAT_2 = """
CREATE TABLE images (digest BLOB NOT NULL UNIQUE, width INTEGER NOT NULL, height INTEGER NOT NULL, file BLOB NOT NULL);
CREATE TABLE placed_images (
    reply INTEGER NOT NULL REFERENCES replies ON DELETE CASCADE, start INTEGER NOT NULL, stop INTEGER NOT NULL,
    digest BLOB NOT NULL, PRIMARY KEY (reply, start)
);
CREATE INDEX by_image ON placed_images (digest);
CREATE TRIGGER unused_image AFTER DELETE ON placed_images
WHEN NOT EXISTS (SELECT 1 FROM placed_images WHERE digest = old.digest)
BEGIN DELETE FROM images WHERE digest = old.digest; END;
"""
_UPGRADES = _FORMAT_1, _FORMAT_2
FORMAT = len(_UPGRADES)
_REPLY = "id, choice, temperature, top_p, truncated, prompt_ids, response_ids, log_probs, versions"
_DTYPES = ("<i4", "<i4", "<f4", "<i4")


@dataclass(frozen=True, slots=True, eq=False)
class ServedReply:
    id: str
    choice: int
    temperature: float
    top_p: float
    truncated: bool
    prompt_ids: Ints
    response_ids: Ints
    log_probs: Floats
    versions: Ints
    images: Images = ()  # in the prompt

    @property
    def version(self) -> int:
        return int(self.versions.min())


class Rating(NamedTuple):
    """What decides whether it can be trained on, and when."""

    place: int
    rated: float  # seconds since the epoch
    version: int
    temperature: float


class RatedEpisode(NamedTuple):
    place: int
    reward: float
    replies: list[ServedReply]  # the rated one, and then its conversation's earlier ones, backwards


class VersionTotals(NamedTuple):
    """They outlast the replies."""

    version: int
    replies: int
    ratings: int
    rewards: float  # their sum


class Journal:
    def __init__(self, path: Path, options: LiveOptions, trained_up_to: int = 0) -> None:
        self._options = options
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))  # SQLite gives its other files the same mode
        self._db = db = sqlite3.connect(path, isolation_level=None)
        try:
            if (found := self._value("PRAGMA user_version")) > FORMAT:
                raise CheckpointError(f"The journal {path} has format {found}, which is too new. Upgrade async_rlhf.")
            for setting in ("journal_mode = WAL", "foreign_keys = ON", "secure_delete = ON"):
                db.execute(f"PRAGMA {setting}")
            if found < FORMAT:
                db.executescript(f"BEGIN; {''.join(_UPGRADES[found:])} PRAGMA user_version = {FORMAT}; COMMIT;")
            # If the journal was lost, or is an older copy, new ratings must not pass for trained ones.
            db.execute("UPDATE positions SET last_place = ?1 WHERE last_place < ?1", [trained_up_to])
        except BaseException:
            db.close()
            raise

    def close(self) -> None:
        self._db.close()

    def record(self, reply: ServedReply, digest: bytes | None = None, continues: bytes | None = None) -> None:
        """`digest` is of its chat with it, and `continues` that of the chat up to the reply before it."""
        arrays = reply.prompt_ids, reply.response_ids, reply.log_probs, reply.versions
        blobs = [array.astype(dtype).tobytes() for array, dtype in zip(arrays, _DTYPES, strict=True)]
        fields = reply.id, reply.choice, reply.temperature, reply.top_p, reply.truncated, *blobs
        with self._transaction(flush=False):
            row = self._db.execute(
                f"INSERT INTO replies (created, version, parent, digest, {_REPLY}) "
                f"VALUES (?, ?, (SELECT max(row) FROM replies WHERE digest = ?), ?{', ?' * len(fields)})",
                (time.time(), reply.version, continues, digest, *fields),
            ).lastrowid
            for image, start, end in reply.images:
                stored = image.digest, *image.size, image.file
                self._db.execute("INSERT OR IGNORE INTO images VALUES (?, ?, ?, ?)", stored)
                self._db.execute("INSERT INTO placed_images VALUES (?, ?, ?, ?)", (row, start, end, image.digest))
            self._add_to_totals(reply.version, 1, 0, 0)

    def rate(self, reply_id: str, choice: int, reward: float, conversation: bool) -> bool:
        """False if there is no such reply. A later rating replaces an earlier one, in its place."""
        with self._transaction(flush=True):
            found = self._db.execute(
                "SELECT row, version, place, reward, by_default FROM replies LEFT JOIN ratings ON reply = row "
                "WHERE id = ? AND choice = ? AND created >= ?",
                (reply_id, choice, self._oldest_time()),
            ).fetchone()
            if not found:
                return False
            row, version, place, earlier, by_default = found
            if place is None:
                self._add_rating(row, reward, conversation, by_default=False)
            else:
                change = "UPDATE ratings SET reward = ?, conversation = ?, by_default = 0 WHERE place = ?"
                self._db.execute(change, (reward, conversation, place))
            is_first = place is None or by_default
            self._add_to_totals(version, 0, is_first, reward if is_first else reward - earlier)
            return True

    def forget(self, reply_id: str) -> bool:
        """Delete all choices of a completion, and leave no trace of them in the files."""
        with self._transaction(flush=True):
            found = self._db.execute("DELETE FROM replies WHERE id = ?", [reply_id]).rowcount > 0
        if found:
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return found

    def ratings_after(self, place: int, limit: int) -> list[Rating]:
        query = "SELECT place, rated, version, temperature FROM ratings JOIN replies ON row = reply WHERE place > ?"
        return [Rating(*row) for row in self._db.execute(f"{query} ORDER BY place LIMIT ?", (place, limit))]

    def episodes(self, places: Sequence[int], most_turns: int) -> list[RatedEpisode]:
        """Without those that are gone by now. A conversation goes back to a reply that has a rating of its own."""
        rated = f"SELECT reward, conversation, parent, row, {_REPLY} FROM ratings JOIN replies ON row = reply"
        unrated = (
            f"SELECT parent, row, {_REPLY} FROM replies LEFT JOIN ratings ON reply = row "
            "WHERE row = ? AND place IS NULL"
        )
        episodes, image = [], functools.cache(self._image)
        for place in places:
            found = self._db.execute(f"{rated} WHERE place = ? AND created >= ?", (place, self._oldest_time()))
            for reward, conversation, *turn in found.fetchall():
                turns = [turn]
                while conversation and len(turns) < most_turns:
                    if not (earlier := self._db.execute(unrated, turns[-1][:1]).fetchone()):
                        break
                    turns.append(earlier)
                replies = [_reply(self._placed(row, image), *fields) for _, row, *fields in turns]
                episodes.append(RatedEpisode(place, reward, replies))
        return episodes

    def totals(self, versions: int) -> tuple[VersionTotals, list[VersionTotals]]:
        """Over all versions, as version -1, and for each of the newest."""
        whole = self._db.execute("SELECT -1, total(replies), total(ratings), total(rewards) FROM totals").fetchone()
        newest = self._db.execute("SELECT * FROM totals ORDER BY version DESC LIMIT ?", [versions]).fetchall()
        return VersionTotals(*whole), [VersionTotals(*row) for row in reversed(newest)]

    def expire(self) -> bool:
        """Remove some of the replies that are too old, or the oldest if the journal is too large. False if none was."""
        pages = self._value("PRAGMA page_count") - self._value("PRAGMA freelist_count")
        too_large = pages * self._value("PRAGMA page_size") > self._options.max_gib * 2**30
        oldest = self._db.execute("SELECT row, created FROM replies ORDER BY row LIMIT ?", [ROWS_AT_ONCE]).fetchall()
        if rows := [(row,) for row, created in oldest if too_large or created < self._oldest_time()]:
            with self._transaction(flush=False):
                self._db.executemany("DELETE FROM replies WHERE row = ?", rows)
        return bool(rows)

    def rate_unrated(self) -> bool:
        """Give some overdue replies the default reward. One that a user has answered gets that of its conversation."""
        if (reward := self._options.unrated_reward) is None:
            return False
        rows = self._db.execute(
            "SELECT row, created, EXISTS (SELECT 1 FROM ratings WHERE reply = own.row) "
            "OR EXISTS (SELECT 1 FROM replies WHERE parent = own.row) "
            "FROM replies AS own WHERE row > (SELECT last_swept_row FROM positions) ORDER BY row LIMIT ?",
            [ROWS_AT_ONCE],
        ).fetchall()
        if due := [(row, seen) for row, created, seen in rows if created < time.time() - self._options.unrated_after]:
            with self._transaction(flush=True):  # a checkpoint may count on these places
                for row in (row for row, seen in due if not seen):
                    self._add_rating(row, reward, True, by_default=True)
                self._db.execute("UPDATE positions SET last_swept_row = ?", due[-1][:1])
        return bool(due)

    def _placed(self, row: int, image: Callable[[bytes], Image]) -> Images:
        found = self._db.execute("SELECT digest, start, stop FROM placed_images WHERE reply = ? ORDER BY start", [row])
        return tuple(PlacedImage(image(digest), start, end) for digest, start, end in found.fetchall())

    def _image(self, digest: bytes) -> Image:
        query = "SELECT width, height, file FROM images WHERE digest = ?"
        width, height, file = self._db.execute(query, [digest]).fetchone()
        return Image(digest, (width, height), file)

    def _add_rating(self, row: int, reward: float, conversation: bool, *, by_default: bool) -> None:
        self._db.execute("UPDATE positions SET last_place = last_place + 1")
        fields = row, time.time(), reward, conversation, by_default
        self._db.execute("INSERT INTO ratings SELECT last_place, ?, ?, ?, ?, ? FROM positions", fields)

    def _add_to_totals(self, version: int, replies: int, ratings: int, rewards: float) -> None:
        self._db.execute(
            "INSERT INTO totals VALUES (?1, ?2, ?3, ?4) ON CONFLICT (version) "
            "DO UPDATE SET replies = replies + ?2, ratings = ratings + ?3, rewards = rewards + ?4",
            (version, replies, ratings, rewards),
        )

    def _oldest_time(self) -> float:
        return time.time() - self._options.max_age_days * 86400

    def _value(self, query: str) -> int:
        return self._db.execute(query).fetchone()[0]

    @contextlib.contextmanager
    def _transaction(self, *, flush: bool) -> Iterator[None]:
        self._db.execute(f"PRAGMA synchronous = {'FULL' if flush else 'NORMAL'}")
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield


def _reply(
    images: Images, reply_id: str, choice: int, temperature: float, top_p: float, truncated: int, *blobs: bytes
) -> ServedReply:
    prompt, response, log_probs, versions = map(np.frombuffer, blobs, _DTYPES)
    return ServedReply(
        reply_id, choice, temperature, top_p, bool(truncated), prompt, response, log_probs, versions, images
    )
