"""Bulk data that stays with the workers while the driver passes it around."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from async_rlhf.errors import WorkerLostError

T = TypeVar("T")


class SamplesLostError(WorkerLostError):
    """Samples were lost with their node. The process that asked for them is healthy, and only a rollback helps."""


@dataclass(frozen=True, slots=True, eq=False)
class RemoteValue(Generic[T]):
    """A value for the workers: a reference into Ray's object store, a pickle from the driver, or the value itself."""

    ref: Any = None
    value: T | None = None
    pickled: bytes | None = None


def fetch(items: Sequence[RemoteValue[T]]) -> list[T]:
    """The objects themselves. It blocks, so it belongs in a worker's or a helper thread."""
    stored = iter(_get([item.ref for item in items if item.ref is not None]))
    values: list[Any] = [
        next(stored) if item.ref is not None else pickle.loads(item.pickled) if item.pickled else item.value
        for item in items
    ]
    return values


def _get(refs: list[Any]) -> list[Any]:
    if not refs:
        return []
    import ray

    try:
        return ray.get(refs)
    except ray.exceptions.ObjectLostError as error:
        raise SamplesLostError("Samples were lost with the node that held them.") from error
