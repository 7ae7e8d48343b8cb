"""Steps that are replayed as a graph give what a plain forward pass gives.

A CPU replays a recording of the step's operators. Like a CUDA graph, that runs no Python and keeps to its tensors.
"""

import logging
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from async_rlhf import Config
from async_rlhf.engines.engine import Request, Sampling
from async_rlhf.engines.local import cache, choice, decoder, graphed_runner, runners
from async_rlhf.engines.local.cuda_graphs import CudaGraphs, _own_random_state
from async_rlhf.engines.local.experts import prepare_recording
from async_rlhf.engines.local.jobs import Job
from async_rlhf.engines.local.narrowed_lora import narrow_lora
from async_rlhf.engines.local.runners import PackedRunner
from async_rlhf.models.device import Device
from async_rlhf.models.vision.processor import ImageProcessor
from testkit import vision_models
from tests.engines import images
from tests.engines.adapters import Tuned, tuned
from tests.engines.local.support import CPU, build, finish, plain_log_probs
from tests.models.support import make_config

CUDA = torch.device("cuda", 0)
GPU, GPU_BF16 = Device(CUDA, torch.float32), Device(CUDA, torch.bfloat16)
DEVICES = [pytest.param(CPU, id="cpu"), pytest.param(GPU, id="cuda", marks=pytest.mark.gpu)]
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SINKS = {"head_dim": 16, "sliding_window": 4, **EXPERTS}


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        result = operator(*args, **kwargs or {})
        if isinstance(result, bool | int | float):
            raise RuntimeError("the model waits for the GPU")
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        for operator, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class RecordedGraphs(CudaGraphs):
    def capture(self, function):
        with Recording() as recording:
            outputs = function()
        for tensor, before in reversed(recording.overwritten):  # a capture computes nothing
            tensor.copy_(before)
        return lambda: (recording.replay(), outputs)[1]

    def check(self, function):
        return function()


class Bench:
    """A decoder that the test steps by hand. It counts the captures and the replays that follow its trial."""

    def __init__(self, config, device, model):
        self.engine = decoder.BatchDecoder(config, device, model)
        self.runner = self.engine._scheduler._runner
        self.captures = self.replays = 0
        if graphs := getattr(self.runner, "_graphs", None):
            self.capture, graphs.capture = graphs.capture, self._capture

    def _capture(self, function):
        replay = self.capture(function)
        self.captures += 1

        def counted():
            self.replays += 1
            return replay()

        return counted

    def ask(self, length, samples, new_tokens, policy=None):
        prompt = np.random.default_rng(length).integers(3, 64, length, dtype=np.int32)
        request = Request(
            prompt, tuple(range(samples)), Sampling(new_tokens, ignore_eos=True, trained=True, routed=True)
        )
        adapter = self.engine.read_adapter(policy.snapshot) if policy and policy.snapshot else None
        self.engine.add(job := Job(policy.asks(request) if policy else request, adapter))
        return job

    def steps(self, count):
        for _ in range(count):
            self.engine.step()

    def check(self, model, *jobs, tolerance=1e-4, part=slice(None)):
        finish(self.engine)
        for job in jobs:
            for completion in job.future.result(0):
                expected = plain_log_probs(model, job.request, completion)
                np.testing.assert_allclose(completion.log_probs[part], expected[part], atol=tolerance)


@pytest.fixture
def start(tiny_model, monkeypatch):
    def with_graphs(model, device, vision):
        return choice._with_graphs(PackedRunner(model, device.torch, vision), model, device, vision)

    def start(model, device, config=None):
        if not device.is_gpu:
            monkeypatch.setattr(choice, "CudaGraphs", RecordedGraphs)
            monkeypatch.setattr(decoder, "choose_runner", with_graphs)
        config = config or Config(actor={"model_name_or_path": tiny_model()})
        return Bench(config, device, model and model.to(device.torch))

    monkeypatch.setattr(cache, "CACHE_PAGE", 16)
    monkeypatch.setattr(graphed_runner, "LEAST_ROWS", 2)
    monkeypatch.setattr(graphed_runner, "PADDED_STEPS", 4)
    return start


def changing_batch(bench):
    """Rows leave from the middle and join late, and the cache grows."""
    jobs = [bench.ask(3, 2, 8), bench.ask(5, 3, 6), bench.ask(4, 2, 24)]
    bench.steps(16)
    return [*jobs, bench.ask(2, 1, 7)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["gpt2", "qwen", "gemma2"])
def test_replays_match_a_plain_forward_while_the_batch_changes(start, kind, device):
    bench = start(model := build(kind), device)
    bench.check(model, *changing_batch(bench))
    assert bench.replays > 2 * bench.captures > 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "options", "weights"),
    [
        *((kind, {}, torch.bfloat16) for kind in ("gpt2", "llama", "qwen", "gemma2", "moe")),
        ("qwen", {}, torch.float32),
        ("mistral", {"sliding_window": 3}, torch.bfloat16),
        ("gpt_oss", SINKS, torch.bfloat16),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}, torch.bfloat16),
    ],
)
def test_replays_in_bf16_are_as_near_to_float32_as_eager_steps(start, monkeypatch, kind, options, weights):
    exact = build(kind, **options).bfloat16().float()

    def error(bench):
        jobs = changing_batch(bench)
        finish(bench.engine)
        pairs = [(job.request, completion) for job in jobs for completion in job.future.result(0)]
        return np.concatenate([abs(own.log_probs - plain_log_probs(exact, asked, own)) for asked, own in pairs])

    graphed = start(build(kind, **options).bfloat16().to(weights), GPU_BF16)
    monkeypatch.setattr(choice, "_with_graphs", lambda packed, *_: packed)
    eager = start(build(kind, **options).bfloat16().to(weights), GPU_BF16)
    # Not the largest, since rounding gives a few tokens other experts.
    assert np.quantile(error(graphed), 0.9) < 2 * np.quantile(error(eager), 0.9)
    assert graphed.replays > 10


@pytest.mark.parametrize("device", [DEVICES[0], pytest.param(GPU_BF16, id="cuda", marks=pytest.mark.gpu)])
def test_replays_report_the_experts_that_each_token_took(start, device):
    exact, model = build("moe"), build("moe").to(device.torch, device.compute_dtype)
    prepare_recording(model, device)
    bench = start(model, device)
    jobs, same = changing_batch(bench), []
    finish(bench.engine)
    for job in jobs:
        for completion in job.future.result(0):
            ids = torch.tensor([[*job.request.prompt_ids, *completion.token_ids[:-1]]])
            expected = torch.stack(exact(ids, output_router_logits=True).router_logits, 1).topk(2).indices
            own = completion.arrays["experts"]
            same += (np.sort(own) == np.sort(expected[-len(own) :])).flatten().tolist()
    assert bench.replays and np.mean(same) >= (0.9 if device.is_gpu else 1)


@pytest.mark.parametrize("device", DEVICES)
def test_rows_of_two_classes_of_length_share_a_graph(start, monkeypatch, device):
    for module in (cache, runners):
        monkeypatch.setattr(module, "length_class", lambda row: len(row.request.prompt_ids) > 20)
    bench = start(model := build("llama"), device)
    jobs = bench.ask(3, 3, 8), bench.ask(40, 1, 14), bench.ask(4, 1, 14)
    bench.steps(6)
    assert len(bench.runner._graph.shape.rows) == 2
    bench.check(model, *jobs)


@pytest.mark.parametrize("device", DEVICES)
def test_new_weights_and_moved_weights_reach_rows_in_flight(start, device):
    bench = start(model := build("llama"), device)
    job = bench.ask(3, 3, 18)
    bench.steps(6)
    old, new = build("llama"), {name: 1.5 * tensor for name, tensor in model.state_dict().items()}
    bench.engine.load(new.items(), 1, None)
    bench.steps(6)
    bench.engine.vacate()
    for parameter in model.parameters():
        before, parameter.data = parameter.data, parameter.data.clone()
        before.fill_(torch.nan)
    bench.check(old, job, part=slice(6))
    bench.check(model, job, part=slice(6, None))
    assert bench.captures >= 3


@pytest.mark.parametrize("device", DEVICES)
def test_adapters_share_a_graph_which_keeps_none_that_has_left(start, device):
    model = build("llama")
    policies = [tuned(model, 2), tuned(model, 5, head=True, rows=True), Tuned(build("llama"))]
    bench = start(model, device)
    jobs = [bench.ask(3, 2, tokens, policy) for tokens, policy in zip((6, 18, 12), policies, strict=True)]
    first, jobs[0].adapter = weakref.ref(jobs[0].adapter), None
    bench.steps(6)
    assert bench.replays and first() is None
    for job, policy in zip(jobs, policies, strict=True):
        bench.check(policy.model, job)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dora", [False, True])
def test_an_actors_lora_layers_are_narrowed_again_after_an_update(start, monkeypatch, dora, device):
    settings = peft.LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False, use_dora=dora)
    bench = start(model := peft.inject_adapter_in_model(settings, build("llama")), device)
    monkeypatch.setattr(decoder, "pack_weights", narrow_lora)
    for version in (1, 2):
        bench.check(model, bench.ask(3, 2, 5))
        assert len(bench.engine._packed) == (0 if dora else 14)
        model.model.layers[0].mlp.up_proj.lora_B["default"].weight.data *= 2
        bench.engine.load(None, version, None)


@pytest.mark.parametrize("device", DEVICES)
def test_positions_go_on_after_an_image(start, vision_model, device):
    path = vision_model("qwen3_vl")
    config = make_config(path, images.SIGHTED)
    bench, processor = start(None, device, config), ImageProcessor(config)
    asked = images.request(*images.prompt(processor, images.RED))
    bench.engine.add(job := Job(replace(asked, sampling=Sampling(8, ignore_eos=True))))
    finish(bench.engine)
    for completion in job.future.result(0):
        expected = images.own_log_probs(vision_models.own_model(path), processor, job.request, completion)
        np.testing.assert_allclose(completion.log_probs, expected, atol=2e-3 if device.is_gpu else 1e-4)  # TF32
    assert bench.replays


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_that_reads_its_positions_on_the_host_runs_without_graphs(start, caplog, device):
    model = build("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    bench = start(model, device)
    bench.check(model, bench.ask(3, 2, 6))
    [warning] = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert "without CUDA graphs" in warning and "waits for the GPU" in warning


@pytest.mark.parametrize("device", DEVICES)
def test_the_trial_finds_state_that_python_keeps(start, caplog, device):
    model, steps = build("llama"), []

    def count(module, args, output):
        steps[:] = [*steps, 1] if output.shape[1] == 3 else []
        return output * max(len(steps) - 1, 1)  # too late for the trial of the eager step

    model.model.norm.register_forward_hook(count)
    assert type(start(model, device).runner) is PackedRunner
    assert "other logits" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_goes_on_after_its_capture_has_failed(start, caplog, device):
    bench = start(model := build("llama"), device)
    capture = bench.capture

    def broken():
        torch.ones(1, device=device.torch).item()

    bench.capture = lambda function: capture(broken)
    bench.check(model, bench.ask(3, 2, 8))
    assert caplog.text.count("could not be captured") == 1
    device.empty_cache()
    bench.capture = capture
    bench.check(model, bench.ask(3, 2, 8))
    assert bench.replays


@pytest.mark.gpu
def test_another_thread_computes_and_draws_during_a_capture():
    x, results = torch.ones(4, device=CUDA), []

    def other():
        results.append(torch.rand(2**24, device=CUDA).mean().item())
        torch.cuda.empty_cache()
        results.append(torch.ones(3).to(CUDA).sum().item())

    def step():
        (thread := threading.Thread(target=other)).start()
        thread.join()
        return 2 * x

    replay = CudaGraphs(CUDA).capture(step)
    x += 1
    assert replay().tolist() == [4] * 4
    assert results == [pytest.approx(0.5, abs=0.01), 3]


@pytest.mark.gpu
def test_what_is_drawn_as_a_capture_begins_does_not_come_again():
    seed = torch.cuda.initial_seed()
    with _own_random_state(CUDA):
        drawn = torch.rand(8, device=CUDA)
    assert torch.cuda.initial_seed() == seed
    assert not torch.equal(drawn, torch.rand(8, device=CUDA))


@pytest.mark.gpu
def test_another_thread_that_waits_for_the_device_waits_for_the_capture_first():
    x, waits = torch.ones(4, device=CUDA), []
    with ThreadPoolExecutor(1) as threads:

        def step():
            waits.append(threads.submit(torch.cuda.synchronize))
            assert not wait(waits, timeout=0.2).done
            return 2 * x

        assert CudaGraphs(CUDA).capture(step)().tolist() == [2] * 4
    waits[0].result()


@pytest.mark.gpu
def test_graphs_leave_no_memory_behind(start):
    bench = start(model := build("llama"), GPU)

    def reserved():
        bench.check(model, *changing_batch(bench))
        bench.engine.vacate()
        return torch.cuda.memory_reserved()

    assert reserved() >= max(reserved() for _ in range(3))
