"""The trial that decides whether the flash kernel is used."""

import numpy as np
import pytest
import torch
from torch.nn.attention import varlen

from async_rlhf.models import attention
from async_rlhf.models.attention import Heads
from async_rlhf.models.packing import ModelInput, Pack
from tests.models.flash import varlen_stand_in
from tests.models.support import branching_rows

HEADS = Heads(4, 2, 32, torch.bfloat16, torch.device("cpu"))


@pytest.fixture(autouse=True)
def untried(monkeypatch):
    monkeypatch.setattr(attention, "has_flash_attention", lambda *_: True)
    attention.kernel_fault.cache_clear()
    yield
    attention.kernel_fault.cache_clear()


def test_a_right_kernel_passes_and_draws_no_random_numbers(monkeypatch):
    monkeypatch.setattr(varlen, "varlen_attn", varlen_stand_in())
    state = torch.get_rng_state()
    with torch.no_grad(), torch.autocast("cpu"):  # as at load
        assert attention.kernel_fault(HEADS) is None
    assert torch.equal(state, torch.get_rng_state())
    assert attention.attention_error(attention.attend_at_once, HEADS) < attention.KERNEL_TOLERANCE / 3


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
    monkeypatch.setattr(varlen, "varlen_attn", varlen_stand_in(fault))
    pack = Pack([ModelInput.of_last_token([1, 2, 3], [rest] * rest) for rest in (2, 5)], HEADS.device)
    query, key, value = (torch.randn(1, count, 10, 32, dtype=HEADS.dtype) for count in (4, 2, 2))
    for _ in range(2):
        output, _ = attention.attend(None, query, key, value, None, pack=pack, scaling=0.3, sliding_window=4)
        assert torch.equal(output, attention.attend_by_segment(query, key, value, pack, 0.3, 4))
    assert caplog.text.count("without torch's flash kernel") == 1


def test_the_trial_has_branches_of_branches_and_several_parts():
    packs = []

    def spy(query, key, value, pack, scale, window):
        packs.append(pack)
        return attention.attend_by_segment(query, key, value, pack, scale, window)

    attention.attention_error(spy, HEADS)
    assert len(packs[0].layout(None)) > 1
    assert max((np.diff(places) > 1).sum() for places in packs[0].places) > 1


def test_torchs_own_wrapper_takes_the_call():
    pack = Pack([ModelInput.of_last_token([1, 2, 3], [4, 5])], torch.device("meta"))
    query, key, value = (torch.empty(1, count, 5, 32, dtype=HEADS.dtype, device="meta") for count in (4, 2, 2))
    assert attention.attend_at_once(query, key, value, pack, 0.3, 4).shape == (1, 5, 4, 32)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_real_kernel_passes(dtype):
    assert attention.kernel_fault(Heads(4, 2, 64, dtype, torch.device("cuda", 0))) is None


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 100])
def test_the_real_kernel_computes_a_deep_tree(window):
    pack = Pack(branching_rows(turns=40, prompt=500, turn=24), torch.device("cuda", 0))
    size, random = pack.tokens.shape[1], torch.Generator("cuda").manual_seed(0)
    *states, weights = (torch.randn(1, count, size, 64, device="cuda", generator=random) for count in (4, 2, 2, 4))

    def results(function, dtype):
        inputs = [state.to(dtype, copy=True).requires_grad_() for state in states]
        output = function(*inputs, pack, 0.2, window)
        return output, *torch.autograd.grad(output, inputs, weights.transpose(1, 2).to(dtype).contiguous())

    expected = results(attention.attend_by_segment, torch.float32)
    for ours, plain in zip(results(attention.attend_at_once, torch.bfloat16), expected, strict=True):
        assert (ours - plain).norm() < attention.KERNEL_TOLERANCE * plain.norm()
