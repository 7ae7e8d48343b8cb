"""How the two sides of a weight sync find each other."""

from dataclasses import dataclass
from typing import Literal

Transport = Literal["shared", "local", "broadcast", "ipc"]


@dataclass(frozen=True, slots=True)
class Link:
    """The address of one connection. Its members are numbered from 0: first the senders, then the readers."""

    host: str
    port: int
    transport: Transport
    senders: int  # the actor's first rank for "broadcast", and all of its ranks for "ipc"
    readers: int  # one per tensor-parallel rank of every engine
    timeout: float  # seconds that any one wait may take

    @property
    def size(self) -> int:
        return self.senders + self.readers


class LinkError(Exception):
    """A peer failed, vanished or fell silent. The driver never sees this error, only a checksum's `error`."""
