"""What each side of a weight sync says about it, and the driver's check that they agree."""

from collections.abc import Sequence
from dataclasses import dataclass

from async_rlhf.errors import WorkerError, WorkerLostError


@dataclass(frozen=True, slots=True)
class WeightChecksum:
    """A digest of the weights that were sent or loaded. It is empty if the engine shares the actor's model."""

    version: int
    names: tuple[str, ...] = ()  # sorted
    digest: str = ""
    error: str | None = None  # the transfer broke off because of a peer


def confirm(sent: WeightChecksum, received: Sequence[WeightChecksum]) -> None:
    """Raise unless every engine holds exactly what the actor's first rank sent."""
    for checksum in (sent, *received):
        if checksum.error:
            raise WorkerLostError(f"The weight sync of version {sent.version} broke off: {checksum.error}")
    if not received:
        raise WorkerError(f"No engine confirmed the weights of version {sent.version}.")
    for index, checksum in enumerate(received):
        if fault := _difference(sent, checksum):
            raise WorkerError(f"The weight sync of version {sent.version} failed: engine {index} {fault}.")


def listing(names: Sequence[str]) -> str:
    """A few of the names, for a message."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _difference(sent: WeightChecksum, loaded: WeightChecksum) -> str | None:
    if loaded.version != sent.version:
        return f"holds version {loaded.version}"
    if missing := sorted(set(sent.names) - set(loaded.names)):
        return f"did not load {listing(missing)}"
    if extra := sorted(set(loaded.names) - set(sent.names)):
        return f"loaded {listing(extra)}, which the actor did not send"
    if loaded.digest != sent.digest:
        return f"loaded other values than the actor sent (checksum {loaded.digest}, expected {sent.digest})"
    return None
