"""The transformers engine reports the experts that each token took, wherever its cache came from."""

import copy

import numpy as np
import pytest
import torch

from async_rlhf import Config
from async_rlhf.engines.engine import Request, Sampling
from async_rlhf.engines.local import decoder
from async_rlhf.engines.local.jobs import Job
from async_rlhf.routing import CONTEXT, EXPERTS
from async_rlhf.types import TokenSequence
from testkit import routing
from tests.engines.local.support import CPU, RUNNERS, Passes, finish


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return routing.save(tmp_path_factory.mktemp("moe"), "deepseek_v3")


def start(path):
    return decoder.BatchDecoder(Config(actor={"model_name_or_path": path}), CPU, None)


def ask(engine, prompt, seeds=(0,), tokens=5, routed=True, **fields):
    sampling = Sampling(tokens, ignore_eos=True, routed=routed)
    engine.add(job := Job(Request(np.int32(prompt), seeds, sampling, **fields)))
    return job


def sequences(job):
    return [
        TokenSequence.of_reply(job.request.prompt_ids, each.token_ids, each.arrays) for each in job.future.result(0)
    ]


def assert_routed_as(model, sequence, span=slice(None)):
    expected = routing.own_routing(model, sequence.content[:-1])
    np.testing.assert_array_equal(np.sort(routing.reported(sequence))[span], np.sort(expected)[span])


@pytest.mark.parametrize("runner", RUNNERS)
def test_rows_that_join_and_leave_get_their_own_experts(path, runner, monkeypatch):
    monkeypatch.setattr(decoder, "choose_runner", lambda model, device, *_: RUNNERS[runner](model, device.torch, None))
    engine = start(path)
    jobs = [ask(engine, range(4, 13), seeds=(1, 2), tokens=3), ask(engine, [7], tokens=6)]
    engine.step()
    jobs.append(ask(engine, range(20, 26)))
    unasked = ask(engine, [5, 6], routed=False)
    finish(engine)
    for sequence in (each for job in jobs for each in sequences(job)):
        assert_routed_as(engine._model, sequence)
        assert sequence.arrays[EXPERTS].dtype == np.int8
    assert not sequences(unasked)[0].arrays.keys() & {EXPERTS, CONTEXT}


def test_a_kept_turn_brings_its_experts_and_those_that_the_caller_has_are_not_sent(path):
    engine = start(path)
    first = ask(engine, range(4, 14), episode=0, routed=False)
    finish(engine)
    prompt, passes = [*sequences(first)[0].content, 9, 8], Passes(engine._model)
    whole, rest = ask(engine, prompt, episode=1), ask(engine, prompt, episode=1, known_experts=14)
    finish(engine)
    assert passes.sizes[0] == 3
    assert_routed_as(engine._model, sequences(whole)[0])
    assert_routed_as(engine._model, sequences(rest)[0], slice(14, None))
    assert (routing.reported(sequences(rest)[0])[:14] == -1).all()


def test_tokens_from_before_a_sync_keep_the_experts_that_they_were_sampled_with(path):
    engine = start(path)
    old, job = copy.deepcopy(engine._model), ask(engine, range(4, 14), seeds=(1, 2), tokens=8)
    for _ in range(3):
        engine.step()
    engine.load([(name, each + 0.05 * torch.randn_like(each)) for name, each in old.state_dict().items()], 1, None)
    finish(engine)
    for sequence in sequences(job):
        assert sequence.arrays["versions"].tolist() == [0] * 3 + [1] * 5
        assert_routed_as(old, sequence, slice(12))
        assert_routed_as(engine._model, sequence, slice(12, None))
        with pytest.raises(AssertionError):
            assert_routed_as(engine._model, sequence, slice(12))
