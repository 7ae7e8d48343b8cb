"""Opens a journal, and fills it with replies and ratings."""

import contextlib

import numpy as np

from async_rlhf.live.journal import Journal, ServedReply
from async_rlhf.live.links import Links
from async_rlhf.options.running import LiveOptions


def reply(name, tokens=4):
    ids = np.arange(tokens, dtype=np.int32)
    return ServedReply(name, 0, 1.0, 1.0, False, ids, ids, {"log_probs": ids.astype(np.float32), "versions": ids * 0})


def opened(folder, vocabulary=(), **options):
    return contextlib.closing(Journal(folder / "journal", LiveOptions(**options), dict(vocabulary)))


def record(journal, *replies):
    journal.record((each, Links()) for each in replies)


def rate(journal, name, reward=1):
    return journal.rate(name, 0, reward, True, lambda version: False)
