"""One HTTP/1.1 connection that stays open between requests.

A step makes thousands of small requests on the driver's loop. httpx's layers would cost several times the CPU of its
parser, h11, so that is used directly.
"""

import asyncio
import ssl
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import h11

CONNECT_TIMEOUT = 10.0
LONGEST_IDLE = 4.0  # many servers hang up after 5 s, and a firewall may forget a connection without a word
MAX_ANSWER_BYTES = 2**22
ERRORS = (OSError, h11.ProtocolError)  # all that the network or the server can cause


@dataclass(frozen=True, slots=True)
class Answer:
    status: int
    headers: dict[bytes, bytes]  # by lower-case name
    content: bytes  # read only until it exceeds MAX_ANSWER_BYTES


class Connection:
    """Carries one request at a time, and connects again whenever it must."""

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None) -> None:
        self._host = host
        self._port = port
        self._tls = tls
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._parser = h11.Connection(h11.CLIENT)
        self._last_used = 0.0

    async def post(self, target: bytes, headers: Sequence[tuple[bytes, bytes]], body: bytes) -> Answer:
        if self._streams is None or self._stale(*self._streams):
            self.close()
            self._streams = await self._connect()
            self._parser = h11.Connection(h11.CLIENT)
        (reader, writer), parser = self._streams, self._parser
        try:
            head = h11.Request(
                method=b"POST", target=target, headers=[*headers, (b"content-length", b"%d" % len(body))]
            )
            writer.write(parser.send(head) + parser.send(h11.Data(body)) + parser.send(h11.EndOfMessage()))
            return await self._receive(reader)
        finally:
            if parser.our_state is parser.their_state is h11.DONE and not parser.trailing_data[0]:
                parser.start_next_cycle()
                self._last_used = time.monotonic()
            else:  # or the next request could get what remains of this one's answer
                self.close()

    def close(self) -> None:
        if self._streams:
            self._streams[1].transport.abort()
            self._streams = None

    def _stale(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        return reader.at_eof() or writer.is_closing() or time.monotonic() - self._last_used > LONGEST_IDLE

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        # A host's IPv6 address may never answer. uvloop cannot try the next one meanwhile.
        standard = isinstance(asyncio.get_running_loop(), asyncio.BaseEventLoop)
        options: dict[str, Any] = {"happy_eyeballs_delay": 0.25} if standard else {}
        async with asyncio.timeout(CONNECT_TIMEOUT):
            return await asyncio.open_connection(self._host, self._port, ssl=self._tls, **options)

    async def _receive(self, reader: asyncio.StreamReader) -> Answer:
        status, headers, content = 0, {}, bytearray()
        while len(content) <= MAX_ANSWER_BYTES:
            event = self._parser.next_event()
            if event is h11.NEED_DATA:
                data = await reader.read(2**16)
                if not data and not status:
                    raise ConnectionResetError("The server hung up without an answer.")
                self._parser.receive_data(data)
            elif type(event) is h11.Response:
                status, headers = event.status_code, dict(event.headers)
            elif type(event) is h11.Data:
                content += event.data
            elif type(event) is h11.EndOfMessage:
                break
        return Answer(status, headers, bytes(content))
