"""An ASGI app on a free port of loopback."""

import asyncio
import contextlib
import socket

from async_rlhf.serving.server import EmbeddedServer

KEY = "a-key"


@contextlib.asynccontextmanager
async def listening(app):
    server = EmbeddedServer(app, grace=1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield address
        finally:
            server.should_exit = True
            await serving
