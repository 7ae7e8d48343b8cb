"""The example judge, against a server that speaks OpenAI's API and prefers the longer reply."""

import json
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from async_rlhf import RewardError, train
from testkit import runs

JUDGE = Path(__file__).parents[3] / "scripts/examples/ranking_judge.py"


@pytest.fixture
async def requests(monkeypatch):
    seen = []

    async def complete(request):
        seen.append(request.headers["Authorization"])
        body = await request.json()
        question = json.loads(body["messages"][-1]["content"])
        replies = question["replies"]
        ranking = sorted(map(int, replies), key=lambda number: (len(replies[str(number)]), replies[str(number)]))[::-1]
        content = json.dumps({"ranking": [1] * len(ranking) if question["task"] == "confusing" else ranking})
        return web.json_response({"choices": [{"message": {"role": "assistant", "content": content}}]})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    async with TestServer(app, host="127.0.0.1") as server:
        for name, value in {"URL": str(server.make_url("/v1")), "MODEL": "judge", "API_KEY": "key"}.items():
            monkeypatch.setenv(f"JUDGE_{name}", value)
        yield seen


async def test_ranks_in_training_and_wins_in_evaluation(requests, configure):
    config = configure({"reward.remote_url": str(JUDGE), "reward.workers": 1, "data.label_key": "label"})
    held_out = [{"input": "easy", "label": ""}, {"input": "hard", "label": "x" * 200}]
    await train(config, prompts=[{"input": "q", "label": ""}], eval_prompts=held_out)
    samples = sorted(runs.lines(config, "samples"), key=lambda sample: (len(sample["response"]), sample["response"]))
    assert [sample["reward"] for sample in samples] == pytest.approx([0, 1 / 3, 2 / 3, 1])
    for sample in runs.lines(config, "eval_samples"):
        assert sample["reward"] == (0 if sample["prompt"] == "hard" else 1 if sample["response"] else 0.5)
    assert requests == ["Bearer key"] * 5


async def test_an_answer_that_is_no_ranking_is_no_score(requests, configure):
    with pytest.raises(RewardError, match="must list each of 1 to 4 once"):
        await train(configure({"reward.remote_url": str(JUDGE), "reward.workers": 1}), prompts=["confusing"])
