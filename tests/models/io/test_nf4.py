"""--ds.load_in_4bit, against plain transformers on weights that bitsandbytes has rounded."""

import asyncio
import gc
import importlib.util
import json
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from torch import nn
from transformers.pytorch_utils import Conv1D

from async_rlhf.engines.local.packed_layers import pack_weights
from async_rlhf.errors import OptionsError
from async_rlhf.models.compute.flops import training_flops
from async_rlhf.models.compute.packing import ModelInput
from async_rlhf.models.device import Device
from async_rlhf.models.io import nf4_loading
from async_rlhf.models.io.checks import check_models
from async_rlhf.models.io.nf4 import PackedWeight, pack, packed_weights
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.critic import Critic
from async_rlhf.models.roles.reference import AdapterOffReference, Reference
from async_rlhf.models.roles.reward import RewardModel
from testkit import tiny
from testkit.training import train_step
from tests import quantized
from tests.models import matrix
from tests.models.adapters.support import save_adapter
from tests.models.matrix import own_model, own_scores, same, weights_of
from tests.models.parallel.support import assert_same_as_one_rank
from tests.models.support import (
    CPU,
    HALF,
    assert_close,
    first_gradients,
    make_config,
    make_experiences,
    make_trajectories,
    save_encoder,
)

NF4 = {"ds.lora.rank": 4, "ds.load_in_4bit": True}
SAMPLES = make_trajectories()
OTHER_KINDS = ("llama4", "qwen3_5_moe", "gemma4", "mistral3", "gpt_oss", "deepseek_v3")


def through_nf4(weight):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(weight.detach().contiguous(), blocksize=64, quant_type="nf4"))


def save_rounded(path, folder):
    """A plain model with the values that the flag should give the one at `path`."""
    model = own_model(path)
    for name, weight in model.named_parameters():
        layer, parts = model.get_submodule(name.rpartition(".")[0]), set(name.split("."))
        is_matrix = weight.dim() == 2 and isinstance(layer, nn.Linear | Conv1D)
        in_block = parts & {"layers", "h", "layer"} and not parts & {"gate", "router"} and "vis" not in name
        if in_block and "audio" not in name and (is_matrix or ("experts" in parts and weight.dim() == 3)):
            weight.data = through_nf4(weight)
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return str(folder)


def save(folder, kind):
    return matrix.disturb(tiny.save_model(folder, kind)) if kind == "gpt2" else matrix.save(folder, kind)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A base, the export of an update on it in 4 bits, and the log-probs after that update."""
    folder = tmp_path_factory.mktemp("nf4")
    path = matrix.disturb(tiny.save_model(folder / "model"))
    actor = Actor(make_config(path, NF4), CPU, 1)
    train_step(actor, make_experiences())
    actor.export(folder / "export")
    return path, str(folder / "export"), actor.forward(SAMPLES)


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe", *(pytest.param(k, marks=pytest.mark.slow) for k in OTHER_KINDS)])
def test_it_trains_samples_and_exports_as_lora_on_the_rounded_model_does(kind, tmp_path):
    path = save(tmp_path / "model", kind)
    rounded = save_rounded(path, tmp_path / "rounded")
    actor, plain = Actor(make_config(path, NF4), CPU, 1), Actor(make_config(rounded, matrix.LORA), CPU, 1)
    before = actor.forward(SAMPLES)
    same(before, own_scores(own_model(rounded)))
    assert abs(before[0] - own_scores(own_model(path))[0]).max() > 2e-3
    rows = [ModelInput.of_actions(sample.last) for sample in SAMPLES]
    assert training_flops(actor.network.model, rows) == training_flops(plain.network.model, rows)

    for role in (actor, plain):
        train_step(role, make_experiences())
    assert_close(first_gradients(actor), first_gradients(plain))
    after = actor.forward(SAMPLES)
    assert abs(after[0] - before[0]).max() > 2e-3
    same(AdapterOffReference(actor).forward(SAMPLES), before)

    actor.export(export := tmp_path / "export")
    assert {name: t.shape for name, t in weights_of(export).items()} == {
        n: t.shape for n, t in weights_of(path).items()
    }
    same(own_scores(own_model(export)), after)
    same(Reference(make_config(f"{export}/adapter"), CPU).forward(SAMPLES), after)
    asyncio.run(matrix.check_engines(actor, own_model(export)))


@pytest.mark.parametrize("shape", [(1, 1), (7, 9), (3, 5, 13), (64, 64)])
def test_any_shape_takes_four_and_a_half_bits_and_gets_the_published_levels(shape):
    # From appendix E of the QLoRA paper.
    levels = torch.tensor([-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0])
    levels = torch.cat([levels, torch.tensor([0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1])])
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    groups = weight.flatten().split(64)
    nearest = [levels[(g[:, None] / g.abs().max() - levels).abs().argmin(1)] * g.abs().max() for g in groups]
    packed = pack(weight)
    assert packed.nbytes == 36 * len(groups)
    unpacked = PackedWeight(nn.Module(), "weight", weight.shape, torch.float32).unpack(packed)
    assert_close((unpacked - weight).abs(), (torch.cat(nearest).view(shape) - weight).abs(), atol=3e-4)


def test_no_plain_matrix_outlasts_its_packing_or_its_block(trained, monkeypatch):
    made, most = [], [0]

    def count(tensor):
        gc.collect(0)
        most[0] = max(most[0], sum(each() is not None for each in made))
        made.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    # In bf16, so that each matrix is a copy, and no view of its file.
    path = trained[0] + "-bf16"
    own_model(trained[0]).bfloat16().save_pretrained(path)
    tiny.make_tokenizer().save_pretrained(path)
    monkeypatch.setattr(nf4_loading, "pack", lambda weight: pack(count(weight)))
    actor = Actor(make_config(path, NF4), CPU, 1)
    assert (len(made), most[0]) == (14, 0)

    unpack = PackedWeight.unpack
    monkeypatch.setattr(PackedWeight, "unpack", lambda *arguments: count(unpack(*arguments)))
    train_step(actor, make_experiences())
    assert most[0] == 6  # the others of a block's seven


def test_the_engine_makes_no_copy_of_a_packed_layer(trained, monkeypatch):
    monkeypatch.setattr("async_rlhf.engines.local.packed_layers.prepacked", lambda weight, bias: print)
    model = Reference(make_config(trained[0], NF4), CPU).network.model
    assert list(pack_weights(model, model.lm_head.weight.dtype)) == [model.lm_head]


def test_the_codes_are_the_same_in_every_compute_type(trained):
    def codes(device):
        model = Reference(make_config(trained[0], NF4), device).network.model
        return [weight.parameter for weight in packed_weights(model)]

    assert len(codes(CPU)) == 14
    assert_close(codes(HALF), codes(CPU), 0, 0)
    assert_close(codes(Device(CPU.torch, torch.float16)), codes(CPU), 0, 0)


@pytest.mark.parametrize("part", ["", "/adapter"])
@pytest.mark.parametrize("options", [{}, matrix.LORA, NF4], ids=["whole", "lora", "nf4"])
def test_a_next_stage_starts_with_the_trained_weights(trained, part, options, tmp_path):
    _, export, scores = trained
    actor = Actor(make_config(export + part, options), CPU, 1)
    same(actor.forward(SAMPLES), scores)
    assert bool(packed_weights(actor.network.model)) == (options is NF4)
    train_step(actor, make_experiences())
    actor.export(tmp_path)
    for saved in (tmp_path, *tmp_path.glob("adapter")):
        same(Reference(make_config(str(saved)), CPU).forward(SAMPLES), actor.forward(SAMPLES))


def test_a_merged_model_without_its_adapter_is_not_packed_again(trained, tmp_path):
    shutil.copytree(trained[1], tmp_path / "merged", ignore=shutil.ignore_patterns("adapter"))
    with pytest.raises(OptionsError, match=r"would round most of what it has learnt away. Name the adapter"):
        check_models(make_config(str(tmp_path / "merged"), NF4))


def test_peft_loads_the_adapter_without_a_warning(trained, tmp_path, recwarn):
    path, export, scores = trained
    same(own_scores(PeftModel.from_pretrained(own_model(save_rounded(path, tmp_path)), f"{export}/adapter")), scores)
    assert not [warning for warning in recwarn if "peft" in warning.filename]


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("gpt2", {"fan_in_fan_out": True}),
        *(
            pytest.param(kind, {"target_parameters": ["gate_up_proj", "down_proj"]}, marks=pytest.mark.slow)
            for kind in ("qwen3_moe", "gpt_oss", "llama4")  # each has a square one
        ),
    ],
)
def test_an_adapter_from_elsewhere_is_added_to_the_packed_base(kind, targets, tmp_path):
    path = save(tmp_path / "model", kind)
    model = own_model(save_rounded(path, tmp_path / "rounded"))
    model.name_or_path = path
    if "target_parameters" in targets:
        targets = targets | {"target_modules": r".*language_model.*o_proj|model\.layers.*o_proj"}
    tuned = save_adapter(model, tmp_path / "adapter", **targets)
    same(Reference(make_config(str(tmp_path / "adapter"), NF4), CPU).forward(SAMPLES), own_scores(tuned))


def test_an_adapter_that_is_no_low_rank_sum_is_refused(trained, tmp_path):
    save_adapter(own_model(trained[0]), tmp_path, use_dora=True)
    with pytest.raises(OptionsError, match=r"changes .*down_proj.weight by more than plain LoRA.*async-rlhf export"):
        Reference(make_config(str(tmp_path), NF4), CPU)


def test_the_critic_and_the_frozen_roles_are_packed_too(tiny_model, tmp_path):
    policy, judge = tiny_model(), tiny_model(classifier=True, num_labels=1)
    paths = {"packed": (policy, judge)}
    paths["plain"] = save_rounded(policy, tmp_path / "policy"), save_rounded(judge, tmp_path / "judge")
    outputs = {}
    for name, (actor, reward) in paths.items():
        models = {"reward.model_name_or_path": reward, "teacher.model_name_or_path": actor}
        config = make_config(actor, NF4 | models | {"ds.load_in_4bit": name == "packed"})
        roles = critic, *_ = Critic(config, CPU, 1), Reference(config, CPU, "teacher"), RewardModel(config, CPU)
        assert {len(packed_weights(role.network.model)) for role in roles} == {14 * (name == "packed")}
        train_step(critic, make_experiences())
        outputs[name] = [role.forward(SAMPLES) for role in roles]
    same(*outputs.values())

    (critic := Critic(make_config(policy, NF4), CPU, 1)).network.model.score.weight.data.fill_(0.1)
    train_step(critic, make_experiences())
    critic.export(tmp_path / "critic")
    for options in ({}, NF4):
        config = make_config(policy, options | {"critic.model_name_or_path": str(tmp_path / "critic")})
        same(Critic(config, CPU, 1).forward(SAMPLES), critic.forward(SAMPLES))


def test_an_encoder_is_packed_as_a_reward_model(tiny_model, tmp_path):
    judge = save_encoder(tmp_path / "judge")
    configs = [
        make_config(tiny_model(), options | {"reward.model_name_or_path": path, "reward.class_label": "good"})
        for path, options in ((judge, NF4), (save_rounded(judge, tmp_path / "rounded"), {}))
    ]
    tiny.make_tokenizer(add_bos=True, reverse=True).save_pretrained(tmp_path / "rounded")
    same(*(RewardModel(config, CPU).forward(SAMPLES) for config in configs))


def test_a_model_that_is_stored_in_fp8_is_packed(trained, tmp_path):
    paths = quantized.save(trained[0], tmp_path, "fp8")
    same(*(Reference(make_config(path, NF4), CPU).forward(SAMPLES) for path in paths))


def test_weights_that_do_not_fit_are_named(tmp_path):
    file = Path(tiny.save_model(tmp_path), "config.json")
    settings = json.loads(file.read_text())
    for change in ({"num_hidden_layers": 3}, {"intermediate_size": 64}):
        file.write_text(json.dumps(settings | change))
        with pytest.raises(OptionsError, match=r"has no fitting weights for .*mlp\.down_proj"):
            Reference(make_config(str(tmp_path), NF4), CPU)


def test_what_cannot_work_is_refused_with_the_remedy(trained, monkeypatch):
    path, export, _ = trained
    with pytest.raises(OptionsError, match=r"--ds.load_in_4bit freezes.*Set --ds.lora.rank"):
        make_config(path, {"ds.load_in_4bit": True})
    with pytest.raises(OptionsError, match=r"--ds.tensor_parallel_size cannot split.*--ds.load_in_4bit"):
        make_config(path, NF4 | {"ds.tensor_parallel_size": 2})
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name == "bitsandbytes" else find(name, *a)
    )
    for config in (make_config(path, NF4), make_config(f"{export}/adapter")):
        with pytest.raises(OptionsError, match=r"needs bitsandbytes.*nf4 extra"):
            check_models(config)
    check_models(make_config(export))


def train_and_export(config, folder, device):
    actor = Actor(config, device, 1)
    before = actor.forward(SAMPLES)
    train_step(actor, make_experiences())
    actor.export(folder)
    return before, actor.forward(SAMPLES)


@pytest.mark.slow
def test_two_ranks_train_on_the_same_base(two_ranks, trained, tmp_path):
    _, export, scores = trained
    if torch.__version__ < "2.13":
        with pytest.raises(Exception, match=r"needs torch 2.13"):
            two_ranks(train_and_export, make_config(export, NF4), tmp_path, CPU)
        return
    assert_same_as_one_rank(two_ranks, Actor, matrix.save(tmp_path / "experts", "qwen3_moe"), NF4, {})
    assert_same_as_one_rank(two_ranks, Critic, trained[0], NF4, {"ds.zero_stage": 2})
    for device, tolerance in ((CPU, 2e-4), (HALF, 0.1)):
        before, after = two_ranks(train_and_export, make_config(export, NF4), tmp_path / "export", device)[0]
        assert_close(before, scores, atol=tolerance)
        assert_close(own_scores(own_model(tmp_path / "export").float()), after, atol=tolerance)


@pytest.mark.gpu
def test_a_gpu_has_the_same_base_and_offloads_it(trained, tmp_path):
    gpu, config = (
        Device(torch.device("cuda", 0), torch.bfloat16),
        make_config(trained[0], NF4 | {"ds.enable_sleep": True}),
    )
    actor, on_cpu = Actor(config, gpu, 1), Actor(config, HALF, 1)
    weights = [dict(role.weights(torch.bfloat16, checkpoint_names=False)) for role in (actor, on_cpu)]
    torch.testing.assert_close(*weights, check_device=False)
    train_step(actor, make_experiences())
    scores = actor.forward(SAMPLES)
    actor.vacate()
    assert all(weight.parameter.is_cpu for weight in packed_weights(actor.network.model))
    assert_close(actor.forward(SAMPLES), scores)
    actor.export(tmp_path)
    assert_close(own_scores(own_model(tmp_path).float()), scores, atol=0.1)
    assert weights_of(tmp_path).keys() == weights_of(trained[0]).keys()
