"""The endpoint that a run offers to outside traffic: one key, and a bound on the work behind it."""

import hmac
import os
from collections.abc import Callable

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from async_rlhf.errors import OptionsError
from async_rlhf.serving.app import json_response, openai_app
from async_rlhf.serving.choice import Policy
from async_rlhf.serving.query import Refusal

KEY_VARIABLE = "ASYNC_RLHF_API_KEY"
MAX_OPEN_REPLIES = 2048


def read_key(given: str | None = None) -> str:
    key = os.environ.get(KEY_VARIABLE, "") if given is None else given
    if not (isinstance(key, str) and key.strip()):
        raise OptionsError(f"The endpoint needs a key. Set {KEY_VARIABLE}, or pass api_key= in Python.")
    if not (key.isascii() and key.strip().isprintable()):
        raise OptionsError("The endpoint's key must be printable ASCII, since clients send it in a header.")
    return key.strip()


def public_app(api_key: str, policy: Callable[[], Policy | None]) -> Starlette:
    """`policy` gives None while there is none to answer."""

    def ready() -> Policy:
        if not (running := policy()):
            raise Refusal("The policy is not running.", status=503)
        return running

    def authorise(_: Request, key: str) -> Policy:
        if not hmac.compare_digest(key.encode(), api_key.encode()):
            raise Refusal("The API key is missing or wrong.", status=401, code="invalid_api_key")
        return ready()

    async def health(_: Request) -> Response:
        ready()
        return json_response({"status": "ok"})

    return openai_app(authorise, max_open=MAX_OPEN_REPLIES, others=[Route("/health", health)])
