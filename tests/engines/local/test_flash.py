"""The flash parts of a step give what the plain parts give. On a CPU, the kernel's definition stands in for it."""

import pytest
import torch
import torch.nn.functional as F
from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function

from async_rlhf.engines.local import attention, cache, flash
from async_rlhf.engines.local.attention import Decode, Kernel, Prefill

RULES = {
    "causal": causal_mask_function,
    "window": sliding_window_causal_mask_function(5),
    "chunks": lambda _, __, query, key: (key <= query) & (key // 8 == query // 8),
    "window and start": lambda _, __, query, key: (key <= query) & ((key > query - 5) | (key < 2)),
}
POSITIONS, CHANNELS = 300, 32

pytestmark = [
    pytest.mark.parametrize("rule", RULES),
    pytest.mark.parametrize("heads", [(6, 2), (2, 2)], ids=str),
]


def definition(q, k, v, query_starts, key_starts, key_lengths, *, longest, scale, window=None):
    assert len(key_starts) == len(query_starts)
    assert query_starts.diff().max() <= longest[0] and key_lengths.max() <= longest[1]
    outputs = []
    for own, start, length in zip(q.split(query_starts.diff().tolist()), key_starts, key_lengths, strict=False):
        mask, shift = torch.ones(len(own), length, dtype=torch.bool), length - len(own)
        mask = mask.tril(shift).triu(shift - window + 1) if window else mask
        states = (each.transpose(0, 1) for each in (own, k[start : start + length], v[start : start + length]))
        outputs.append(F.scaled_dot_product_attention(*states, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


class Layer:
    """Random states of one layer, and the calls of the kernel."""

    def __init__(self, device, heads, rule):
        self.device, self.heads, self.rule, self.calls = device, heads, rule, 0
        self.dtype, self.tolerance = (torch.float32, 1e-5) if device.type == "cpu" else (torch.bfloat16, 0.03)

    def states(self, tokens):
        """The queries and keys lie side by side, as a `LeanBlock` has them."""
        random = torch.Generator().manual_seed(tokens)
        joined = torch.randn(tokens, sum(self.heads) + self.heads[1], CHANNELS, generator=random)
        return joined.to(self.device, self.dtype).split([*self.heads, self.heads[1]], 1)

    def cache(self, slots, positions):
        (filled := cache.Cache()).resize(slots, positions)
        _, key, value = self.states(slots * positions)
        for tensor, states in zip(filled.layer(0, key, value), (key, value), strict=True):
            tensor.copy_(states.unflatten(0, (slots, positions)).transpose(1, 2))
        return filled

    def compare(self, tokens, plain_parts, flash_parts):
        results, (query, key, value) = [], self.states(tokens)
        for parts in (plain_parts, flash_parts):
            own, kernel = self.cache(7, POSITIONS), Kernel(0.3, None, None)
            outputs = [part.attend(0, query, key, value, RULES[self.rule], kernel) for part in parts(own)]
            results.append([torch.cat(outputs), *own.layer(0, key, value)])
        torch.testing.assert_close(*results, atol=self.tolerance, rtol=0)
        assert self.calls == (self.rule in ("causal", "window"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def layer(request, monkeypatch, heads, rule):
    layer, kernel = Layer(torch.device(request.param), heads, rule), flash.flash_attention
    if request.param == "cpu":
        kernel = definition
        monkeypatch.setattr(flash, "has_flash_attention", lambda query: True)
        for module in (attention, cache):
            monkeypatch.setattr(module, "transposes", lambda keys: False)

    def counted(*args, **kwargs):
        layer.calls += 1
        return kernel(*args, **kwargs)

    monkeypatch.setattr(flash, "flash_attention", counted)
    return layer


def test_rows_of_any_length_decode(layer):
    arguments = torch.tensor([7, 0, POSITIONS - 1, 4, 130], device=layer.device), POSITIONS
    layer.compare(
        8,
        lambda own: [Decode(slice(2, 7), own, *arguments)],
        lambda own: [flash.FlashDecode(slice(2, 7), own, *arguments)],
    )


def test_prompts_with_and_without_a_prefix_fill_the_slots_of_their_groups(layer):
    def prefills(own):
        return [
            Prefill(slice(1, 141), own, slice(1, 3), None),
            Prefill(slice(141, 142), own, slice(3, 4), layer.cache(1, 30).view(0, 20)),
            Prefill(slice(142, 151), own, slice(4, 6), layer.cache(1, 3)),
            Prefill(slice(151, 154), own, slice(6, 7), None),
        ]

    layer.compare(154, prefills, lambda own: flash.flash_prefills(prefills(own), layer.device))
