"""A quantised checkpoint is dequantised in every role, or refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from async_rlhf.errors import OptionsError
from async_rlhf.models.io.checks import check_models
from async_rlhf.models.io.formats import ModelFiles
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.critic import Critic
from async_rlhf.models.roles.reference import Reference
from async_rlhf.models.roles.reward import RewardModel
from testkit import architectures, tiny
from tests import quantized
from tests.models.matrix import own_model, own_scores, weights_of
from tests.models.support import CPU, assert_close, make_config, make_trajectories


@pytest.mark.parametrize(
    ("kind", "method", "block"),
    [
        ("gpt_oss", "mxfp4", None),
        ("deepseek_v3", "fp8", (128, 128)),  # 576 rows of latent keys, as published, end in half a block
        pytest.param("qwen3_moe", "fp8", (32, 32), marks=pytest.mark.slow),
        pytest.param("qwen3_5", "fp8", (32, 32), marks=pytest.mark.slow),
        ("mistral3", "fp8", None),
    ],
)
def test_the_roles_and_the_export_hold_the_values_that_the_files_stand_for(kind, method, block, tmp_path, caplog):
    path, plain = quantized.save(architectures.save(tmp_path / "model", kind), tmp_path, method, block)
    config = make_config(path)
    check_models(config)
    assert f"stored in {method}" in caplog.text
    assert not ModelFiles.read(config, "actor").is_as_stored
    assert_close(Reference(config, CPU).forward(make_trajectories()), own_scores(own_model(plain)))
    assert_close(*(Critic(make_config(each), CPU, 1).network.model.state_dict() for each in (path, plain)), 0, 0)

    Actor(config, CPU, 1).export(tmp_path / "export")
    assert_close(weights_of(tmp_path / "export"), weights_of(plain), 0, 0)
    for name in ("config.json", "generation_config.json"):
        assert json.loads((tmp_path / "export" / name).read_text()) == json.loads(Path(plain, name).read_text())


@pytest.mark.parametrize(("kind", "method", "block"), [("gpt_oss", "mxfp4", None), ("qwen3", "fp8", (32, 64))])
def test_transformers_reads_the_test_s_checkpoints_alike(kind, method, block, tmp_path):
    path, plain = quantized.save(architectures.save(tmp_path / "model", kind), tmp_path, method, block)
    scheme = transformers.Mxfp4Config if method == "mxfp4" else transformers.FineGrainedFP8Config
    model = transformers.AutoModelForCausalLM.from_pretrained(path, quantization_config=scheme(dequantize=True))
    assert_close(model.state_dict(), own_model(plain).state_dict(), 1e-3, 1e-2)


def test_a_quantised_classifier_is_a_reward_model(tiny_model, tmp_path):
    paths = quantized.save(tiny_model(classifier=True, num_labels=1), tmp_path, "fp8")
    configs = [make_config(tiny_model(), {"reward.model_name_or_path": path}) for path in paths]
    assert_close(*(RewardModel(config, CPU).forward(make_trajectories()) for config in configs), 0, 0)


@pytest.mark.parametrize("role", ["actor", "critic", "reward"])
@pytest.mark.parametrize(
    ("scheme", "name"),
    [({"quant_method": "awq", "bits": 4}, "awq"), ({"load_in_4bit": True}, "bitsandbytes")],
)
def test_other_schemes_are_refused_before_any_weight_is_read(tiny_model, role, scheme, name, tmp_path):
    path = str(shutil.copytree(tiny_model(), tmp_path / "model"))
    quantized.declare(path, scheme)
    with pytest.raises(OptionsError, match=rf"--{role}\.model.* is quantised with {name}\..*unquantised release"):
        check_models(make_config(tiny_model(), {f"{role}.model_name_or_path": path}))


@pytest.mark.parametrize("declared", [True, False])
def test_fp8_weights_are_never_taken_without_their_scales(declared, tmp_path):
    path, _ = quantized.save(tiny.save_model(tmp_path / "model"), tmp_path, "fp8")
    tensors = {name.removesuffix("_inv"): tensor for name, tensor in weights_of(path).items()}
    save_file(tensors, Path(path, "model.safetensors"), {"format": "pt"})
    if not declared:  # some tools describe the scheme in a file of their own
        shutil.copy(tmp_path / "model" / "config.json", path)
    assert torch.float8_e4m3fn in {tensor.dtype for tensor in tensors.values()}
    with pytest.raises(OptionsError, match="in 8 bits"):
        Reference(make_config(path), CPU)
