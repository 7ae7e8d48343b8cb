"""Layers on packed weights give what the layers themselves give."""

import pytest
import torch

from async_rlhf.engines.local import packed_layers
from async_rlhf.engines.local.switch import decoding
from tests.engines.local.support import build


@pytest.fixture
def products(monkeypatch):
    """The width of each product so far. It packs layers of any size, on any cores."""
    widths = []

    def prepacked(weight, bias):
        return lambda x: widths.append(len(weight)) or torch.nn.functional.linear(x, weight, bias)

    monkeypatch.setattr(packed_layers, "prepacked", prepacked)
    return widths


@pytest.mark.parametrize("lora", [False, True])
def test_layers_with_one_input_take_one_product(products, lora):
    model, ids = build("mistral", num_hidden_layers=1, intermediate_size=40), torch.tensor([[5, 9, 20]])
    attention = model.model.layers[0].self_attn
    attention.k_proj.bias, attention.v_proj.bias = None, torch.nn.Parameter(torch.randn(16))
    if lora:
        import peft

        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False), model)
    expected = model(ids).logits
    with decoding(model, "eager", packed_layers.pack_weights(model, torch.float32)), torch.inference_mode():
        torch.testing.assert_close(model(ids).logits, expected)
    assert products == [32 + 16 + 16, *([2, 16] if lora else []), 32, 2 * 40, 32, 64]


def test_an_actors_float32_factors_decode_in_bf16():
    """A rank of 16 on 4,096 inputs is large enough to be packed."""
    import peft

    model, ids = build("mistral", num_hidden_layers=1, intermediate_size=4096).bfloat16(), torch.tensor([[5, 9, 20]])
    peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules=["down_proj"], init_lora_weights=False), model)
    layer = model.model.layers[0].mlp.down_proj
    layer.lora_A.float(), layer.lora_B.float()
    layer.cast_input_dtype_enabled = False  # as in the actor
    packed = packed_layers.pack_weights(model, torch.bfloat16)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        expected = model(ids).logits
        with decoding(model, "eager", packed):
            torch.testing.assert_close(model(ids).logits, expected, atol=0.03, rtol=0)


@torch.inference_mode()
def test_joint_layers_are_right_on_other_inputs_and_in_any_order(products):
    model = build("mistral")
    attention, packed = model.model.layers[0].self_attn, packed_layers.pack_weights(model, torch.float32)
    first, second = torch.randn(2, 1, 3, 32)
    for name, x in [("k", first), ("q", second), ("k", second), ("k", second), ("v", first), ("q", first)]:
        layer = attention.get_submodule(f"{name}_proj")
        output = packed[layer](x)
        torch.testing.assert_close(output, layer(x))
        assert output.is_contiguous()
        output.zero_()  # as adapters write to it
