import pytest
import torch

from async_rlhf.models.adapters.lora import round_fairly


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("update", [1e-6, -1e-6])
def test_a_small_update_to_narrow_weights_survives_on_average(dtype, update):
    base = (0.02 * torch.randn(1000, 1000, generator=torch.Generator().manual_seed(0))).to(dtype)
    merged = round_fairly(base.float() + update, dtype, seed=1)
    assert ((base.float() + update).to(dtype).float() - base).mean() / update < 0.5
    assert (merged.float() - base).mean().item() == pytest.approx(update, rel=0.05)
    assert torch.equal(merged, round_fairly(base.float() + update, dtype, seed=1))
    assert torch.equal(round_fairly(base.float(), dtype, seed=1), base)
