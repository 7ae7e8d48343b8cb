"""Fused layers give what the model's own give, and keep less. A layer that computes anything else stays as it is."""

import weakref
from copy import deepcopy

import pytest
import torch
import transformers
from torch import nn
from transformers.models.gemma2.modeling_gemma2 import Gemma2MLP, Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from async_rlhf.models.compute.fused import use_fused_layers

SIZES = {"hidden_size": 16, "intermediate_size": 40, "num_attention_heads": 2}
LAYERS = {
    "norm": lambda: LlamaRMSNorm(16, 1e-2),
    "norm from 1": lambda: Gemma2RMSNorm(16),
    "silu": lambda: LlamaMLP(transformers.LlamaConfig(**SIZES, mlp_bias=True)),
    "gelu": lambda: Gemma2MLP(transformers.Gemma2Config(**SIZES)),
}


def results(layer, x, grad):
    x = x.clone().requires_grad_()
    output = layer(x)
    return output, *torch.autograd.grad(output, [x, *layer.parameters()], grad)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
@pytest.mark.parametrize("name", LAYERS)
def test_a_fused_layer_gives_the_same_outputs_and_gradients(name, dtype, error, device):
    torch.manual_seed(0)
    plain, x, grad = LAYERS[name](), 3 * torch.randn(2, 7, 16), torch.randn(2, 7, 16)
    for parameter in plain.parameters():
        nn.init.normal_(parameter, std=0.4)
    fused = deepcopy(plain).to(device, dtype)
    use_fused_layers(fused)
    assert "forward" in vars(fused)
    actual = results(fused, x.to(device, dtype), grad.to(device, dtype))
    for own, expected in zip(actual, results(plain, x, grad), strict=True):
        assert own.dtype == dtype
        assert (own.cpu() - expected).norm() < error * expected.norm()
    with torch.no_grad():
        assert torch.equal(fused(x.to(device, dtype)), actual[0]), "scoring gives the update's numbers"


def test_a_gated_block_keeps_two_tensors_of_its_inner_width_until_the_backward_pass():
    layer, seen = LAYERS["silu"](), {}
    use_fused_layers(layer)

    def note(name, tensor):
        seen[name] = weakref.ref(tensor.untyped_storage())

    layer.gate_proj.register_forward_hook(lambda _, args, output: note("gates", output))
    layer.up_proj.register_forward_hook(lambda _, args, output: note("values", output))
    layer.down_proj.register_forward_hook(lambda _, args, output: note("product", args[0]))
    loss = layer(torch.randn(1, 5, 16)).sum()
    assert {name: bool(storage()) for name, storage in seen.items()} == {
        "gates": True,
        "values": True,
        "product": False,
    }
    loss.backward()
    assert not any(storage() for storage in seen.values())


class ClampedMLP(LlamaMLP):
    """As gpt-oss and its kin limit their gates."""

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=30)) * self.up_proj(x))


class ScaledMLP(LlamaMLP):
    """As Inkling's, whose trained factor starts where no trial can see it."""

    def __init__(self, config):
        super().__init__(config)
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return super().forward(x) * self.scale


class CentredRMSNorm(LlamaRMSNorm):
    """A layer norm under another name."""

    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


class OutsideRMSNorm(LlamaRMSNorm):
    """Its epsilon is outside the root."""

    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class GatedRMSNorm(LlamaRMSNorm):
    """As recurrent layers have."""

    def forward(self, x, gate=None):
        return super().forward(x if gate is None else x * gate)


def test_layers_that_only_look_alike_compute_as_before():
    others = [CentredRMSNorm(16), OutsideRMSNorm(16), ClampedMLP(transformers.LlamaConfig(**SIZES))]
    others.append(LlamaMLP(transformers.LlamaConfig(**SIZES, hidden_act="gelu")))
    others.append(ScaledMLP(transformers.LlamaConfig(**SIZES)))
    gated, (x, gate) = GatedRMSNorm(16), torch.randn(2, 3, 16)
    expected = gated(x, gate=gate)
    use_fused_layers(nn.ModuleList([*others, gated]))
    assert not any("forward" in vars(layer) for layer in others)
    assert torch.equal(gated(x, gate=gate), expected)


@pytest.mark.parametrize(("name", "argument"), [("norm", "hidden_states"), ("silu", "x")])
def test_a_fused_layer_takes_its_input_by_its_own_name(name, argument):
    layer, x = LAYERS[name](), torch.randn(3, 16)
    expected = layer(x)
    use_fused_layers(layer)
    assert torch.equal(layer(**{argument: x}), expected)
