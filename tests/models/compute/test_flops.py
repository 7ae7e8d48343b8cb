"""MFU, against torch's own count of the operations."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from async_rlhf.models.compute import flops
from async_rlhf.models.compute.packing import ModelInput
from async_rlhf.models.roles import trained
from async_rlhf.models.roles.actor import Actor
from testkit.training import train_step
from tests.models.support import CPU, make_config, make_experiences


@pytest.mark.parametrize(
    ("kind", "options"),
    [("gpt2", {}), ("qwen", {}), ("qwen", {"ds.lora.rank": 4}), ("moe", {"ds.experts_implementation": "eager"})],
)
def test_the_count_is_that_of_the_products_that_an_update_runs(model_of, kind, options):
    actor, experiences = Actor(make_config(model_of(kind), options), CPU, 1), make_experiences()
    actor.network.model.enable_input_require_grads()  # or with LoRA the first of two layers would do less
    with FlopCounterMode(display=False) as counter:
        train_step(actor, experiences)
    products = sum(count for op, count in counter.get_flop_counts()["Global"].items() if "attention" not in str(op))
    counted = flops.training_flops(actor.network.model, [ModelInput.of_actions(e.trajectory.last) for e in experiences])
    assert 1.0 <= counted / products < 1.06  # attention adds a few percent at these lengths


def test_attention_grows_with_the_square_of_the_length_until_it_meets_a_window(model_of):
    def growth(kind):
        model = Actor(make_config(model_of(kind)), CPU, 1).network.model
        a, b, c = (flops.training_flops(model, [ModelInput.of_last_token([5] * length)]) for length in (100, 200, 300))
        return (c - b) - (b - a)

    per_layer = 12 * 4 * 32 * 100**2
    assert growth("llama") == 2 * per_layer
    assert growth("gemma2") == per_layer  # one of its two layers slides


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H20", 148),
        ("NVIDIA H200", 989),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A10G", None),
        ("NVIDIA L40S", 362),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_a_gpu_is_known_by_whole_words_of_its_name(monkeypatch, name, tflops):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert flops.peak_flops(torch.device("cuda", 0)) == (tflops and tflops * 1e12)


def test_mfu_is_logged_only_where_the_peak_is_known(model_of, monkeypatch):
    actor, experiences = Actor(make_config(model_of("llama"), {"train.max_epochs": 2}), CPU, 4), make_experiences()
    assert "mfu" not in train_step(actor, experiences)
    monkeypatch.setattr(trained, "peak_flops", lambda device: 1e9)
    monkeypatch.setattr(trained, "monotonic", iter([10.0, 11.0, 11.0, 14.0]).__next__)
    once = flops.training_flops(actor.network.model, [ModelInput.of_actions(e.trajectory.last) for e in experiences])
    assert train_step(actor, experiences)["mfu"] == pytest.approx(2 * once / 4e9)
