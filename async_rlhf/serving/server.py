"""uvicorn as a guest: it leaves the process's signals and logging alone."""

import contextlib
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

KEEP_ALIVE = 120  # seconds; longer than clients and proxies keep a connection, so that they never reuse a closed one


class _WithoutAccessLog(H11Protocol):
    """uvicorn's own switch would also silence the access log of a host that runs on uvicorn."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.access_log = False


class GuestServer(uvicorn.Server):
    """`serve([socket])` runs until `should_exit` is set, and then gives open requests `grace` seconds. Blocking."""

    def __init__(self, app: ASGIApp, *, grace: int, keep_alive: bool = True) -> None:
        config = uvicorn.Config(
            app,
            http=_WithoutAccessLog,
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

    def capture_signals(self) -> Any:
        return contextlib.nullcontext()
