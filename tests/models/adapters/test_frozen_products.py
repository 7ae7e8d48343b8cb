"""Under LoRA, a frozen matrix costs one product each way, and nothing is kept for its gradient."""

import math
from collections import Counter

import pytest
import torch
from torch.profiler import profile

from async_rlhf.models.compute import kernels
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.reference import AdapterOffReference, Reference
from testkit.training import train_step
from tests.models.support import CPU, HALF, make_config, make_experiences, make_trajectories

RANK = 3  # no other size of the model
PRODUCTS = {"aten::mm": 0, "aten::addmm": 1, "mkldnn::_linear_pointwise": 0, "aten::mkldnn_linear_backward_weights": 0}


def products(work):
    """How many multiplications the work does in products with an adapter's factor, and in all others."""
    with profile(record_shapes=True) as trace:
        work()
    counts = Counter()
    for event in trace.events():
        if event.name in PRODUCTS:
            first, second = event.input_shapes[PRODUCTS[event.name] :][:2]
            shared = first[0] if "backward_weights" in event.name else first[-1]
            size = math.prod(first) * math.prod(second) // shared
            counts["adapter" if RANK in (*first, *second) else "base"] += size
    return counts


@pytest.fixture(params=["float32", "oneDNN", "bf16"])
def device(request, monkeypatch):
    if request.param == "oneDNN":
        if not torch.backends.mkldnn.is_available():
            pytest.skip("needs oneDNN")
        monkeypatch.setattr(kernels, "prefers_onednn", lambda *_: True)  # tiny products would not use it
    return HALF if request.param == "bf16" else CPU


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_update_takes_two_products_for_a_frozen_matrix_and_three_for_a_trained_one(model_of, kind, device):
    config = make_config(model_of(kind))
    reference, whole = Reference(config, device), Actor(config, device, 1)
    adapted = Actor(config.updated({"ds.lora.rank": RANK}), device, 1)
    forward = products(lambda: reference.forward(make_trajectories()))["base"]
    assert products(lambda: train_step(whole, make_experiences())) == {"base": 3 * forward}
    assert forward < products(lambda: train_step(adapted, make_experiences()))["base"] <= 2 * forward
    assert products(lambda: AdapterOffReference(adapted).forward(make_trajectories())) == {"base": forward}


def test_a_frozen_product_keeps_only_its_weight(model_of, device):
    network = Actor(make_config(model_of("llama"), {"ds.lora.rank": RANK}), device, 1).network
    layer, kept = network.model.model.layers[0].self_attn.q_proj.base_layer, []
    x = torch.ones(1, 5, layer.in_features, dtype=device.compute_dtype, requires_grad=True)
    with network.computing(), torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        assert network.run(lambda: layer(x)).requires_grad
    assert x.data_ptr() not in [tensor.data_ptr() for tensor in kept]
    assert [tensor.numel() for tensor in kept] == [layer.weight.numel()]
