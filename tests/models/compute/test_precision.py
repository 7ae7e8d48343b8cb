"""In mixed precision every role computes alike, whether its weights are float32 masters or were loaded narrow."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from async_rlhf.models import device
from async_rlhf.models.compute import kernels
from async_rlhf.models.compute.precision import kept_in_float32
from async_rlhf.models.device import Device
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.reference import AdapterOffReference, Reference
from testkit import architectures
from testkit.training import train_step
from tests.models.support import HALF, first_gradients, make_config, make_experiences, make_trajectories

BF16 = {"cluster.cpu_dtype": "bf16"}
QUICK = ("llama", "glm4_moe")  # the second keeps its routers in float32


def assert_same_scores(first, second):
    for a, b in zip(first.forward(make_trajectories()), second.forward(make_trajectories()), strict=True):
        np.testing.assert_array_equal(a, b)


def test_the_option_gives_a_cpu_the_precision_of_a_gpu():
    config = make_config("gpt2", BF16)
    assert Device.detect(config, gpu=False).compute_dtype == Device.detect(config, gpu=True).compute_dtype


@pytest.mark.parametrize(
    "kind",
    [kind if kind in QUICK else pytest.param(kind, marks=pytest.mark.slow) for kind in architectures.ARCHITECTURES],
)
def test_the_actor_and_the_reference_agree_exactly_before_any_update(kind, tmp_path):
    config = make_config(architectures.save(tmp_path, kind), BF16)
    assert_same_scores(Actor(config, HALF, 1), Reference(config, HALF))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_training_forward_agrees_too_and_so_does_lora(model_of, dtype):
    config, half = make_config(model_of("gpt2"), {"algo.kl.use_loss": True}), Device(HALF.torch, dtype)
    reference, adapted = Reference(config, half), Actor(config.updated({"ds.lora.rank": 2}), half, 1)
    assert_same_scores(AdapterOffReference(adapted), reference)
    experiences = make_experiences()
    for experience, scores in zip(experiences, reference.forward(make_trajectories()), strict=True):
        experience.ref_log_probs[:] = scores
    assert train_step(Actor(config, half, 1), experiences, 0.1)["kl"] == 0


def test_gradients_of_micro_batches_add_up_in_float32(model_of):
    """In bfloat16 a sum stops growing once its terms are a 256th of it."""
    options = BF16 | {"actor.max_norm": 0, "train.micro_batch_size": 1, "train.batch_size": 300}
    one, many = (Actor(make_config(model_of("qwen"), options), HALF, 1) for _ in range(2))
    sample = make_experiences()[-1:]
    train_step(one, sample)
    train_step(many, sample * 256)  # a power of two, so that each share is exact
    torch.testing.assert_close(first_gradients(many), first_gradients(one), rtol=1e-4, atol=1e-7)
    assert {parameter.dtype for parameter in many.network.model.parameters()} == {torch.float32}


def test_what_stays_in_float32_is_what_transformers_leaves_there(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        architectures.save(tmp_path, "glm4_moe"), dtype="bfloat16"
    )
    wide = {name for name, tensor in model.state_dict().items() if tensor.dtype == torch.float32}
    assert wide and wide == set(filter(kept_in_float32(model, torch.bfloat16).search, model.state_dict()))


def test_emulated_products_give_what_torch_gives_in_bfloat16(monkeypatch):
    monkeypatch.setattr(device, "cpu_has_bfloat16", lambda: False)
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(48, 24).bfloat16(), torch.randn(2, 5, 48).bfloat16().requires_grad_()
    plain = F.linear(x, layer.weight, layer.bias)
    kernels.use_fast_kernels(torch.nn.Sequential(layer))
    fast, inputs = layer(x), (x, layer.weight, layer.bias)
    assert fast.grad_fn.name() == "_LinearBackward"
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, plain.detach()) for out in (fast, plain)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_prepared_weight_gives_the_plain_product(dtype):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(256, 320).to(dtype).requires_grad_(False), torch.randn(1, 7, 256).to(dtype)
    if (product := kernels.prepacked(layer.weight, layer.bias)) is None:
        pytest.skip("needs cores on which oneDNN packs weights")
    with Device(HALF.torch, dtype).autocast():
        torch.testing.assert_close(product(x), layer(x))
