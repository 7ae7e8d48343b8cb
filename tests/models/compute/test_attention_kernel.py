"""The trial that decides whether the flash kernel is used."""

import numpy as np
import pytest
import torch

from async_rlhf.models.compute import attention
from async_rlhf.models.compute.attention_kernels import Scoring
from async_rlhf.models.compute.attention_trial import KERNEL_TOLERANCE, Heads, attention_error, kernel_fault
from async_rlhf.models.compute.pack import Pack
from async_rlhf.models.compute.packing import ModelInput
from tests.models.flash import stand_in
from tests.models.support import branching_rows

HEADS = Heads(4, 2, 32, torch.bfloat16, torch.device("cpu"))


@pytest.fixture(autouse=True)
def untried(monkeypatch):
    monkeypatch.setattr(attention, "has_flash_attention", lambda *_: True)
    kernel_fault.cache_clear()
    yield
    kernel_fault.cache_clear()


VARIATIONS = pytest.mark.parametrize("variation", [{}, {"sinks": True}, {"two_way": True}], ids=str)


@VARIATIONS
def test_a_right_kernel_passes_and_draws_no_random_numbers(monkeypatch, variation):
    stand_in(monkeypatch)
    heads = HEADS._replace(**variation)
    state = torch.get_rng_state()
    with torch.no_grad(), torch.autocast("cpu"):  # as at load
        assert kernel_fault(heads) is None
    assert torch.equal(state, torch.get_rng_state())
    assert attention_error(attention.attend_at_once, heads) < KERNEL_TOLERANCE / 3


@pytest.mark.parametrize(
    "fault",
    [
        "no grouped heads",
        "no gradient for the keys",
        "aligned at the start",
        "no window",
        "a wider window",
        "no scale",
        "NaN",
    ],
)
def test_a_wrong_kernel_is_left_out_with_one_warning(fault, monkeypatch, caplog):
    stand_in(monkeypatch, fault)
    pack = Pack([ModelInput.of_last_token([1, 2, 3], [rest] * rest) for rest in (2, 5)], HEADS.device)
    query, key, value = (torch.randn(1, count, 10, 32, dtype=HEADS.dtype) for count in (4, 2, 2))
    for _ in range(2):
        output, _ = attention.attend(None, query, key, value, None, pack=pack, scaling=0.3, sliding_window=4)
        assert torch.equal(output, attention.attend_by_segment(query, key, value, pack, Scoring(0.3, 4)))
    assert caplog.text.count("without torch's flash kernel") == 1


@pytest.mark.parametrize(
    ("fault", "variation"),
    [
        ("a denominator by token", "sinks"),
        ("base 2", "sinks"),
        ("always causal", "two_way"),
        ("cuDNN", "two_way"),
        ("not cuDNN", "two_way"),
    ],
)
def test_a_fault_that_only_some_layers_meet_leaves_the_others_their_kernel(fault, variation, monkeypatch):
    stand_in(monkeypatch, fault)
    assert kernel_fault(HEADS._replace(**{variation: True})) and not kernel_fault(HEADS)


def test_the_trial_has_branches_of_branches_and_several_parts():
    packs = []

    def spy(query, key, value, pack, scoring):
        packs.append(pack)
        return attention.attend_by_segment(query, key, value, pack, scoring)

    attention_error(spy, HEADS)
    assert len(packs[0].layout(None)) > 1
    assert max((np.diff(indices) > 1).sum() for indices in packs[0].indices) > 1


def test_torchs_own_wrapper_takes_the_call():
    pack = Pack([ModelInput.of_last_token([1, 2, 3], [4, 5])], torch.device("meta"))
    query, key, value = (torch.empty(1, count, 5, 32, dtype=HEADS.dtype, device="meta") for count in (4, 2, 2))
    assert attention.attend_at_once(query, key, value, pack, Scoring(0.3, 4)).shape == (1, 5, 4, 32)

    inputs = [each.requires_grad_() for each in (query, key, value, torch.empty(4, device="meta"))]
    output = attention.attend_at_once(*inputs[:3], pack, Scoring(0.3, 4, sinks=inputs[3]))
    assert [grad.shape for grad in torch.autograd.grad(output.sum(), inputs)] == [each.shape for each in inputs]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("keys", [2, 4])  # only ungrouped heads may get cuDNN
@VARIATIONS
def test_the_real_kernel_passes(dtype, keys, variation):
    assert kernel_fault(Heads(4, keys, 64, dtype, torch.device("cuda", 0), **variation)) is None


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 100])
def test_the_real_kernel_computes_a_deep_tree(window):
    pack = Pack(branching_rows(turns=40, prompt=500, turn=24), torch.device("cuda", 0))
    size, random = pack.tokens.shape[1], torch.Generator("cuda").manual_seed(0)
    *states, weights = (torch.randn(1, count, size, 64, device="cuda", generator=random) for count in (4, 2, 2, 4))

    def results(function, dtype):
        inputs = [state.to(dtype, copy=True).requires_grad_() for state in states]
        output = function(*inputs, pack, Scoring(0.2, window))
        return output, *torch.autograd.grad(output, inputs, weights.transpose(1, 2).to(dtype).contiguous())

    expected = results(attention.attend_by_segment, torch.float32)
    for ours, plain in zip(results(attention.attend_at_once, torch.bfloat16), expected, strict=True):
        assert (ours - plain).norm() < KERNEL_TOLERANCE * plain.norm()
