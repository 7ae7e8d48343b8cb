"""The HTTP routes that a live run adds to its endpoint: rating a reply, and forgetting one."""

from collections.abc import Callable

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from async_rlhf.live.feedback import Feedback, unknown_reply
from async_rlhf.serving.body import Bodies
from async_rlhf.serving.openai.app import json_response
from async_rlhf.serving.openai.parameters import FeedbackParameters
from async_rlhf.serving.public import FEEDBACK_PATH, REPLY_PATH
from async_rlhf.tasks import in_thread


def feedback_routes(feedback: Callable[[], Feedback]) -> list[Route]:
    """The routes for `public_app`, which checks the key. Each request calls `feedback`, which may not exist yet."""
    bodies = Bodies()

    async def rate(request: Request) -> Response:
        recording = feedback()
        try:
            async with bodies.holding(request) as body:
                given = await in_thread(FeedbackParameters.read, body)
        except ClientDisconnect:
            return Response(status_code=400)
        will_train = await recording.rate(given.id, given.reward, given.index, given.conversation)
        rating = {"id": given.id, "index": given.index, "reward": given.reward}
        return json_response({"object": "feedback", **rating, "will_train": will_train})

    async def forget(request: Request) -> Response:
        if not await feedback().forget(reply_id := request.path_params["id"]):
            raise unknown_reply()
        return json_response({"object": "chat.completion.deleted", "id": reply_id, "deleted": True})

    return [Route(FEEDBACK_PATH, rate, methods=["POST"]), Route(REPLY_PATH, forget, methods=["DELETE"])]
