"""Attention over the cache, on its own."""

import torch

from async_rlhf.engines.local.attention import Decode, DecodeStep, Kernel, Prefill
from async_rlhf.engines.local.cache import Cache


def causal(batch, head, query, key):
    return key <= query


@torch.inference_mode()
def test_scores_are_not_rounded_to_16_bits_in_a_prompt_after_a_prefix_or_in_decoding():
    """Keys with a large bias, as Qwen2 has, give scores whose differences 16 bits cannot hold."""
    torch.manual_seed(0)
    query, key, value = (torch.randn(9, heads, 16).bfloat16() for heads in (4, 2, 2))
    query[..., 0], key[..., 0] = 64, 128
    (cache := Cache()).resize(1, 12)

    def attend(part, span):
        return DecodeStep([part], frozenset()).attend(
            query[span], key[span], value[span], causal, Kernel(0.25, None, None)
        )

    with torch.autocast("cpu", torch.bfloat16):
        found = [
            attend(Prefill(slice(5), cache, slice(1), None), slice(5)),
            attend(Prefill(slice(3), cache, slice(1), cache.view(0, 5)), slice(5, 8)),
            attend(Decode(slice(1), cache, torch.tensor([8]), 9), slice(8, 9)),
        ]
    exact = (tensor.double().transpose(0, 1) for tensor in (query, key, value))
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(torch.cat(found).double(), expected.transpose(0, 1), atol=0.03, rtol=0)
