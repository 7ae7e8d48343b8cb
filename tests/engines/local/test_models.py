"""The transformers engine gives what a plain forward pass gives, whatever the architecture and the batch."""

import asyncio
import logging

import numpy as np
import pytest
import torch

from async_rlhf.config import Config
from async_rlhf.engines.engine import Request, Sampling
from async_rlhf.engines.local import attention, cache, decoder
from async_rlhf.engines.local.engine import TransformersEngine
from async_rlhf.models.device import Device
from testkit import tiny
from tests.engines.local.support import CPU, build, plain_log_probs


def mixed_requests():
    """Uneven prompts, groups and budgets, so that rows leave and join all the time."""
    shapes = [(2, 3, 12), (9, 2, 3), (1, 1, 9), (14, 2, 7), (5, 7, 4), (3, 1, 1)]
    rng = np.random.default_rng(0)
    return [
        Request(
            rng.integers(0, 64, length, dtype=np.int32),
            seeds=tuple(range(10 * index, 10 * index + samples)),
            sampling=Sampling(new_tokens, temperature=(1.0, 0.7)[index % 2]),
        )
        for index, (length, samples, new_tokens) in enumerate(shapes)
    ]


@pytest.fixture
async def start(tiny_model):
    engines = []

    def start(model, max_sequences=5, device=CPU, **sections):
        config = Config(
            actor={"model_name_or_path": tiny_model()}, rollout={"max_sequences": max_sequences}, **sections
        )
        engines.append(TransformersEngine(config, device, model))
        return engines[-1]

    yield start
    for engine in engines:
        await engine.close()


async def check_against_plain_forward(engine, model, tolerance=2e-5):
    requests = mixed_requests()
    answers = await asyncio.gather(*map(engine.generate, requests))
    for request, completions in zip(requests, answers, strict=True):
        assert len(completions) == len(request.seeds)
        for completion in completions:
            expected = plain_log_probs(model, request, completion)
            np.testing.assert_allclose(completion.log_probs, expected, atol=tolerance)
    return [completion.token_ids.tolist() for completions in answers for completion in completions]


def slow_warnings(caplog):
    return [r.getMessage() for r in caplog.records if r.name.startswith("async_rlhf") and r.levelno == logging.WARNING]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in tiny.KINDS),
        ("gpt2", {"n_inner": 1024}),  # wide enough to be packed
        *((kind, {"intermediate_size": 1024}) for kind in tiny.KINDS if kind != "gpt2"),
        ("mistral", {"sliding_window": 3}),
        ("granite", {"logits_scaling": 4.0, "attention_multiplier": 0.5}),
        ("gpt_oss", {"head_dim": 8, "sliding_window": 4, "num_local_experts": 4, "num_experts_per_tok": 2}),  # sinks
        ("moe", {"output_router_logits": True}),
    ],
)
async def test_the_fast_path_matches_a_plain_forward(start, caplog, kind, options):
    model = build(kind, **options)
    await check_against_plain_forward(start(model), model)
    assert not slow_warnings(caplog)


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "at a time, because it has layers of type conv"),
        ("mamba", {}, "at a time, because it has"),
        ("bloom", {}, "at a time, because it does not use the attention interface"),
    ],
)
async def test_other_architectures_fall_back_by_themselves(start, caplog, kind, options, reason):
    model = build(kind, **options)
    await check_against_plain_forward(start(model), model)
    assert reason in slow_warnings(caplog)[0]


async def test_a_trial_finds_a_layer_that_mixes_tokens_in_secret(start, caplog):
    model = build("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.cumsum(dim=1))
    await check_against_plain_forward(start(model), model)
    assert "without a cache, because a trial" in slow_warnings(caplog)[0]


@pytest.mark.parametrize("kind", tiny.KINDS)
async def test_greedy_equals_transformers_generate(start, kind):
    model = build(kind)
    prompt = [5, 9, 20, 7]
    expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=10)[0, len(prompt) :]
    [completion] = await start(model).generate(Request(np.int32(prompt), (0,), Sampling(10, temperature=0)))
    assert completion.token_ids.tolist() == expected.tolist()


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
async def test_samples_do_not_depend_on_the_batch_or_the_cache(start, monkeypatch, kind):
    model = build(kind)
    alone = await check_against_plain_forward(start(model, max_sequences=1), model)
    assert await check_against_plain_forward(start(model, max_sequences=256), model) == alone

    # A cache that must grow all the time, and is so small that rows are sent back to wait.
    engine = start(model, max_sequences=256)
    sizes, resize = [], cache.Cache.resize
    monkeypatch.setattr(cache.Cache, "resize", lambda *args: (sizes.append(args[1] * args[2]), resize(*args)))
    monkeypatch.setattr(attention, "QUERY_CHUNK", 4)
    monkeypatch.setattr(cache, "CACHE_PAGE", 4)
    monkeypatch.setattr(decoder, "CPU_CACHE_BYTES", 30 * 1024)  # a token takes 1 KiB
    assert await check_against_plain_forward(engine, model) == alone
    assert 20 < max(sizes) <= 30


async def test_a_live_model_with_lora_and_dropout_is_used_and_left_as_it_was(start):
    import peft

    model = build("gpt2")
    lora = peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    peft.inject_adapter_in_model(lora, model).train()
    model.config._attn_implementation = "sdpa"
    before = [dict(vars(module)) for module in model.modules()]

    request = Request(np.int32([5, 6, 7]), (1,), Sampling(8))
    [completion] = await start(model).generate(request)

    assert [vars(module) for module in model.modules()] == before
    assert model.config._attn_implementation == "sdpa"
    model(torch.tensor([[5, 6]])).logits.sum().backward()
    np.testing.assert_allclose(completion.log_probs, plain_log_probs(model.eval(), request, completion), atol=2e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["gpt2", "qwen", "gemma2"])
async def test_float32_weights_decode_under_autocast(start, caplog, kind, device):
    model = build(kind).to(device)
    await check_against_plain_forward(start(model, device=Device(torch.device(device), torch.bfloat16)), model, 0.15)
    assert not slow_warnings(caplog)


@pytest.mark.gpu
async def test_vacate_gives_back_the_gpu(start):
    engine = start(None, device=Device(torch.device("cuda", 0), torch.bfloat16), ds={"enable_sleep": True})
    request = Request(np.int32([5, 6, 7]), (1,), Sampling(8))
    [before] = await engine.generate(request)
    held = torch.cuda.memory_allocated()
    await engine.vacate()
    assert torch.cuda.memory_allocated() < held - 100_000
    [after] = await engine.generate(request)
    assert after.token_ids.tolist() == before.token_ids.tolist()
