"""The endpoint that a run offers to outside traffic: one key, and a bound on the work behind it."""

import hmac
import os
from collections.abc import Callable
from typing import Protocol

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from async_rlhf.errors import OptionsError
from async_rlhf.live.feedback import Feedback, unknown_reply
from async_rlhf.serving.body import Bodies
from async_rlhf.serving.choice import Responder
from async_rlhf.serving.openai.app import json_response, key_of, openai_app
from async_rlhf.serving.openai.parameters import FeedbackParameters
from async_rlhf.serving.query import Refusal
from async_rlhf.tasks import in_thread

KEY_VARIABLE = "ASYNC_RLHF_API_KEY"
MAX_OPEN_REPLIES = 2048


class PublicPolicy(Responder, Protocol):
    feedback: Feedback | None  # in a live run

    @property
    def given_up(self) -> bool:
        """Whether no engine will answer again."""

    def health(self) -> dict[str, object]:
        """What is wrong with a policy that still answers. Anyone may read it."""

    async def metrics(self) -> bytes:
        """In Prometheus' text format."""


def read_key(given: str | None = None) -> str:
    key = os.environ.get(KEY_VARIABLE, "") if given is None else given
    if not (isinstance(key, str) and key.strip()):
        raise OptionsError(f"The endpoint needs a key. Set {KEY_VARIABLE}, or pass api_key= in Python.")
    if not (key.isascii() and key.strip().isprintable()):
        raise OptionsError("The endpoint's key must be printable ASCII, since clients send it in a header.")
    return key.strip()


def public_app(api_key: str, policy: Callable[[], PublicPolicy | None]) -> Starlette:
    """`policy` gives None while there is none to answer."""

    ratings = Bodies()

    def ready() -> PublicPolicy:
        if not (running := policy()):
            raise Refusal("The policy is not running.", status=503)
        return running

    def authorise(_: Request, key: str) -> PublicPolicy:
        if not hmac.compare_digest(key.encode(), api_key.encode()):
            raise Refusal("The API key is missing or wrong.", status=401, code="invalid_api_key")
        return ready()

    def journal(request: Request) -> Feedback:
        if not (found := authorise(request, key_of(request)).feedback):
            raise Refusal("This server records no replies. Start it with --live.enable.", status=404, code="not_found")
        return found

    async def health(_: Request) -> Response:
        if (running := ready()).given_up:
            raise Refusal("No serving engine is left.", status=503)
        return json_response({"status": "ok", **running.health()})  # a load balancer should keep it while it answers

    async def metrics(request: Request) -> Response:
        return Response(await authorise(request, key_of(request)).metrics(), media_type="text/plain; version=0.0.4")

    async def feedback(request: Request) -> Response:
        recording = journal(request)
        try:
            async with ratings.holding(request) as body:
                given = await in_thread(FeedbackParameters.read, body)
        except ClientDisconnect:
            return Response(status_code=400)
        will_train = await recording.rate(given.id, given.reward, given.index, given.conversation)
        rating = {"id": given.id, "index": given.index, "reward": given.reward}
        return json_response({"object": "feedback", **rating, "will_train": will_train})

    async def forget(request: Request) -> Response:
        if not await journal(request).forget(reply_id := request.path_params["id"]):
            raise unknown_reply()
        return json_response({"object": "chat.completion.deleted", "id": reply_id, "deleted": True})

    routes = [
        Route("/health", health),
        Route("/metrics", metrics),
        Route("/v1/feedback", feedback, methods=["POST"]),
        Route("/v1/chat/completions/{id}", forget, methods=["DELETE"]),
    ]
    return openai_app(authorise, max_open=MAX_OPEN_REPLIES, others=routes)
