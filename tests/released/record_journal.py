"""Records a small journal with the `Journal` class of formats 1 and 2, from a checkout of such a release.

`PYTHONPATH=CHECKOUT python record_journal.py PATH` writes it. The imports are those of that release. Never change an
earlier recording.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from async_rlhf.serving.journal import FORMAT, Journal, ServedReply

from async_rlhf import types
from async_rlhf.options.live import LiveOptions


def reply(name, version):
    ids = np.arange(10, 14, dtype=np.int32)
    return ServedReply(name, 1, 0.5, 0.75, True, ids, ids + 10, -ids.astype(np.float32), np.full(4, version))


if __name__ == "__main__":
    journal = Journal(Path(sys.argv[1]), LiveOptions(unrated_reward=-1, unrated_after=1e-9))
    second = reply("second", 1)
    if FORMAT > 1:
        second = replace(second, images=(types.PlacedImage(types.Image(b"digest", (3, 2), b"a file"), 1, 3),))
    journal.record(reply("first", 0), b"a")
    journal.record(second, b"b", b"a")
    journal.record(reply("unrated", 1))
    journal.record(reply("forgotten", 1))
    journal.rate("second", 1, 2.0, True)
    journal.rate("forgotten", 1, 4.0, True)
    journal.rate_unrated()
    journal.forget("forgotten")
    journal.close()
