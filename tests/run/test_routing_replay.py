"""Whole runs of a mixture of experts in bf16, where rounding alone sends tokens to other experts."""

import asyncio

import numpy as np
import pytest

from async_rlhf import train
from async_rlhf.engines.local import decoder
from async_rlhf.engines.local.runners import PlainRunner
from async_rlhf.models.compute.decoders import Decoder
from async_rlhf.models.compute.pack import Pack
from async_rlhf.roles.engine_access import EngineAccess
from async_rlhf.routing import CONTEXT
from testkit import routing, runs

BF16 = {"cluster.cpu_dtype": "bf16", "rollout.max_new_tokens": 24, "train.max_steps": 1}
ON_A_GPU = {
    "cluster.device": "cuda",
    "rollout.engine": "transformers",
    "rollout.n_samples_per_prompt": 8,
    "rollout.max_new_tokens": 32,
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return routing.save(tmp_path_factory.mktemp("moe"), num_experts=64, num_experts_per_tok=2, norm_topk_prob=True)


@pytest.fixture
def replayed(monkeypatch):
    """The rows that the actor and the reference have computed. Each is checked at the inputs of the experts."""
    forward, seen = Decoder._forward, []

    def checking(network, rows, wanted):
        with routing.watching(network.model) as forwards:
            output = forward(network, rows, wanted)
        for row, indices in zip(rows, Pack(rows, "cpu").indices, strict=True):
            if network.replay:
                np.testing.assert_array_equal(forwards[0][indices], row.routing.whole())
                seen.append(row)
        return output

    monkeypatch.setattr(Decoder, "_forward", checking)
    return seen


async def first_step(configure, path, options):
    config = configure(BF16 | {"actor.model_name_or_path": path} | options, str(len(options)))
    await train(config, prompts=runs.prompts(4), reward=runs.letters)
    return runs.lines(config, "metrics")[0]


@pytest.mark.parametrize("gpu", [pytest.param(False, id="cpu"), pytest.param(True, id="gpu", marks=pytest.mark.gpu)])
async def test_every_token_takes_its_samplers_experts_and_the_gap_falls(
    configure, path, replayed, tmp_path, monkeypatch, gpu
):
    if gpu:  # the fast runner has the actor's kernels there, and rounds alike. This one has others, as vLLM does
        path = routing.save(tmp_path / "model", **routing.MID_SIZED)
        monkeypatch.setattr(
            decoder, "choose_runner", lambda model, device, *_: PlainRunner(model, device.torch, None, cached=True)
        )
    options = ON_A_GPU if gpu else {}
    on = await first_step(configure, path, options)
    off = await first_step(configure, path, options | {"actor.no_routing_replay": True})
    assert len(replayed) >= 2 * 16 and len({id(row.arrays[CONTEXT][0]) for row in replayed}) == 4
    assert on["reward"] == off["reward"] and on["kl"] == pytest.approx(0, abs=1e-3)
    assert on["rerouted_tokens"] > 0 and "rerouted_tokens" not in off
    assert on["logprob_gap"] < 0.9 * off["logprob_gap"]


@pytest.mark.gpu
async def test_steps_in_a_cuda_graph_report_their_experts(configure, path, replayed):
    metrics = await first_step(configure, path, ON_A_GPU)
    # Another step's or another row's experts would nearly all count as rerouted.
    assert len(replayed) >= 2 * 32 and metrics["rerouted_tokens"] < 0.1 and metrics["logprob_gap"] < 0.01


async def in_turns(episode):
    for _ in range(3):
        reply = await episode.generate()
        await episode.observe("and then?")
    return float(reply.token_ids[0])


async def through_the_endpoint(episode):
    """It asks twice at once, goes on from both replies, and has a greedy turn in between."""
    import openai

    async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:

        async def answered(messages, **options):
            completion = await client.chat.completions.create(model="policy", messages=messages, **options)
            reply = {"role": "assistant", "content": completion.choices[0].message.content}
            return [*messages, reply, {"role": "user", "content": "so?"}]

        chats = await asyncio.gather(*(answered([{"role": "user", "content": "q"}]) for _ in range(2)))
        await answered(await answered(chats[0], temperature=0))
        return float(sum((await answered(chats[1]))[1]["content"].encode()))


@pytest.mark.parametrize("agent", [in_turns, pytest.param(through_the_endpoint, marks=pytest.mark.slow)])
async def test_an_agents_tokens_all_have_their_experts_and_each_is_sent_once(
    configure, path, replayed, monkeypatch, agent
):
    if agent is through_the_endpoint:
        pytest.importorskip("openai")
    complete, sent = EngineAccess.complete, []

    async def noting(access, request, *args, **kwargs):
        [reply] = replies = await complete(access, request, *args, **kwargs)
        sent.append(len(reply.arrays[CONTEXT][0] or b"") // (3 * 2))
        return replies

    monkeypatch.setattr(EngineAccess, "complete", noting)
    options = {"actor.model_name_or_path": path, "data.max_len": 200, "agent.max_turns": 5, "rollout.batch_size": 1}
    await train(config := configure(options), prompts=runs.prompts(1), agent=agent)
    [metrics] = runs.lines(config, "metrics")
    # In float32 the router's own choice is the sampler's, so an entry in the wrong place would count as rerouted.
    assert len(replayed) >= 8 and metrics["rerouted_tokens"] == 0 and metrics["logprob_gap"] < 1e-4
    assert max(sent) < 30 < max(map(len, replayed))
