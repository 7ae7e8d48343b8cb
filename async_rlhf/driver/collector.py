"""Keeps full garbage collections short while a run is open.

Each would walk the 400,000 objects that importing torch and transformers has made, and stall the host's loop for a
quarter of a second. Frozen objects are still freed by their reference counts. Only their cycles wait for the thaw.
"""

import contextlib
import gc
import threading
from collections.abc import Iterator

HOSTS_OWN = 1000  # more frozen objects than this were frozen by the host; Python 3.12 starts with a few hundred

_lock = threading.Lock()
_runs = 0


@contextlib.contextmanager
def frozen_heap() -> Iterator[None]:
    """A host that freezes its heap itself is left alone."""
    global _runs
    with _lock:
        if ours := bool(_runs) or gc.get_freeze_count() < HOSTS_OWN:
            if not _runs:
                gc.freeze()
            _runs += 1
    try:
        yield
    finally:
        with _lock:
            _runs -= ours
            if ours and not _runs:
                gc.unfreeze()
