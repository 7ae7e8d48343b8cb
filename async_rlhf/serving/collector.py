"""Keeps Python's full garbage collections from stalling the application's loop. A process's runs share the settings."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator

APPLICATIONS_OWN = 1000  # more frozen objects than this are its doing; Python 3.12 starts with a few hundred
RARER = 100


class SharedSetting:
    """A setting of the process that several runs may want at once.

    The first user applies it, and the last one to leave undoes that.
    """

    def __init__(self, apply: Callable[[], Iterator[None]]) -> None:
        self._apply = contextlib.contextmanager(apply)
        self._undo = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._apply())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


@SharedSetting
def frozen_heap() -> Iterator[None]:
    """Hide the objects that exist by now from the collector.

    A full collection would walk the 400,000 objects of torch and transformers, for a quarter of a second.

    Frozen objects are still freed by their reference counts. An application that freezes its heap is left alone.
    """
    if ours := gc.get_freeze_count() < APPLICATIONS_OWN:
        gc.freeze()
    yield
    if ours:
        gc.unfreeze()


@SharedSetting
def rare_full_collections() -> Iterator[None]:
    """Make full collections rarer.

    While thousands of callers wait, each would walk all of their tasks, and find none to free.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, old * RARER)
    yield
    if gc.get_threshold() == (young, middle, old * RARER):  # unless the application has set its own meanwhile
        gc.set_threshold(young, middle, old)
