"""uvicorn inside another program: it leaves the process's signals and logging alone, and half of its open files."""

import asyncio
import contextlib
import resource
import socket
import time
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from async_rlhf.errors import OptionsError
from async_rlhf.tasks import cancel, spawn

KEEP_ALIVE = 120  # seconds; longer than clients and proxies keep a connection, so that they never reuse a closed one
MAX_CONNECTIONS = 4096
PATIENCE = 1.0  # seconds that a client has for its next request's headers while others wait for a connection
_POLL = 0.05


def listen(host: str, port: int, options: str) -> socket.socket:
    """The socket of a command that serves, which also raises the process's limit of open files to suit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := 2 * MAX_CONNECTIONS):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard >= 0 else wanted, hard))
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise OptionsError(f"Cannot listen: {error}. Choose another {options}.") from None


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


class _HttpConnection(H11Protocol):
    """uvicorn's connection, without an access log, and able to tell whether its client keeps it waiting."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.access_log = False  # uvicorn's own switch would also silence an application's log if it runs on uvicorn
        self.waits_since = time.monotonic()

    @property
    def waits_for_client(self) -> bool:
        """Whether its client is yet to send a request's headers, or has stopped reading."""
        return not self.cycle or self.cycle.response_complete or self.flow.write_paused

    def on_response_complete(self) -> None:
        self.waits_since = time.monotonic()
        super().on_response_complete()

    def pause_writing(self) -> None:
        self.waits_since = time.monotonic()
        super().pause_writing()


class EmbeddedServer(uvicorn.Server):
    """An HTTP server that can run inside any process.

    `serve([socket])` runs until `should_exit` is set, and then gives open requests `grace` seconds. Blocking.

    It accepts connections itself, since asyncio would take them until the process has no file left. At the limit, a
    new one replaces the one that has waited longest for its client, or stays in the kernel's queue if all are busy.
    """

    def __init__(self, app: ASGIApp, *, grace: int, keep_alive: bool = True) -> None:
        config = uvicorn.Config(
            app,
            http=_HttpConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            proxy_headers=False,
            headers=[] if keep_alive else [("connection", "close")],
            timeout_keep_alive=KEEP_ALIVE,
            timeout_graceful_shutdown=grace,
        )
        config.load()
        super().__init__(config)
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._limit = min(MAX_CONNECTIONS, files // 2) if files >= 0 else MAX_CONNECTIONS
        self._accepting: set[asyncio.Task[None]] = set()
        self._opening: set[asyncio.Task[Any]] = set()

    def capture_signals(self) -> Any:
        return contextlib.nullcontext()

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            await super().serve(sockets)
        finally:
            await cancel(self._accepting)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        for listener in sockets or ():
            listener.setblocking(False)
            spawn(self._accepting, self._accept(listener))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await cancel(self._accepting)
        await asyncio.gather(*self._opening, return_exceptions=True)
        await super().shutdown(sockets)

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError:  # the client has gone, or something else has used up the files
                await asyncio.sleep(_POLL)
                continue
            try:
                await self._make_room()
            except BaseException:
                client.close()
                raise
            spawn(self._opening, loop.connect_accepted_socket(self._connection, client))

    def _connection(self) -> _HttpConnection:
        return _HttpConnection(config=self.config, server_state=self.server_state, app_state={})

    async def _make_room(self) -> None:
        connections: set[Any] = self.server_state.connections
        while len(connections) + len(self._opening) >= self._limit:
            if self._opening:  # these may be counted twice
                await asyncio.wait(self._opening)
                continue
            waiting = (each for each in connections if each.waits_for_client)
            oldest = min(waiting, key=lambda each: each.waits_since, default=None)
            if closes := oldest and time.monotonic() - oldest.waits_since >= PATIENCE:
                oldest.transport.abort()
            await asyncio.sleep(0 if closes else _POLL)
