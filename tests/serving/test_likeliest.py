"""The likeliest tokens and the masks: what clients are shown, and what reaches the loss by each route."""

import asyncio
import contextlib
import sqlite3
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

from async_rlhf import OptionsError, Trainer, train
from async_rlhf.algorithms.actions import ActionLayout
from async_rlhf.engines.local import scheduler
from async_rlhf.live import feedback
from async_rlhf.serving.completions import api
from async_rlhf.text.decoding import decode_after
from async_rlhf.token_arrays import read
from testkit import runs
from testkit.servers import KEY, listening
from tests.serving.support import client_of, user

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's, for Completions
RUN = {"rollout.top_k": 6, "algo.score_centering": 3, "rollout.batch_size": 2, "algo.kl.init_coef": 0}
LIVE = RUN | {"live.enable": True, "rollout.n_samples_per_prompt": 1, "algo.advantage.estimator": "reinforce"}
EXECUTOR = """
class AgentExecutor:
    async def execute(self, prompt, label, sampling_params, max_length, hf_tokenizer, llm_engine):
        sampling_params.top_k, sampling_params.top_p, sampling_params.logprobs = 9, 0.5, 4
        ids = hf_tokenizer.encode(prompt)
        [reply] = (await llm_engine.generate(ids, sampling_params)).outputs
        for token, entry in zip(reply.token_ids, reply.logprobs, strict=True):
            top = sorted((each for each in entry.values() if each.rank), key=lambda each: each.rank)
            assert next(iter(entry)) == token and [each.rank for each in top] == [1, 2, 3, 4]
            assert top[0].logprob > top[3].logprob and entry[token].decoded_token == hf_tokenizer.decode([token])
        end = len(ids) + max(len(reply.token_ids) - 1, 1)
        return {"observation_tokens": ids + reply.token_ids, "action_ranges": [(len(ids), end)], "reward": end % 3}
"""


@pytest.fixture(scope="module")
def plain(tool_model):
    """The log-probs that each of a reply's tokens was drawn from, by transformers alone."""
    model = AutoModelForCausalLM.from_pretrained(tool_model)

    @torch.no_grad()
    def log_probs(prompt, reply, top_k=0, top_p=1.0, temperature=1.0):
        logits = model(torch.tensor([[*prompt, *reply]])).logits[0, len(prompt) - 1 : -1] / temperature
        return TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 10**6)(None, logits)).log_softmax(-1)

    return log_probs


@pytest.fixture
def trained(monkeypatch):
    """The sequences that reach the loss."""
    sequences, start = {}, ActionLayout.__init__

    def noting(self, batch, *others):
        sequences.update(dict.fromkeys(each for experience in batch for each in experience.trajectory.sequences))
        start(self, batch, *others)

    monkeypatch.setattr(ActionLayout, "__init__", noting)
    return sequences


def check_trained(sequences, plain):
    """Returns the values of top-k that they were sampled with."""
    top_ks = set()
    for sequence in sequences:
        arrays = sequence.arrays
        assert not [name for name in arrays if "listed" in name]
        top_k, top_p = int(arrays.get("top_ks", [6])[0]), float(arrays.get("top_ps", [1])[0])
        expected = plain(sequence.prompt_ids, sequence.response_ids, top_k, top_p)
        assert arrays["top_ids"].tolist() == expected.topk(3).indices.tolist()
        np.testing.assert_allclose(arrays["top_log_probs"], expected.topk(3).values, atol=1e-4)
        kept = [ids[ids >= 0].tolist() for ids in read([(sequence.actions, arrays)], "kept_ids", [-1])]
        assert kept == [row.isfinite().nonzero()[:, 0].tolist() if top_k or top_p < 1 else [] for row in expected]
        top_ks.add(top_k)
    return top_ks


async def ask_every_way(client, plain, tokenizer):
    """Chats and texts, streamed and not, with the run's top-k and with others. Returns the replies' ids."""
    ids = []
    for chat, stream, given, top_k in [(1, 0, None, 6), (1, 1, -1, 0), (0, 0, 4, 4), (0, 1, 9, 9)]:
        asked = {"model": "m", "stream": bool(stream), "extra_body": {"top_k": given, "return_token_ids": True}}
        if chat:
            answer = await client.chat.completions.create(
                messages=[user(f"é{top_k}")], logprobs=True, top_logprobs=20, **asked
            )
        else:
            answer = await client.completions.create(prompt=f"é{top_k}", logprobs=5, **asked)
        events = [event async for event in answer] if stream else [answer]
        choices = [event.choices[0] for event in events]
        prompt, reply = choices[0].prompt_token_ids, [token for choice in choices for token in choice.token_ids]
        shown = [each for c in choices for each in (c.logprobs.content if chat else c.logprobs.top_logprobs)]
        for position, (entry, row) in enumerate(zip(shown, plain(prompt, reply, top_k), strict=True)):
            context = prompt + reply[:position]
            top = [token for token in row.topk(20 if chat else 5).indices.tolist() if row[token].isfinite()]
            tokens = top if chat else [*reversed(top), reply[position]]
            texts = [decode_after(tokenizer, context, [token], special=True) for token in tokens]
            if chat:
                assert [each.token for each in entry.top_logprobs] == texts
                assert [each.logprob for each in entry.top_logprobs] == pytest.approx(row[tokens].tolist(), abs=1e-4)
            else:
                assert entry == pytest.approx(dict(zip(texts, row[tokens].tolist(), strict=True)), abs=1e-4)
        ids.append(events[0].id)
    return ids


@contextlib.asynccontextmanager
async def served(trainer):
    async with (
        listening(trainer.asgi(api_key=KEY)) as address,
        trainer,
        openai.AsyncOpenAI(base_url=f"{address}/v1", api_key=KEY, max_retries=0) as client,
    ):
        yield client


async def test_only_what_is_trained_pays_for_them(configure, plain, tokenizer, trained, monkeypatch):
    reported, sample = [], scheduler.sample

    def noting(logits, rows, drawn):
        tokens, entries = sample(logits, rows, drawn)
        reported.extend((row.request.sampling, entries.keys()) for row in rows)
        return tokens, entries

    monkeypatch.setattr(scheduler, "sample", noting)
    monkeypatch.setattr(api, "MOST_LISTED", 10)
    config = configure(RUN | {"train.max_steps": 1})
    trainer = Trainer(config, prompts=runs.prompts(2), eval_prompts=["e"], reward=runs.letters)
    async with served(trainer) as client:
        await ask_every_way(client, plain, tokenizer)
        with pytest.raises(openai.BadRequestError, match="times max_tokens times logprobs"):
            await client.completions.create(model="m", prompt="a", n=2, max_tokens=3, logprobs=2)
        await client.completions.create(model="m", prompt="a", extra_body={"top_k": 10**30})
        [reply] = await trainer.generate(["a"], top_k=1)
        assert set(reply.log_probs) == {0}
        assert not any(names & {"top_ids", "kept_ids"} for _, names in reported)
        await anext(trainer.steps())
    assert {sampling.top_k for sampling, _ in reported if sampling.temperature == config.eval.temperature} == {6}
    assert len(trained) == 8 and sum(sampling.trained for sampling, _ in reported) == sum(s.actions for s in trained)
    assert check_trained(trained, plain) == {6}


async def test_an_agents_calls_are_trained_with_their_own_masks(configure, plain, tokenizer, trained):
    async def agent(episode):
        await episode.generate()
        await ask_every_way(client := client_of(episode), plain, tokenizer)
        with pytest.raises(openai.BadRequestError, match="top_k may be at most 1024"):
            await client.completions.create(model="m", prompt="a", extra_body={"top_k": 1025})
        await client.completions.create(model="m", prompt="a", top_p=0.1, extra_body={"top_k": 0})

    config = configure(RUN | {"rollout.batch_size": 1, "rollout.n_samples_per_prompt": 2})
    await train(config, prompts=["q"], agent=agent, reward=runs.letters)
    assert len(trained) == 12 and check_trained(trained, plain) == {0, 4, 6, 9}
    assert {line.get("top_ks", [6])[0] for line in runs.lines(config, "samples")} == {0, 4, 6, 9}


async def test_an_executor_gets_its_log_probs_and_is_trained_with_its_own_mask(configure, plain, trained, tmp_path):
    (path := tmp_path / "executor.py").write_text(EXECUTOR)
    await train(configure(RUN | {"train.agent_func_path": str(path), "agent.workers": 1}), prompts=runs.prompts(2))
    assert check_trained(trained, plain) == {9}


async def test_a_live_run_keeps_them_in_its_journal(configure, plain, tokenizer, trained, monkeypatch):
    config = configure(LIVE | {"rollout.batch_size": 4})
    async with served(trainer := Trainer(config)) as client:
        ids = await ask_every_way(client, plain, tokenizer)
        with pytest.raises(openai.BadRequestError, match="top_k may be at most 1024"):
            await client.completions.create(model="m", prompt="a", extra_body={"top_k": 1025})
        with pytest.raises(OptionsError, match="top_k may be at most 1024"):
            await trainer.generate(["a"], top_k=1025)
        await trainer.generate(["a"], top_k=1025, store=False)
        await client.completions.create(model="m", prompt="a", temperature=0, extra_body={"top_k": 10**30})
    async with Trainer(config) as trainer:
        assert all([await trainer.feedback(each, reward) for reward, each in enumerate(ids)])
        await asyncio.wait_for(anext(trainer.steps()), 120)
        assert check_trained(trained, plain) == {0, 4, 6, 9}

        monkeypatch.setattr(feedback, "MOST_UNWRITTEN_BYTES", 1)
        journal = trainer._service.feedback
        with contextlib.closing(sqlite3.connect(Path(config.ckpt.output_dir, "journal.sqlite"))) as backup:
            backup.executescript("BEGIN; SELECT * FROM positions")
            waiting, _ = await trainer.generate(["a", "b"])
        assert await trainer.feedback(waiting.id, 1)
        await trainer.generate(["c"])
        assert journal.unrecorded == 1
