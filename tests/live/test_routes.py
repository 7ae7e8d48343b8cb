"""Feedback, deletion and metrics over a real socket, with OpenAI's client."""

import httpx
import openai
import pytest

from async_rlhf import Trainer, WorkerError
from testkit import runs
from testkit.servers import KEY, listening
from tests.live.support import AUTHORISED, figures, step, trained
from tests.serving.support import user


async def test_replies_of_every_route_can_be_rated_forgotten_and_counted(configure):
    config = configure({"rollout.batch_size": 5})
    trainer = Trainer(config)
    async with (
        listening(trainer.asgi(api_key=KEY)) as address,
        trainer,
        openai.AsyncOpenAI(base_url=f"{address}/v1", api_key=KEY) as client,
        httpx.AsyncClient(base_url=address, headers=AUTHORISED) as http,
    ):

        async def rate(reply_id, reward=1, **more):
            return (await http.post("/v1/feedback", json={"id": reply_id, "reward": reward, **more})).status_code

        def chat(**options):
            return client.chat.completions.create(model="m", messages=[user("hi")], **options)

        tokens = {"extra_body": {"return_token_ids": True}}
        several = await client.completions.create(model="m", prompt=["a", "b"], n=2, **tokens)
        *_, streamed = [chunk async for chunk in await chat(stream=True)]
        whole, unstored, deleted = await chat(), await chat(store=False), await chat()
        *_, own = [chunk async for chunk in trainer.stream("q")]
        stream = trainer.stream("q", max_new_tokens=100, seed=0)
        stopped = await anext(stream)
        await stream.aclose()

        assert (await client.chat.completions.delete(deleted.id)).deleted
        with pytest.raises(openai.NotFoundError):
            await client.chat.completions.delete(deleted.id)
        assert [await rate(each) for each in (unstored.id, deleted.id, "unknown")] == [404] * 3
        assert await rate(several.id, index=4) == 404
        assert [await rate(whole.id, bad) for bad in ("good", None, [1], 1e9)] == [400] * 4
        assert (await http.post("/v1/feedback", content='{"id": "x", "reward": NaN}')).status_code == 400
        for method, path in (("POST", "/v1/feedback"), ("GET", "/metrics"), ("DELETE", "/v1/chat/completions/x")):
            assert (await http.request(method, path, headers={"authorization": "Bearer no"})).status_code == 401

        assert await rate(several.id, 0.5, index=3) == await rate(streamed.id, False) == await rate(whole.id) == 200
        assert await rate(own.id) == await rate(stopped.id, 0) == 200
        await step(trainer)
        answers = [await http.post("/v1/feedback", json={"id": own.id, "reward": reward}) for reward in (0, 1)]
        assert [answer.json()["will_train"] for answer in answers] == [False, True]
        found = figures((await http.get("/metrics")).text)

    assert trained(config) == [several.id, streamed.id, whole.id, own.id, stopped.id]
    first, *_, last = runs.lines(config, "samples")
    assert (first["sample"], first["response_ids"]) == (3, several.choices[3].token_ids)
    assert last["response_ids"] == stopped.token_ids
    assert (found["replies_total", "0"], found["ratings_total", "0"], found["mean_rating", "0"]) == (9, 5, 0.5)
    assert found["requests_total", "answered"] == found["request_seconds_count",] >= 9
    assert found["served_version",] == 1 and found["share_rated",] == pytest.approx(5 / 9)


async def test_a_run_that_is_not_live_has_metrics_and_says_why_it_takes_no_feedback(configure):
    config = configure({"live.enable": False, "algo.advantage.estimator": "reinforce"})
    trainer = Trainer(config, prompts=["q"], reward=runs.letters)
    async with listening(trainer.asgi(api_key=KEY)) as address, trainer, httpx.AsyncClient(headers=AUTHORISED) as http:
        [reply] = await trainer.generate(["q"])
        assert "--live.enable" in (await http.post(f"{address}/v1/feedback", json={"id": reply.id, "reward": 1})).text
        assert figures((await http.get(f"{address}/metrics")).text)["requests_total", "answered"] == 1


async def test_a_service_whose_engines_are_given_up_says_so_and_still_takes_feedback(configure, caplog):
    async with Trainer(configure({"cluster.max_restarts": 0})) as trainer:
        [reply] = await trainer.generate(["q"])
        [engine] = trainer._service.engines.ready
        await engine.workers.stop("It was killed.")
        with pytest.raises(WorkerError, match="max_restarts"):
            await trainer.generate(["q"])
        await trainer.feedback(reply.id, 1)
        transport = httpx.ASGITransport(trainer.asgi(api_key="key"))
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            assert (await client.get("/health")).status_code == 503
    assert "No serving engine is left" in caplog.text
