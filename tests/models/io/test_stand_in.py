"""An export can take the original's place, with all that training never touched."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from async_rlhf.checkpoints import export as publishing
from async_rlhf.models.io import export
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.critic import Critic
from testkit import tiny
from tests.models import matrix
from tests.models.io.support import trained_actor
from tests.models.matrix import own_model, own_scores, weights_of
from tests.models.support import CPU, assert_close, make_config, make_trajectories


@pytest.fixture(scope="module")
def sighted(tmp_path_factory):
    """Its actor is loaded without the vision tower."""
    return matrix.save(tmp_path_factory.mktemp("sighted"), "llama4")


def add_weights(path, tensors):
    save_file(weights_of(path) | tensors, Path(path, "model.safetensors"), {"format": "pt"})


def test_a_sharded_model_from_the_hub_s_cache_is_exported_in_shards(sighted, tmp_path, monkeypatch):
    staged, repository, commit = tmp_path / "staged", tmp_path / "hub" / "models--someone--sighted", "0" * 40
    shutil.copytree(sighted, staged, ignore=shutil.ignore_patterns("model.safetensors"))
    monkeypatch.setattr(export, "SHARD_BYTES", 500_000)
    export.write_weights(weights_of(sighted).items(), staged)
    for name in ("refs", f"snapshots/{commit}"):
        (repository / name).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    for file in staged.iterdir():
        file.chmod(0o444)
        (repository / "snapshots" / commit / file.name).symlink_to(file)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    actor, folder = trained_actor("someone/sighted"), tmp_path / "export"
    actor.export(folder)
    assert len(list(folder.glob("model-*"))) > 2
    assert not any(file.is_symlink() for file in folder.iterdir())
    matrix.check_stands_in(folder, staged)
    matrix.same(own_scores(own_model(folder)), actor.forward(make_trajectories()))


def test_the_moving_average_is_exported_beside_the_tower(sighted, tmp_path):
    trained_actor(sighted).export(tmp_path / "live")
    trained_actor(sighted, {"train.enable_ema": True, "train.ema_beta": 0.5}).export(tmp_path / "average")
    matrix.check_stands_in(tmp_path / "average", sighted)
    start, live = weights_of(sighted), weights_of(tmp_path / "live")
    assert_close(weights_of(tmp_path / "average"), {name: (start[name] + live[name]) / 2 for name in start})


def test_weight_decay_spares_a_tower_that_is_loaded(tmp_path):
    path = matrix.save(tmp_path / "model", "gemma3")
    trained_actor(path, {"actor.adam.weight_decay": 0.5}).export(tmp_path / "export")
    matrix.check_stands_in(tmp_path / "export", path)
    start, end = weights_of(path), weights_of(tmp_path / "export")
    assert all(torch.equal(start[name], end[name]) != name.startswith("language_model") for name in start)


def test_layers_that_transformers_skips_are_kept_and_a_tied_head_is_not_left_stale(tmp_path):
    path = tiny.save_model(tmp_path / "model", "qwen")
    drafting = {"model.layers.2.eh_proj.weight": torch.randn(4, 4), "mtp.fc.weight": torch.randn(4, 4)}
    add_weights(path, drafting | {"lm_head.weight": weights_of(path)["model.embed_tokens.weight"]})
    trained_actor(path).export(tmp_path / "export")
    start, end = weights_of(path), weights_of(tmp_path / "export")
    assert start.keys() == end.keys()
    assert_close({name: end[name] for name in drafting}, drafting, 0, 0)
    assert torch.equal(end["lm_head.weight"], end["model.embed_tokens.weight"])
    assert not torch.equal(end["lm_head.weight"], start["lm_head.weight"])


def test_an_old_checkpoint_without_prefixes_keeps_its_names(tmp_path):
    path = tiny.save_model(tmp_path / "model", "gpt2")
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in weights_of(path).items()}
    Path(path, "model.safetensors").unlink()
    torch.save(tensors, Path(path, "pytorch_model.bin"))
    actor = trained_actor(path)
    actor.export(tmp_path / "export")
    assert weights_of(tmp_path / "export").keys() == tensors.keys()
    assert_close(own_scores(own_model(tmp_path / "export")), actor.forward(make_trajectories()))


def test_a_processor_does_not_outlive_its_model(sighted, tiny_model, tmp_path):
    path = shutil.copytree(sighted, tmp_path / "model")
    for name in export.PROCESSOR_FILES[:-1]:
        (path / name).write_text(json.dumps({"chat_template": tiny.CHAT_TEMPLATE}))
    for model, has_processor in [(str(path), True), (tiny_model(), False)]:
        staging = publishing.stage(tmp_path / "output")
        Actor(make_config(model), CPU, 1).export(staging)
        publishing.publish(staging, tmp_path / "output")
        assert all((tmp_path / "output" / name).exists() == has_processor for name in export.PROCESSOR_FILES[:-1])


@pytest.mark.parametrize("template", [tiny.CHAT_TEMPLATE, "!" + tiny.CHAT_TEMPLATE], ids=["the tokenizer's", "new"])
def test_a_template_that_is_given_replaces_the_processor_s_also_in_the_adapter(sighted, template, tmp_path):
    path, files = shutil.copytree(sighted, tmp_path / "model"), ("chat_template.json", "processor_config.json")
    for name in files:
        (path / name).write_text(json.dumps({"chat_template": "other"}))
    options = {"data.tokenizer_chat_template": template, "ds.lora.rank": 2}
    Actor(make_config(str(path), options), CPU, 1).export(tmp_path / "out")
    for folder in (tmp_path / "out", tmp_path / "out/adapter"):
        assert [json.loads((folder / name).read_text())["chat_template"] for name in files] == [template] * 2
        assert (folder / "chat_template.jinja").read_text() == template


@pytest.mark.slow
@pytest.mark.parametrize(
    ("role", "kind", "layers"),
    [
        (Actor, "llama4", "model.layers"),
        (Actor, "qwen3_5", "model.layers"),
        (Actor, "gemma3", "model.language_model.layers"),
        (Critic, "qwen3_5", "language_model.layers"),
    ],
)
def test_trained_weights_keep_the_names_that_released_checkpoints_have(role, kind, layers, tmp_path):
    trained = role(make_config(matrix.save(tmp_path, kind)), CPU, 1).state_dict()["model"]
    assert f"{layers}.1.self_attn.q_proj.weight" in trained
