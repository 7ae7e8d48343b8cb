"""An export keeps the tensors that the original stores in float32, whatever the run computes in."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.critic import Critic
from async_rlhf.run.conversion import convert
from async_rlhf.run.folder.weights import SavedPolicy
from testkit import tiny
from testkit.training import train_step
from tests.models.adapters.support import save
from tests.models.io.support import LORA, scores_of
from tests.models.support import HALF, assert_close, make_config, make_experiences, plain_model

WIDE = ("layers.0.block_sparse_moe.gate.weight", "layers.1.self_attn.q_proj.weight", "model.norm.weight")


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def dtypes(folder):
    return {name: tensor.dtype for name, tensor in weights(folder).items()}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """In bf16, but for a vector, a matrix, and a router that transformers renames as it loads it."""
    folder = tmp_path_factory.mktemp("mixed")
    tiny.save_model(folder, "moe")
    stored = {name: tensor + 0.01 * torch.randn_like(tensor) for name, tensor in weights(folder).items()}
    save_file({n: t if n.endswith(WIDE) else t.bfloat16() for n, t in stored.items()}, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"dtype": "bfloat16"}))
    return str(folder)


@pytest.mark.parametrize("role", [Actor, Critic])
@pytest.mark.parametrize("options", [{}, LORA], ids=["full", "lora"])
def test_an_untrained_export_has_the_original_s_digits(mixed, model_of, role, options, tmp_path):
    for path, dtype in ((mixed, "bfloat16"), (model_of("moe"), "float32")):
        role(make_config(path, options), HALF, 1).export(out := tmp_path / dtype)
        original, exported = weights(path), weights(out)
        assert original.keys() - exported.keys() <= {"lm_head.weight"}
        for name in original.keys() & exported.keys():
            assert torch.equal(exported[name].float(), original[name].float()), name
            assert exported[name].dtype == original[name].dtype or (options and name.endswith("gate.weight")), name
        assert json.loads((out / "config.json").read_text())["dtype"] == dtype


def test_trained_digits_are_kept_also_from_a_checkpoint_and_a_model(mixed, tmp_path):
    actor = Actor(make_config(mixed, {"actor.adam.lr": 1e-5}), HALF, 2)
    train_step(actor, make_experiences())
    actor.export(tmp_path / "run")
    trained = weights(tmp_path / "run")["model.norm.weight"]
    assert torch.equal(trained, actor.network.model.model.norm.weight)
    assert not torch.equal(trained, weights(mixed)["model.norm.weight"]) and dtypes(tmp_path / "run") == dtypes(mixed)

    save(actor, tmp_path)
    convert(SavedPolicy(tmp_path, mixed, {"actor.model_name_or_path": mixed}, False, {}), tmp_path / "saved", "bf16")
    convert(str(tmp_path / "run"), tmp_path / "again")
    for folder in ("saved", "again"):
        assert_close(weights(tmp_path / folder), weights(tmp_path / "run"), 0, 0)


def test_a_float32_model_is_what_its_adapter_gives_and_is_rounded_only_when_asked(model_of, tmp_path):
    actor = Actor(make_config(model_of("llama"), LORA), HALF, 2)
    train_step(actor, make_experiences())
    actor.export(tmp_path)
    tuned = PeftModel.from_pretrained(plain_model(model_of("llama")), tmp_path / "adapter")
    assert_close(scores_of(plain_model(tmp_path)), scores_of(tuned))
    convert(str(tmp_path), tmp_path / "half", "bf16")
    assert set(dtypes(tmp_path / "half").values()) == {torch.bfloat16}


def test_small_updates_of_a_mixture_stay_in_float32_and_in_bf16_the_export_is_what_sampled(mixed, model_of, tmp_path):
    for path, dtype in ((model_of("moe"), torch.float32), (mixed, torch.bfloat16)):
        actor = Actor(make_config(path, {"actor.adam.lr": 1e-6}), HALF, 2)
        train_step(actor, make_experiences())
        actor.export(out := tmp_path / str(dtype))
        original, exported = weights(path), weights(out)
        held = dict(actor.weights(dtype, checkpoint_names=True))
        assert (experts := [name for name in exported if ".experts." in name])
        assert all(exported[name].dtype == dtype and torch.equal(exported[name], held[name]) for name in experts)
        if dtype == torch.bfloat16:
            save(actor, tmp_path)
            convert(SavedPolicy(tmp_path, path, {"actor.model_name_or_path": path}, False, {}), out / "wide", "fp32")
            exported = weights(out / "wide")
        assert torch.cat([(exported[name] != original[name]).flatten() for name in experts]).float().mean() > 0.5
