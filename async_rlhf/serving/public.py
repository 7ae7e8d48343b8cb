"""The endpoint that a run offers to outside traffic: one key, and a bound on the work behind it."""

import hmac
import os
from collections.abc import Callable, Sequence

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from async_rlhf.errors import OptionsError
from async_rlhf.serving.openai.app import json_response, key_of, openai_app
from async_rlhf.serving.query import Refusal
from async_rlhf.serving.responder import PolicyResponder

KEY_VARIABLE = "ASYNC_RLHF_API_KEY"
MAX_OPEN_REPLIES = 2048
FEEDBACK_PATH, REPLY_PATH = "/v1/feedback", "/v1/chat/completions/{id}"


def read_key(given: str | None = None) -> str:
    key = os.environ.get(KEY_VARIABLE, "") if given is None else given
    if not (isinstance(key, str) and key.strip()):
        raise OptionsError(f"The endpoint needs a key. Set {KEY_VARIABLE}, or pass api_key= in Python.")
    if not (key.isascii() and key.strip().isprintable()):
        raise OptionsError("The endpoint's key must be printable ASCII, since clients send it in a header.")
    return key.strip()


def public_app(
    api_key: str, responder: Callable[[], PolicyResponder | None], routes: Sequence[Route] = ()
) -> Starlette:
    """`responder` gives None while nothing can answer. The further `routes` need the key, and a responder."""

    def ready() -> PolicyResponder:
        if not (running := responder()):
            raise Refusal("The policy is not running.", status=503)
        return running

    def authorise(_: Request, key: str) -> PolicyResponder:
        if not hmac.compare_digest(key.encode(), api_key.encode()):
            raise Refusal("The API key is missing or wrong.", status=401, code="invalid_api_key")
        return ready()

    def guarded(route: Route) -> Route:
        async def endpoint(request: Request) -> Response:
            authorise(request, key_of(request))
            return await route.endpoint(request)

        return Route(route.path, endpoint, methods=route.methods)

    async def health(_: Request) -> Response:
        if (running := ready()).failure():
            raise Refusal("No serving engine is left.", status=503)
        return json_response({"status": "ok", **running.health()})  # a load balancer should keep it while it answers

    async def metrics(_: Request) -> Response:
        return Response(await ready().metrics(), media_type="text/plain; version=0.0.4")

    async def not_recorded(_: Request) -> Response:
        raise Refusal("This server records no replies. Start it with --live.enable.", status=404, code="not_found")

    private = [  # the first route that matches answers
        Route("/metrics", metrics),
        *routes,
        Route(FEEDBACK_PATH, not_recorded, methods=["POST"]),
        Route(REPLY_PATH, not_recorded, methods=["DELETE"]),
    ]
    return openai_app(authorise, max_open=MAX_OPEN_REPLIES, others=[Route("/health", health), *map(guarded, private)])
