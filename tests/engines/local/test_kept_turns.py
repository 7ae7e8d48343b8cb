"""The transformers engine keeps a turn's cache for the next: it saves the prefill, and changes no result."""

import weakref

import numpy as np
import pytest
import torch

from async_rlhf import Config, train
from async_rlhf.engines.engine import Request, Sampling
from async_rlhf.engines.local import attention, cache, decoder, kept, packed_layers
from async_rlhf.engines.local.jobs import Job
from async_rlhf.models.device import Device
from async_rlhf.models.roles.actor import Actor
from testkit import runs
from tests.engines.local.support import CPU, Passes, build, finish, plain_log_probs

SINKS = {"head_dim": 8, "sliding_window": 4, "num_local_experts": 4, "num_experts_per_tok": 2}


class Bench:
    """A decoder on a shared model that the test steps by hand. It counts the tokens computed, and the cache's bytes."""

    def __init__(self, model, config, device, monkeypatch):
        self.model, self.engine = model, decoder.BatchDecoder(config, device, model)
        self.passes, self.peak = Passes(model), 0
        self._caches, init = weakref.WeakSet(), cache.Cache.__init__
        monkeypatch.setattr(cache.Cache, "__init__", lambda new: (init(new), self._caches.add(new))[0])
        for name in ("layer", "resize", "detach"):
            monkeypatch.setattr(cache.Cache, name, self._measuring(getattr(cache.Cache, name)))

    def _measuring(self, method):
        def measured(*args):
            result = method(*args)
            self.peak = max(self.peak, self.held())
            return result

        return measured

    def held(self):
        storages = [tensor.untyped_storage() for each in self._caches for layer in each._layers for tensor in layer]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def ask(self, prompt, episode=0, tokens=4, seeds=(0,), **fields):
        sampling = Sampling(tokens)
        self.engine.add(job := Job(Request(np.int32(prompt), seeds, sampling, episode=episode, **fields)))
        return job

    def turn(self, prompt, episode=0, tolerance=3e-5, **fields):
        """The prompt with its reply, and how many tokens were prefilled."""
        job, first = self.ask(prompt, episode, **fields), len(self.passes.sizes)
        finish(self.engine)
        return self.check(job, tolerance)[0], self.passes.sizes[first]

    def check(self, job, tolerance=3e-5):
        for completion in job.future.result(0):
            expected = plain_log_probs(self.model, job.request, completion)
            np.testing.assert_allclose(completion.log_probs, expected, atol=tolerance)
        return histories(job)


def histories(job):
    return [[*job.request.prompt_ids, *completion.token_ids] for completion in job.future.result(0)]


def text(length, first=4):
    return [first, *np.random.default_rng(first).integers(4, 64, length - 1)]


@pytest.fixture
def start(tiny_model, monkeypatch):
    """A token of the Llama takes 1 KiB of the cache."""

    def start(kind="llama", rows=256, kib=None, prefill=None, device=CPU, **options):
        if kib:
            monkeypatch.setattr(decoder, "CPU_CACHE_BYTES", kib << 10)
        if prefill:
            monkeypatch.setattr(decoder, "token_budget", lambda *_, **__: prefill)
        path = tiny_model(max_position_embeddings=8192)
        config = Config(actor={"model_name_or_path": path}, rollout={"max_sequences": rows})
        return Bench(build(kind, **options).to(device.torch), config, device, monkeypatch)

    return start


def test_the_prefill_of_128_turns_is_their_new_text_and_one_turn_is_kept(start):
    bench, history = start(), text(10)
    for _ in range(128):  # past the border of a length class
        job = bench.ask(history, tokens=1)
        finish(bench.engine)
        history = histories(job)[0] + text(8)
    assert bench.passes.sizes == [10] + [1 + 8] * 127
    assert bench.held() == len(job.request.prompt_ids) << 10
    bench.check(job)


def test_a_rewritten_reply_is_prefilled_from_where_it_differs_and_replaces_the_turn(start):
    bench, history = start(), text(20)
    bench.turn(history)
    for _ in range(5):
        history += [3, *text(6)]  # no reply begins with 3
        whole, prefilled = bench.turn(history)
        assert (prefilled, bench.held()) == (7, len(whole) - 1 << 10)


def test_branches_and_sub_agents_each_go_on_from_their_own_tokens(start):
    bench = start()
    trunk, _ = bench.turn(text(30))
    lines = [bench.turn(prompt)[0] for prompt in (trunk + text(5, 5), trunk + text(5, 6), text(12, 7))]
    for _ in range(3):
        lines, prefilled = zip(*(bench.turn(line + text(5)) for line in lines), strict=True)
        assert prefilled == (1 + 5,) * 3
    assert bench.turn(trunk, episode=1)[1] == 1  # another episode's too


def test_a_request_outside_an_episode_neither_keeps_nor_reuses(start):
    bench = start()
    history, _ = bench.turn(text(20), episode=None)
    assert not bench.held()
    bench.turn(history)
    assert bench.turn(history, episode=None)[1] == len(history)


@pytest.mark.parametrize("how", ["load", "load in place", "vacate"])
def test_new_weights_and_vacating_free_what_is_kept(start, monkeypatch, how):
    bench, packings, pack = start(intermediate_size=1024), [], packed_layers.pack_weights  # wide enough to be packed
    monkeypatch.setattr(decoder, "pack_weights", lambda *args: packings.append(1) or pack(*args))
    history, _ = bench.turn(bench.turn(text(20))[0])
    assert bench.held() and len(packings) == 1
    weights = {name: tensor * 1.5 for name, tensor in bench.model.state_dict().items()}
    if how == "load":
        bench.engine.load(weights.items(), 1, None)
    else:
        bench.model.load_state_dict(weights)
        bench.engine.vacate() if how == "vacate" else bench.engine.load(None, 1, None)
    assert not bench.held()
    assert bench.turn(history)[1] == len(history)


def test_an_idle_engine_keeps_its_packed_weights_until_they_change(start, monkeypatch):
    bench, packings, pack = start(intermediate_size=1024), [], packed_layers.pack_weights
    monkeypatch.setattr(decoder, "pack_weights", lambda *args: packings.append(1) or pack(*args))
    for _ in range(2):
        bench.turn(text(20), episode=None)
    assert len(packings) == 1
    bench.engine.load(None, 1, None)
    bench.turn(text(20), episode=None)
    assert len(packings) == 2


def test_a_turn_that_spans_a_sync_is_kept_as_the_new_weights_see_it(start):
    bench = start()
    job = bench.ask(bench.turn(text(20))[0])
    bench.engine.step()
    bench.engine.load([(name, tensor * 1.5) for name, tensor in bench.model.state_dict().items()], 1, None)
    finish(bench.engine)
    assert bench.turn(histories(job)[0])[1] == 1


def test_rows_evict_the_oldest_turns_and_never_wait_for_them(start):
    bench = start(kib=100)
    old, new = (bench.turn(text(20, 4 + episode), episode)[0] for episode in range(2))
    job = bench.ask(text(30, 9), episode=None, tokens=1, seeds=(0, 1))
    bench.engine.step()
    assert job.future.done()
    assert [bench.turn(history, episode)[1] for episode, history in ((1, new), (0, old))] == [1, len(old)]


def test_the_turns_of_waiting_episodes_are_evicted_last(start):
    """Four episodes take turns in one row, and the cache has room for that row and two kept turns."""
    bench = start(rows=1, kib=100)
    lines = [text(25, 4 + episode) for episode in range(4)]
    for _ in range(2):
        bench.passes.sizes.clear()
        jobs = [bench.ask(line, episode, tokens=1) for episode, line in enumerate(lines)]
        finish(bench.engine)
        lines = [histories(job)[0] for job in jobs]
    assert bench.passes.sizes == [26, 26, 1, 1]


def test_spare_slots_leave_room_to_keep_the_turns(start):
    bench = start(kib=110)
    jobs = [bench.ask(text(10, 4 + episode), episode, tokens=1) for episode in range(5)]
    finish(bench.engine)
    assert bench.held() == len(jobs) * 10 << 10


def test_only_new_tokens_count_towards_a_steps_prefill(start):
    bench = start(prefill=30)
    lines = [bench.turn(text(25, 4 + episode), episode)[0] for episode in range(4)]
    bench.passes.sizes.clear()
    for episode, line in enumerate(lines):
        bench.ask(line + text(5), episode, tokens=1)
    finish(bench.engine)
    assert bench.passes.sizes == [4 * 6]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("kind", "options"), [("gpt2", {}), ("gemma2", {}), ("gpt_oss", SINKS)])
def test_any_traffic_gets_a_plain_forwards_log_probs_within_the_budgets(start, monkeypatch, kind, options, seed):
    """Turns continue, cut and branch each other, among other requests, cancellations and syncs."""
    monkeypatch.setattr(cache, "CACHE_PAGE", 4)
    monkeypatch.setattr(attention, "QUERY_CHUNK", 4)
    if seed == 1:  # the layout of a GPU
        for module in (cache, attention):
            monkeypatch.setattr(module, "transposes", lambda keys: False)
    rng, bench = np.random.default_rng(seed), start(kind, rows=6, prefill=40, **options)
    budget = (90, 200, 10_000)[seed] * bench.engine._scheduler._runner.bytes_per_token
    monkeypatch.setattr(decoder, "CPU_CACHE_BYTES", budget)
    lines, running, answered = [text(8)], [], []
    for _ in range(120):
        if rng.random() < 0.5 and len(running) < 6:
            line = lines[-rng.integers(1, min(len(lines), 4) + 1)]
            cut = rng.integers(len(line)) if rng.random() < 0.3 or len(line) > 25 else len(line)
            prompt = [*line[: min(cut, 25)], *rng.integers(4, 64, rng.integers(not cut, 5))]
            seeds = tuple(rng.integers(1000, size=rng.integers(1, 3)).tolist())
            episode, interactive = (None, 0, 1, 2)[rng.integers(4)], len(seeds) == 1 and rng.random() < 0.3
            running.append(bench.ask(prompt, episode, int(rng.integers(1, 8)), seeds, interactive=interactive))
        if running and rng.random() < 0.05:
            running.pop(rng.integers(len(running))).cancelled = True
        if rng.random() < 0.02:
            bench.engine.load(None, 0, None)
        bench.engine.step()
        answered += (done := [job for job in running if job.future.done()])
        lines += [line for job in done for line in histories(job)]
        running = [job for job in running if job not in done]
    bench.engine.vacate()
    assert 0 < bench.peak <= budget
    assert max(bench.passes.sizes) <= 40 + 6
    assert len([bench.check(job) for job in answered]) > 20


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["qwen", "gemma2"])
def test_a_turn_is_reused_under_autocast(start, kind, device):
    bench = start(kind, device=Device(torch.device(device), torch.bfloat16))
    history, _ = bench.turn(text(20), tolerance=0.15)
    assert bench.turn(history + text(5), tolerance=0.15)[1] == 1 + 5


def test_a_model_off_the_fast_path_prefills_each_turn_whole(start):
    bench = start("lfm2", layer_types=["conv", "full_attention"])
    history, _ = bench.turn(text(20))
    assert bench.turn(history)[1] == len(history)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="shared model"),
        pytest.param({"ds.lora.rank": 4}, id="shared adapter"),
        pytest.param({"cluster.cpu_dtype": "bf16"}, id="own model"),
    ],
)
async def test_a_run_keeps_its_agents_turns_until_the_actor_takes_the_device(configure, monkeypatch, options):
    stores, at_turns, at_updates = set(), [], []
    add, update = kept.KeptTurns.add, Actor.forward_backward

    def held():
        return sum(store.tokens for store in stores)

    async def agent(episode):
        for _ in range(3):
            reply = await episode.generate()
            at_turns.append(held())
            await episode.observe("and?")
        return float(reply.token_ids[0])

    monkeypatch.setattr(kept.KeptTurns, "add", lambda store, *args: stores.add(store) or add(store, *args))
    monkeypatch.setattr(Actor, "forward_backward", lambda *a, **k: at_updates.append(held()) or update(*a, **k))
    config = configure(options | {"train.colocate_all": True, "actor.adam.lr": 0.02, "train.num_episodes": 2})
    await train(config, prompts=runs.prompts(4), agent=agent)
    assert all(at_turns) and at_updates == [0, 0]
    tolerance = 0.02 if "cluster.cpu_dtype" in options else 1e-5
    assert max(step["logprob_gap"] for step in runs.lines(config, "metrics")) < tolerance


def test_the_replies_that_an_agent_asks_for_at_once_compute_their_prompt_once(start):
    bench = start()
    jobs = [bench.ask(range(4, 40), tokens=1, seeds=(seed,)) for seed in range(5)]
    jobs.pop(0).cancelled = True
    first = len(bench.passes.sizes)
    finish(bench.engine)
    assert bench.passes.sizes[first:] == [36]
    for job in jobs:
        bench.check(job)
