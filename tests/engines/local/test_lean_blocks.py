"""A lean block gives the numbers of the block that it stands for."""

from functools import partial

import pytest
import torch

from async_rlhf.engines.local import choice, switch
from async_rlhf.engines.local.attention import IMPLEMENTATION, DecodeStep, Prefill
from async_rlhf.engines.local.cache import Cache
from async_rlhf.engines.local.lean_blocks import FAMILIES, lean_blocks
from async_rlhf.engines.local.runners import PackedRunner
from async_rlhf.models.compute.fused import use_fused_layers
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


@pytest.mark.parametrize("where", ["subclass", "class", "instance"])
@pytest.mark.parametrize("name", ["", "self_attn", "mlp"])
def test_a_part_with_another_forward_is_not_passed_over(monkeypatch, name, where):
    part = (model := build("llama")).model.layers[0].get_submodule(name)
    stock = type(part).forward

    def forward(self, *args, **kwargs):
        output = stock(self, *args, **kwargs)
        return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output

    if where == "subclass":
        part.__class__ = type("Doubled", (type(part),), {"forward": forward})
    elif where == "class":
        monkeypatch.setattr(type(part), "forward", forward)
    else:
        part.forward = partial(forward, part)
    lean = choice._trial(PackedRunner(model, CPU.torch, None), model, CPU)
    monkeypatch.setattr(switch, "lean_blocks", lambda model: ())
    assert torch.equal(lean, choice._trial(PackedRunner(model, CPU.torch, None), model, CPU))


def test_fused_layers_leave_a_block_lean():
    use_fused_layers(model := build("llama"))
    assert [bool(lean._dense) for _, lean in lean_blocks(model)] == [True, True]


def test_an_images_tokens_see_ahead_in_a_model_whose_images_are_two_way():
    model, ids = build("llama"), torch.tensor([[5, 9, 20, 7]])
    (cache := Cache()).resize(1, 4)
    step = DecodeStep([Prefill(slice(4), cache, slice(1), None, [(0, 4)])], frozenset({"full_attention"}))
    with torch.inference_mode():
        expected = model(ids, attention_mask=torch.zeros(1, 1, 4, 4)).logits
        with switch.decoding(model, IMPLEMENTATION):
            logits = model(ids, attention_mask=torch.ones_like(ids), use_cache=False, rollout_step=step).logits
    torch.testing.assert_close(logits, expected)
