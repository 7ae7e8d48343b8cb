"""Arrays that only the engine and the loss know by name, on their whole way between the two."""

import asyncio
import dataclasses
import doctest
import threading

import numpy as np
import pytest
import safetensors.numpy
import torch

from async_rlhf import Config, OptionsError, Trainer, token_arrays, train
from async_rlhf.engines.engine import Request, Sampling
from async_rlhf.engines.local import scheduler
from async_rlhf.engines.local.engine import TransformersEngine
from async_rlhf.models.compute.pack import Pack
from async_rlhf.models.compute.packing import ModelInput
from async_rlhf.models.device import Device
from async_rlhf.roles.engine_client import Resumption
from async_rlhf.token_arrays import SampledTokens, cut, from_plain, join, read, to_plain
from async_rlhf.types import Experience
from testkit import runs, tiny
from tests.serving.support import client_of, user

CPU = Device(torch.device("cpu"), torch.float32)


@pytest.fixture(autouse=True)
def invented(monkeypatch):
    """The engine also reports a number and a pair for each token. Both follow from its log-prob."""
    sample = scheduler.sample

    def reporting(logits, rows, drawn):
        tokens, entries = sample(logits, rows, drawn)
        log_probs = np.float32(entries["log_probs"])
        return tokens, entries | {"surprise": (-log_probs).tolist(), "pair": list(np.outer(log_probs, [1, 2]))}

    monkeypatch.setattr(scheduler, "sample", reporting)


class CheckingLoss:
    """Counts the tokens that came with their own entries."""

    tokens = 0

    def __call__(self, actions):
        own = actions.sampling_log_probs
        assert torch.equal(actions.array("surprise"), -own)
        assert torch.equal(actions.array("pair"), torch.stack([own, 2 * own], 1))
        assert torch.equal(actions.array("absent", 0.5), torch.full_like(own, 0.5))
        CheckingLoss.tokens += len(own)
        return -actions.advantages * actions.log_probs


@pytest.fixture
def loss(monkeypatch):
    monkeypatch.setattr(CheckingLoss, "tokens", 0)
    return CheckingLoss()


async def several_sequences(episode):
    client = client_of(episode)
    await episode.generate()
    await episode.observe("more:")
    await episode.generate()
    await client.chat.completions.create(model="policy", messages=[user("a")], temperature=0.5)
    await client.chat.completions.create(model="policy", messages=[user("greedy")], temperature=0)
    async for _ in await client.chat.completions.create(model="policy", messages=[user("b")], stream=True):
        pass


@pytest.mark.parametrize("agent", [None, several_sequences], ids=["one turn", "agent"])
async def test_rollouts_bring_them_to_the_loss(agent, configure, loss):
    config = configure({"algo.kl.init_coef": 0, "train.max_tokens_per_gpu": 32, "rollout.batch_size": 2})
    await train(config, prompts=runs.prompts(2), agent=agent, reward=runs.letters, loss=loss)
    lines = runs.lines(config, "samples")
    assert len(lines) == 8 * (4 if agent else 1)
    assert loss.tokens == sum(sum(line.get("action_mask", [1] * len(line["response_ids"]))) for line in lines)


async def test_the_journal_keeps_them_over_a_restart(tiny_model, tmp_path, loss):
    options = {"live.enable": True, "algo.kl.init_coef": 0, "rollout.batch_size": 2, "rollout.max_new_tokens": 6}
    options |= {"cluster.address": "inline", "cluster.device": "cpu", "ckpt.output_dir": str(tmp_path)}
    config = Config(actor={"model_name_or_path": tiny_model()}, **options)
    async with Trainer(config, loss=loss) as trainer:
        [whole] = await trainer.generate(["a"])
        chunks = [chunk async for chunk in trainer.stream("b")]
    async with Trainer(config, loss=loss) as trainer:
        assert await trainer.feedback(whole.id, 1) and await trainer.feedback(chunks[0].id, 0)
        await asyncio.wait_for(anext(trainer.steps()), 120)
    assert loss.tokens == len(whole.token_ids) + sum(len(chunk.token_ids) for chunk in chunks)


async def test_they_outlast_a_pause_and_the_loss_of_an_engine(configure):
    engine, pause = TransformersEngine(configure(), CPU), threading.Event()
    request = Request(np.int32([5, 6]), (0,), Sampling(5, min_new_tokens=5), interactive=True)
    pause.set()
    try:
        [whole] = await engine.generate(request)
        [paused] = await engine.generate(dataclasses.replace(request, pause=pause))
        resumption = Resumption(dataclasses.replace(request, begun=paused.tokens(), listener=lambda tokens: None))
        await engine.generate(resumption.under(0))  # only what it streamed is left
        assert (len(paused.token_ids), len(resumption.under(0).begun)) == (1, 4)
        [resumed] = await engine.generate(resumption.under(0))
    finally:
        await engine.close()
    assert resumed.arrays.keys() == whole.arrays.keys() >= {"log_probs", "versions", "surprise", "pair"}
    for name, array in whole.arrays.items():
        np.testing.assert_allclose(resumed.arrays[name], array, atol=1e-4, strict=True)


async def test_a_loss_that_reads_an_unknown_array_is_told_which_there_are(configure):
    with pytest.raises(OptionsError, match=r"'suprise'.*log_probs, .*pair, .*surprise, .*versions"):
        await train(configure(), prompts=runs.prompts(4), reward=runs.letters, loss=lambda a: a.array("suprise"))


def test_a_gap_needs_a_default():
    parts = [(1, {"ids": np.int32([[1, 2]]), "p": np.float32([0.5])}), (1, {}), (1, {"ids": np.int32([[3]])})]
    joined = [(3, join(parts))]
    for each in (parts, joined):
        assert read(each, "ids", 0).tolist() == [[1, 2], [0, 0], [3, 0]]
        assert read(each, "p", 1).tolist() == [0.5, 1, 1]
        assert read(each, "absent", [0, 0]).shape == (3, 2)
        for name in ("ids", "p", "absent"):
            with pytest.raises(LookupError, match=f"no entry in the array '{name}'"):
                read(each, name)
    assert read(parts[::2], "ids").tolist() == [[1, 2], [3, -1]]


def test_entries_may_be_missing_or_differ_in_size_while_they_are_streamed():
    tokens = SampledTokens()
    tokens.append(7, {"kept": np.uint8([1, 255])})
    tokens.extend(SampledTokens([8], {"forced": [True]}))
    tokens.append(9, {"kept": np.uint8([3])})
    arrays = {name: read([(3, tokens.arrays())], name, -1).tolist() for name in tokens.arrays()}
    assert arrays == {"kept": [[1, 255], [-1, -1], [3, -1]], "forced": [-1, 1, -1]}
    assert tokens[:1].arrays().keys() == {"kept"}
    assert doctest.testmod(token_arrays) == (0, 4)


def test_one_long_entry_pads_no_other_until_it_is_read():
    entries = [[1, 2], None, list(range(1000)), [3]]
    whole = SampledTokens([7] * 4, {"kept": entries}).arrays()
    joined = join([(2, cut(whole, 0, 2)), (1, {}), (1, {"kept": np.int32([[4, 5]])}), (2, cut(whole, 2, 4))])
    stored = from_plain(safetensors.numpy.load(safetensors.numpy.save(to_plain(joined))))
    assert stored["kept"].nbytes == 4 * (1005 + 6)
    again = SampledTokens.of(np.zeros(6, np.int32), stored).entries["kept"]
    assert [None if each is None else each.tolist() for each in again] == [[1, 2], None, None, [4, 5], *entries[2:]]
    assert read([(4, cut(stored, 0, 4))], "kept", 0).tolist() == [[1, 2], [0, 0], [0, 0], [4, 5]]
    assert read([(2, cut(stored, 1, 3))], "kept", [-1]).tolist() == [[-1], [-1]]
    assert read([(0, cut(stored, 0, 0))], "kept").shape == (0, 1)


def test_an_experience_and_a_pack_give_each_sequence_its_own_entries():
    episode = tiny.episode(([1], [5, 6]), ([1], [7], [0]), ([2], [8]), pair=[[1, 2], [3, 4], [5, 6]])
    first, last = Experience(episode, np.float32([1, 2, 3]), returns=np.float32([4, 5, 6])).split(0)
    assert [first.advantages.tolist(), last.advantages.tolist(), last.returns.tolist()] == [[1, 2], [3], [6]]
    sequences = last.trajectory.last, tiny.sequence([1], [9]), first.trajectory.last
    pack = Pack(list(map(ModelInput.of_actions, sequences)), CPU.torch)
    assert pack.array("pair", 0).tolist() == [[5, 6], [0, 0], [1, 2], [3, 4]]
