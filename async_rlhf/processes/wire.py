"""The format of the messages between the driver and a child: each is a pickle behind its length."""

import contextlib
import pickle
import struct
from typing import Any, BinaryIO

HEADER = struct.Struct("!Q")


def pack(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


def read_message(incoming: BinaryIO) -> Any:
    """Wait for the next message. Raises EOFError if the other side has closed the connection."""
    (size,) = HEADER.unpack(_read(incoming, HEADER.size))
    return pickle.loads(_read(incoming, size))


def _read(incoming: BinaryIO, size: int) -> bytes:
    with contextlib.suppress(ConnectionError):
        if len(data := incoming.read(size)) == size:
            return data
    raise EOFError
