"""Attention by products in bf16, against torch's own in float32."""

import pytest
import torch
import torch.nn.functional as F

from async_rlhf.models.compute.stack_products import attend_by_products


@pytest.mark.parametrize(("key_heads", "value_width"), [(6, 16), (2, 16), (1, 8)])
def test_large_scores_are_not_rounded_and_the_gradient_is_right(key_heads, value_width):
    generator = torch.Generator().manual_seed(0)

    def drawn(tokens, heads, width, mean=0):
        states = (torch.randn(3, tokens, heads, width, generator=generator) + mean).bfloat16().float()
        return states.transpose(1, 2).requires_grad_()

    # Scores of about 150, as GPT-2 has, whose rounding to bf16 would change a weight by a tenth.
    inputs = drawn(5, 6, 16, mean=3), drawn(9, key_heads, 16, mean=3), drawn(9, key_heads, value_width)
    mask = torch.stack([torch.ones(5, 9, dtype=torch.bool).tril(prefix) for prefix in (4, 2, 0)])[:, None]
    grad = drawn(5, 6, value_width)
    found = attend_by_products(*inputs, mask, 0.25)
    expected = F.scaled_dot_product_attention(*inputs, mask, scale=0.25, enable_gqa=True)

    assert (found - expected).norm() < 0.004 * expected.norm()
    for ours, theirs in zip(*(torch.autograd.grad(each, inputs, grad) for each in (found, expected)), strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()
