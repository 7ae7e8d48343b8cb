"""Speculation: what is refused, and that an engine which keeps drafts still samples and reports the actor's tokens."""

import asyncio
import importlib.util
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import pytest_asyncio
import torch
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

from async_rlhf import OptionsError, train
from async_rlhf.engines.vllm.drafts import _within_least_length
from async_rlhf.engines.vllm.launch import engine_arguments
from async_rlhf.errors import DataError
from async_rlhf.token_arrays import SampledTokens, read
from testkit import architectures, runs, tiny
from tests import grammars
from tests.engines.rig import Rig, make_config, request

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2, "prompt_lookup_min": 1}
with_an_engine = [pytest.mark.vllm, pytest.mark.asyncio(loop_scope="module")]


def speculating(model, asked, **more):
    return make_config(model, "vllm", **{"vllm.engine_kwargs": {"speculative_config": asked, **more}})


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"method": "eagle", "model": "hush"}, "weights of a draft model"),
        ({"model": "hush", "num_speculative_tokens": 3}, "needs the method ngram or suffix"),
        ({"method": "deepseek_mtp"}, "not 'deepseek_mtp'. The weight sync"),
        (NGRAM | {"method": "ngarm"}, r"not 'ngarm'. Did you mean 'ngram'\?$"),
        ({"method": "lookup"}, "earlier text, and not 'lookup'.$"),
        (NGRAM | {"model": "hush"}, "cannot hold 'model'"),
        (NGRAM | {"rejection_sample_method": "hush"}, "the actor's distribution"),
        ({"method": "ngram"}, "needs num_speculative_tokens"),
    ],
)
def test_other_speculation_is_refused(asked, message):
    with pytest.raises(OptionsError, match=message) as caught:
        speculating("gpt2", asked)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(("given", "kept"), [({}, 0), ({"suffix_decoding_max_cached_requests": 50}, 50)])
def test_suffixes_come_from_other_replies_only_on_request(tiny_model, given, kept):
    arguments = engine_arguments(speculating(tiny_model(), {"method": "suffix", **given}), gpu=True, colocated=False)
    assert arguments["speculative_config"] == {"method": "suffix", "suffix_decoding_max_cached_requests": kept}


@pytest.mark.parametrize(("sampled", "kept"), [(1, 3), (2, 3), (3, 2), (4, 1), (5, 0), (6, 3), (7, 3)])
def test_the_token_after_a_draft_is_on_the_same_side_of_the_least_length_as_the_first(sampled, kept):
    asked = SimpleNamespace(sampling_params=SimpleNamespace(min_tokens=6), num_output_tokens=sampled)
    assert _within_least_length(None, asked, [7, 8, 9]) == [7, 8, 9][:kept]


@pytest.mark.vllm
async def test_a_missing_package_stops_a_run_before_any_model_loads(configure, monkeypatch):
    if importlib.util.find_spec("arctic_inference") or not importlib.util.find_spec("vllm.v1.sample.rejection_sampler"):
        pytest.skip("nothing is missing")
    monkeypatch.setattr("async_rlhf.run.workers.OwnWorkers.new_roles", None)
    config = configure({"rollout.engine": "vllm", "vllm.engine_kwargs": {"speculative_config": {"method": "suffix"}}})
    with pytest.raises(OptionsError, match="pip install arctic-inference"):
        await train(config, prompts=runs.prompts(4), reward=runs.letters)


@pytest.mark.vllm
async def test_recurrent_layers_are_refused(tmp_path):
    config = speculating(architectures.save(tmp_path, "qwen3_next"), NGRAM)
    with pytest.raises(OptionsError, match="recurrent layers"):
        await Rig.start(config)


class Speculator:
    """An engine that counts the draft tokens which it keeps, and plain transformers to compare it with."""

    def __init__(self, rig):
        self.rig, self.kept, self.drafted = rig, 0, 0
        self.model = AutoModelForCausalLM.from_pretrained(rig.config.actor.model_name_or_path)
        generate = rig.engine.llm.generate

        async def counting(*args, **kwargs):
            async for output in generate(*args, **kwargs):
                if counts := output.outputs[0].spec_decode_metrics:
                    self.kept += int(np.arange(len(counts.histogram)) @ counts.histogram)
                    self.drafted += counts.num_draft_tokens
                yield output

        rig.engine.llm.generate = counting

    async def generate(self, *requests):
        """The completions of each. Some drafts must have been kept, and some rejected."""
        self.kept = self.drafted = 0
        completions = await asyncio.gather(*map(self.rig.engine.generate, requests))
        assert 0 < self.kept < self.drafted
        return completions

    def logits(self, prompt, completion):
        with torch.no_grad():
            return self.model(torch.tensor([[*prompt, *completion.token_ids]])).logits[0, len(prompt) - 1 : -1]

    def assert_actor_agrees(self, prompt, completions):
        samples = [tiny.changed(tiny.trajectory(prompt, each.token_ids), arrays=each.arrays) for each in completions]
        for score, completion in zip(self.rig.actor.forward(samples), completions, strict=True):
            np.testing.assert_allclose(score, completion.log_probs, atol=1e-3)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def speculator(tmp_path_factory):
    """Its model mostly keeps to four tokens and the end token, so it repeats itself, and could stop at any token."""
    folder = tmp_path_factory.mktemp("llama")
    model = AutoModelForCausalLM.from_pretrained(tiny.save_model(folder, initializer_range=0.1))
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 5
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[[A, B, C, LAST], 0] = 1.2
        model.lm_head.weight[tiny.EOS, 0] = 1.0
    model.save_pretrained(folder)
    config = speculating(str(folder), NGRAM, per_request_spec_decode_metrics="summary")
    rig = await Rig.start(config.updated({"rollout.max_sequences": 128}), colocated=True)
    yield Speculator(rig)
    await rig.close()


# Drafts from it hold the end token, and digits where a grammar allows them and where it does not.
A, B, C = grammars.DIGITS[:3]
LAST = 63  # of the vocabulary
PROMPT = [tiny.BOS, grammars.X, grammars.EQUALS, A, B, A, A, tiny.EOS, C, B, B, C, A, C, C, tiny.EOS, B]


class TestAnEngine:
    pytestmark = with_an_engine

    @pytest.mark.parametrize("cut", [{}, {"top_k": 3}, {"temperature": 2.5, "top_p": 0.7}, {"temperature": 0}], ids=str)
    async def test_each_token_reports_its_own_distribution_on_both_sides_of_the_least_length(self, speculator, cut):
        asked = request(PROMPT, range(16), 14, min_new_tokens=6, trained=True, top_log_probs=4, **cut)
        [completions, _] = await speculator.generate(asked, request(PROMPT, top_k=2, temperature=0.5))
        for completion in completions:
            tokens = completion.token_ids.tolist()
            assert 6 < len(tokens) <= 14 and tiny.EOS not in tokens[:-1]
            assert (completion.finish_reason == "stop") == (tokens[-1] == tiny.EOS)
            logits = speculator.logits(PROMPT, completion) / (cut.get("temperature") or 1)
            logits[:6, tiny.EOS] = -torch.inf
            logits = TopPLogitsWarper(cut.get("top_p", 1.0))(None, TopKLogitsWarper(cut.get("top_k", 64))(None, logits))
            expected, parts = logits.log_softmax(-1), [(0, completion.arrays)]
            np.testing.assert_allclose(completion.log_probs, expected[range(len(tokens)), tokens], atol=1e-3)
            if cut.get("temperature") == 0:
                assert tokens == expected.argmax(-1).tolist()
                continue
            np.testing.assert_allclose(read(parts, "top_log_probs", -np.inf), expected.topk(4).values, atol=1e-3)
            if cut:
                assert [ids[ids >= 0].tolist() for ids in read(parts, "kept_ids")] == grammars.finite(expected)

    async def test_the_padding_of_a_cached_prompt_is_no_draft(self, speculator):
        """With one token left to compute, vLLM pads the step. Its kernel would read the chance of the last token."""
        prompt = (PROMPT * 8)[:129]
        await speculator.rig.engine.generate(request(prompt, [0], 1))
        asked = request(prompt, range(4), 4, grammar="start: /[0-9]+/")
        [forced, free] = await speculator.generate(asked, request(prompt, range(48), 4))
        speculator.assert_actor_agrees(prompt, forced + free)

    async def test_tokens_are_drawn_as_often_as_the_policy_gives_them(self, speculator):
        """A fault would favour the drafted token, which followed the same two earlier on, or would shun it."""
        [completions] = await speculator.generate(request(PROMPT, range(128), 26, ignore_eos=True))
        drawn, chances = [], []
        for completion in completions:
            tokens = [*PROMPT, *completion.token_ids.tolist()]
            probs = speculator.logits(PROMPT, completion).softmax(-1)
            for at, row in enumerate(probs, len(PROMPT)):
                if followers := [tokens[i] for i in range(2, at) if tokens[i - 2 : i] == tokens[at - 2 : at]]:
                    for draft in {followers[0], followers[-1]}:
                        drawn.append(tokens[at] == draft)
                        chances.append(row[draft].item())
        spread = np.sqrt(np.dot(chances, 1 - np.array(chances)))
        assert abs(sum(drawn) - sum(chances)) < 4 * spread < 0.2 * sum(chances)

    @pytest.mark.parametrize("least", [0, 5])
    async def test_each_token_of_a_step_has_its_own_bits_of_the_grammar(self, speculator, least):
        asked = request(PROMPT, range(12), grammar=grammars.GRAMMAR, min_new_tokens=least, trained=True)
        [completions] = await speculator.generate(asked)
        [plain, mixed] = await speculator.generate(request(PROMPT, trained=True), replace(asked, seeds=(20, 21, 22)))
        for completion in completions + mixed:
            tokens = completion.token_ids.tolist()
            logits = grammars.barring(speculator.logits(PROMPT, completion), tokens, least=least)
            assert completion.finish_reason == "stop"
            assert list(map(grammars.ids_of, completion.arrays["allowed"])) == grammars.finite(logits)
        speculator.assert_actor_agrees(PROMPT, completions + plain + mixed)

    async def test_a_grammar_that_fails_behind_a_draft_fails_its_request(self, speculator):
        with pytest.raises(DataError, match="no token that fits"):
            await speculator.rig.engine.generate(request(PROMPT, grammar='start: "x=0" /[0-9]/ /[A-Z]/'))

    async def test_a_stop_string_or_a_pause_cuts_a_step_short(self, speculator):
        engine, heard, pause = speculator.rig.engine, SampledTokens(), threading.Event()
        asked = request(PROMPT, range(12), 14, ignore_eos=True)
        stopped = await engine.generate(replace(asked, sampling=replace(asked.sampling, stop=("12",))))
        for completion in stopped:
            tokens = completion.token_ids.tolist()
            assert [at for at in range(len(tokens)) if tokens[at : at + 2] == [B, C]] in ([], [len(tokens) - 2])

        def hear(tokens):
            heard.extend(tokens)
            if len(heard.ids) == 5:
                pause.set()

        asked = replace(asked, seeds=(1,), interactive=True, listener=hear)
        [paused] = await engine.generate(replace(asked, pause=pause))
        [resumed] = await engine.generate(replace(asked, begun=paused.tokens()))
        assert (paused.paused, len(paused.token_ids), len(resumed.token_ids)) == (True, 6, 14)
        speculator.assert_actor_agrees(PROMPT, [*stopped, resumed])

    async def test_each_token_has_the_version_that_sampled_it(self, speculator):
        """It comes last, since it changes the weights."""
        rig = speculator.rig
        flight = asyncio.create_task(speculator.generate(request(PROMPT, range(4), 48, ignore_eos=True)))
        await rig.engine.generate(request(PROMPT, max_new_tokens=3, ignore_eos=True))
        with torch.no_grad():
            rig.actor.network.model.lm_head.weight[A, 0] += 0.1
        await rig.sync()
        [completions] = await flight
        for completion in completions:
            sample = tiny.changed(tiny.trajectory(PROMPT, completion.token_ids), arrays=completion.arrays)
            agrees = np.abs(rig.actor.forward([sample])[0] - completion.log_probs) < 1e-3
            assert set(completion.versions) == {0, 1} and agrees.tolist() == (completion.versions == 1).tolist()
