"""A lean block gives the numbers of the block that it stands for."""

import pytest
import torch

from async_rlhf.engines.local import choice, switch
from async_rlhf.engines.local.lean_blocks import FAMILIES, lean_blocks
from async_rlhf.engines.local.runners import PackedRunner
from async_rlhf.models.device import Device
from tests.engines.local.support import CPU, build

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
OPTIONS = {
    "mistral": {"sliding_window": 3},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [0]},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_gives_the_very_logits_of_the_models_own_blocks(monkeypatch, family, dtype):
    model, device = build(family, head_dim=16, **OPTIONS.get(family, {})).to(dtype), Device(CPU.torch, dtype)
    for vector in (parameter for parameter in model.parameters() if parameter.dim() == 1):
        vector.data.normal_()  # norms and biases start neutral
    assert len(list(lean_blocks(model))) == 2
    lean = choice._trial(PackedRunner(model, device.torch, None), model, device)
    monkeypatch.setattr(switch, "lean_blocks", lambda model: ())
    assert torch.equal(lean, choice._trial(PackedRunner(model, device.torch, None), model, device))


@pytest.mark.parametrize("name", ["input_layernorm", "self_attn", "self_attn.v_proj", "mlp", "mlp.act_fn"])
def test_a_block_with_a_hook_inside_keeps_its_own_forward(name):
    first, second = (model := build("llama")).model.layers
    first.get_submodule(name).register_forward_pre_hook(lambda *_: None)
    assert [block for block, _ in lean_blocks(model)] == [second]
