"""Live requests in the transformers engine: they go first, within their share, and fail alone."""

import threading

import numpy as np
import pytest
import torch

from async_rlhf import Config, DataError
from async_rlhf.engines.engine import Request, Sampling
from async_rlhf.engines.local import cache, choice, decoder, intake, runners
from async_rlhf.engines.local.jobs import Job
from async_rlhf.engines.pace import Pace
from async_rlhf.models.device import Device
from async_rlhf.placement import machine
from tests.engines.local.support import CPU, build, finish, plain_log_probs


@pytest.fixture
def start(tiny_model):
    """A decoder that the test steps by hand. A token takes 1 KiB of its cache."""

    def build(rows=256):
        model = tiny_model(max_position_embeddings=8192, initializer_range=0.1)
        config = Config(actor={"model_name_or_path": model}, rollout={"max_sequences": rows})
        return decoder.BatchDecoder(config, Device(torch.device("cpu"), torch.float32), None)

    return build


def ask(engine, prompt=3, tokens=5, seed=0, may_stop=False, **fields):
    ids = np.random.default_rng(prompt).integers(4, 64, prompt, dtype=np.int32)
    engine.add(job := Job(Request(ids, (seed,), Sampling(tokens, min_new_tokens=0 if may_stop else tokens), **fields)))
    return job


def tokens_of(job):
    return job.future.result(0)[0].token_ids.tolist()


def test_a_live_request_passes_a_full_batch_and_its_queue(start):
    engine = start(rows=4)
    rollouts = [ask(engine, tokens=9, seed=seed) for seed in range(8)]
    engine.step()
    interactive = ask(engine, tokens=1, interactive=True)
    engine.step()
    assert interactive.future.done() and not any(job.future.done() for job in rollouts)
    finish(engine)
    alone = [ask(engine, tokens=9, seed=seed) for seed in range(8)]
    finish(engine)
    assert [*map(tokens_of, rollouts)] == [*map(tokens_of, alone)]


def test_rollouts_keep_half_of_the_batch(start):
    engine = start(rows=4)
    rollouts = [ask(engine, seed=seed) for seed in range(2)]
    for seed in range(10):
        ask(engine, tokens=50, seed=seed, interactive=True)
    for _ in range(5):
        engine.step()
    assert all(job.future.done() for job in rollouts)


def test_a_long_prompt_does_not_lengthen_the_cache_of_short_ones(start, monkeypatch):
    engine, sizes, resize = start(), [], cache.Cache.resize
    monkeypatch.setattr(cache.Cache, "resize", lambda *args: (sizes.append(args[1] * args[2]), resize(*args)))
    jobs = [ask(engine, seed=seed, may_stop=True) for seed in range(100)]
    engine.step()
    jobs += [ask(engine, prompt=2000, interactive=True, may_stop=True), ask(engine, prompt=4, tokens=3, may_stop=True)]
    finish(engine)
    assert max(sizes) == 2005
    for job in jobs[-3:]:
        [completion] = job.future.result(0)
        np.testing.assert_allclose(
            completion.log_probs, plain_log_probs(engine._model, job.request, completion), atol=1e-4
        )


def test_a_request_too_large_for_a_container_fails_alone(start, monkeypatch, tmp_path):
    engine = start()
    (tmp_path / "memory.max").write_text(f"{10 << 20}\n")
    (tmp_path / "memory.current").write_text(f"{9 << 20}\n")
    (tmp_path / "memory.stat").write_text(f"anon 1\ninactive_file {2 << 20}\nactive_file {1 << 20}\n")
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    large, *others = ask(engine, prompt=2000, interactive=True), ask(engine, interactive=True), ask(engine)
    finish(engine)
    with pytest.raises(DataError, match="memory for 1,024"):
        large.future.result(0)
    assert [len(tokens_of(job)) for job in others] == [5, 5]


@pytest.mark.parametrize("together", [False, True], ids=["by itself", "only in a batch"])
def test_a_request_that_breaks_a_step_fails_alone(start, monkeypatch, together):
    engine, step = start(), runners.PackedRunner.step
    expected = ask(engine)
    finish(engine)

    def breaking(runner, *args):
        logits = step(runner, *args)
        if any(len(row.tokens) > 41 for row in runner.rows) and len(runner.rows) > together:
            raise MemoryError("injected")
        return logits

    monkeypatch.setattr(runners.PackedRunner, "step", breaking)
    *others, offender = ask(engine), ask(engine, interactive=True), ask(engine, prompt=40, interactive=True)
    finish(engine)
    assert isinstance(offender.future.exception(0), MemoryError)
    assert [tokens_of(job) for job in others] == [tokens_of(expected)] * 2


def test_a_cancelled_row_leaves_its_slot_to_one_that_goes_on(start):
    engine = start()
    expected = ask(engine)
    finish(engine)
    cancelled, other = ask(engine, prompt=7), ask(engine)
    engine.step()
    cancelled.cancelled = True
    finish(engine)
    assert tokens_of(other) == tokens_of(expected)


def test_a_paused_reply_goes_on_as_if_it_had_not_been(start):
    engine, pause, begun = start(), threading.Event(), None
    whole = ask(engine, interactive=True)
    finish(engine)
    pause.set()
    for length in range(1, 6):
        job = ask(engine, interactive=True, pause=pause, begun=begun.tokens() if begun else None)
        finish(engine)
        [begun] = job.future.result(0)
        assert (len(begun.token_ids), begun.paused) == (length, length < 5)
    assert (tokens_of(job), begun.text) == (tokens_of(whole), whole.future.result(0)[0].text)


@pytest.fixture
def sliced(start, monkeypatch):
    """An engine whose slices and shares are 16 tokens however fast it is, and the tokens of each of its forwards."""
    monkeypatch.setattr(intake, "Pace", lambda *_: Pace(16, 16))
    engine, sizes = start(), []
    engine._model.model.register_forward_hook(lambda _, args, out: sizes.append(out[0].shape[1]))
    return engine, sizes


def test_the_replies_of_a_request_compute_their_prompt_once_and_equal_a_rollouts(sliced):
    engine, sizes = sliced
    jobs = [ask(engine, 100, 3, seed, interactive=True, origin="one") for seed in range(20)]
    while not jobs[0].future.done():
        engine.step()
    jobs += [
        ask(engine, 100, 3, seed, interactive=True, origin="one") for seed in range(20, 24)
    ]  # the queue holds them up
    finish(engine)
    assert sum(sizes) <= 100 + 24 * 3 and max(sizes) <= 16
    rollouts = [ask(engine, 100, 3, seed) for seed in range(24)]
    finish(engine)
    assert [*map(tokens_of, jobs)] == [*map(tokens_of, rollouts)]
    for ours, theirs in zip(jobs, rollouts, strict=True):
        np.testing.assert_allclose(*(job.future.result(0)[0].log_probs for job in (ours, theirs)), atol=1e-4)


@pytest.mark.parametrize(
    "large",
    [[(500, "a")], [(300 + n, str(n)) for n in range(8)], [(10, "a")] * 128, [(n + 10, "a") for n in range(20)]],
    ids=["a long prompt", "eight", "the largest n", "many prompts"],
)
def test_a_small_request_takes_two_short_steps_beside_large_ones(sliced, large):
    engine, sizes = sliced
    jobs = [ask(engine, size, 4, seed, interactive=True, origin=origin) for seed, (size, origin) in enumerate(large)]
    engine.step()
    small = ask(engine, tokens=2, interactive=True, origin="small")
    engine.step()
    engine.step()
    assert small.future.done() and max(sizes) <= 48
    finish(engine)
    assert all(len(tokens_of(job)) == 4 for job in jobs)


def test_a_half_computed_prompt_starts_again_under_new_weights_and_is_dropped_when_cancelled(sliced):
    engine, _ = sliced
    kept, cancelled = (ask(engine, size, interactive=True, origin=str(size)) for size in (100, 200))
    for _ in range(4):
        engine.step()
    engine.load({name: 1.5 * weight for name, weight in engine._model.state_dict().items()}.items(), 1, None)
    cancelled.cancelled = True
    rollout = ask(engine, 100)
    finish(engine)
    np.testing.assert_allclose(*(job.future.result(0)[0].log_probs for job in (kept, rollout)), atol=1e-4)
    assert cancelled.future.result(0) == [] and not engine._scheduler._intake._prompts


@pytest.mark.parametrize(("kind", "forgets"), [("qwen3_next", False), ("gemma2", False), ("gemma2", True)])
def test_a_models_own_cache_is_continued_in_slices_if_it_passes_a_trial(tiny_model, monkeypatch, kind, forgets):
    monkeypatch.setattr(intake, "Pace", lambda *_: Pace(4, 4))
    monkeypatch.setattr(choice, "_known_obstacle", lambda _: "the test says so")
    if forgets:
        real = runners.PlainRunner._continue
        monkeypatch.setattr(
            runners.PlainRunner, "_continue", lambda r, cohort, *a: cohort.caches.clear() or real(r, cohort, *a)
        )
    hybrid = {"layer_types": ["linear_attention", "full_attention"], "num_experts": 2, "num_experts_per_tok": 1}
    model, sizes = build(kind, **hybrid if kind == "qwen3_next" else {}), []
    engine = decoder.BatchDecoder(Config(actor={"model_name_or_path": tiny_model()}), CPU, model)
    model.model.register_forward_hook(lambda _, args, out: sizes.append(out[0].shape[1]))
    jobs = [ask(engine, 30, 3, seed, may_stop=True, interactive=True, origin="one") for seed in range(3)]
    finish(engine)
    assert sum(sizes) == 32 and (max(sizes) == 30 if forgets else max(sizes) <= 8)
    for job in jobs:
        [completion] = job.future.result(0)
        expected = plain_log_probs(model, job.request, completion)
        np.testing.assert_allclose(completion.log_probs, expected, atol=1e-4)
