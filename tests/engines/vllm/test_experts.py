"""Routing replay with real vLLM. Only its V2 runner reports experts, so Triton's interpreter runs that on the CPU."""

import asyncio
import os
from dataclasses import replace

import numpy as np
import pytest

from async_rlhf.types import TokenSequence, Trajectory
from testkit import routing
from tests.engines.rig import LONG_PROMPT, Rig, inspecting_models_here, make_config, request

pytestmark = pytest.mark.vllm

AS_TRITON_FOR_CPUS = "from triton.backends import backends\nbackends['cpu'] = backends['nvidia']\n"


def sequences(asked, completions):
    return [TokenSequence.of_reply(asked.prompt_ids, each.token_ids, each.arrays) for each in completions]


def agreement(actor, sequence, span=slice(None)):
    """The share of these tokens for which the actor would choose as vLLM did. The first layer is dense."""
    own = routing.own_routing(actor.network.model, sequence.content[:-1])
    return (np.sort(routing.reported(sequence)[:, 1:]) == np.sort(own)).all(axis=(1, 2))[span].mean()


async def test_the_actor_takes_vllms_experts_through_cached_prefixes_stops_and_syncs(tmp_path, monkeypatch):
    sizes = {"hidden_size": 128, "num_experts": 32, "num_experts_per_tok": 2, "norm_topk_prob": True}
    path = routing.save(tmp_path / "model", mlp_only_layers=[0], **sizes)
    config = make_config(path, "vllm", **{"cluster.cpu_dtype": "bf16", "data.max_len": 256})
    (tmp_path / "sitecustomize.py").write_text(AS_TRITON_FOR_CPUS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    inspecting_models_here(config)  # which imports vLLM
    monkeypatch.setattr("vllm.config.vllm.HAS_TRITON", True)
    rig = await Rig.start(config)
    try:
        asked = request(LONG_PROMPT, seeds=range(8), max_new_tokens=16, routed=True, ignore_eos=True)
        sampled = sequences(asked, await rig.engine.generate(asked))
        with routing.watching(rig.actor.network.model) as forwards:
            replayed = [rig.actor.forward([Trajectory([each])])[0] for each in sampled]
        for computed, each in zip(forwards, sampled, strict=True):
            np.testing.assert_array_equal(computed, routing.reported(each)[:, 1:])
        alone = rig.actor.forward([Trajectory([replace(each, arrays={})]) for each in sampled])
        gaps = [
            np.abs(np.stack(own) - [each.arrays["log_probs"] for each in sampled]).mean() for own in (replayed, alone)
        ]
        assert gaps[0] < 0.8 * gaps[1] and agreement(rig.actor, sampled[-1]) > 0.7

        # The prompt's first block is cached now, and a stop string ends the request from our side.
        stopped = replace(request(LONG_PROMPT, [1], 40, routed=True, stop=tuple("abcdefghij")), known_experts=100)
        [reply] = sequences(stopped, await rig.engine.generate(stopped))
        assert reply.actions < 40 and (routing.reported(reply)[:100] == -1).all()
        np.testing.assert_array_equal(routing.reported(reply)[100:128], routing.reported(sampled[0])[100:128])

        rig.update()
        begun = asyncio.Event()
        long = request(LONG_PROMPT, [1], 24, routed=True, ignore_eos=True)
        flight = asyncio.create_task(rig.engine.generate(replace(long, listener=lambda _: begun.set())))
        await begun.wait()
        await rig.sync()
        [reply] = sequences(long, await flight)
        old = np.count_nonzero(reply.arrays["versions"] == 0)
        np.testing.assert_array_equal(routing.reported(reply)[:128], routing.reported(sampled[0])[:128])
        assert 0 < old < 24 and agreement(rig.actor, reply, slice(128)) < 0.4 < agreement(
            rig.actor, reply, slice(139 + old, None)
        )
    finally:
        await rig.close()
