"""The steps of the head's softmax keep float32's digits, on logits of any type."""

import pytest
import torch

from async_rlhf.models.compute.head import BARRED_LOGIT
from async_rlhf.models.compute.softmax import masses, scaled_shares


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_masses_and_shares_equal_their_definitions(dtype, device):
    torch.manual_seed(0)
    logits, factor = (5 * torch.randn(6, 301) + 100).to(device, dtype), torch.randn(6, 1, device=device)
    if dtype == torch.float32:
        logits[0, ::2] = logits[1] = BARRED_LOGIT
    exact = logits.double()
    top = exact.amax(1, keepdim=True)
    mass = (exact - top).exp()
    expected = [each.float() for each in (top, mass.sum(1, keepdim=True), (mass * exact).sum(1, keepdim=True))]
    torch.testing.assert_close(masses(logits, weighted=True), expected)
    assert torch.equal(masses(logits, weighted=False)[1], masses(logits, weighted=True)[1])
    torch.testing.assert_close(scaled_shares(logits, top.float(), factor), (mass * factor).float())
