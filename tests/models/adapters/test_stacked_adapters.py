"""An exported adapter gives the merged model's numbers in peft, whatever adapters its run started from."""

import json
import shutil

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file

from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.critic import Critic
from async_rlhf.models.roles.reference import Reference
from testkit import architectures
from testkit.training import train_step
from tests.models.adapters.support import CHATS, END, save_adapter, scores_of
from tests.models.support import CPU, assert_close, make_config, make_experiences, plain_model, token_ids

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def next_stage(path, folder, rank, *targets):
    """Trains an adapter, checks its export, and gives that."""
    options = {"ds.lora.rank": rank, "ds.lora.alpha": 5} | ({"ds.lora.target_modules": targets} if targets else {})
    actor = Actor(make_config(str(path), options), CPU, 2)
    train_step(actor, make_experiences(CHATS))
    actor.export(folder)
    scores = actor.forward(CHATS)
    assert_close(scores_of(plain_model(folder)), scores)
    assert_close(scores_of(AutoPeftModelForCausalLM.from_pretrained(folder / "adapter")), scores)
    assert_close(Reference(make_config(str(folder / "adapter")), CPU).forward(CHATS), scores)
    return folder / "adapter"


@pytest.mark.parametrize("kind", ["llama", "qwen", "moe"])
def test_three_stages_with_other_ranks_and_targets_and_with_token_rows(base, kind, tmp_path):
    first = next_stage(base(kind), tmp_path / "1", 2)
    second = next_stage(first, tmp_path / "2", 3, "q_proj", *["lm_head"] * (kind == "llama"))
    shutil.rmtree(first)
    third = next_stage(second, tmp_path / "3", 4)
    settings = json.loads((third / "adapter_config.json").read_text())
    rank = 13 if kind == "moe" else 9  # peft doubles that of fused experts
    assert (settings["base_model_name_or_path"], settings["r"], settings["rank_pattern"]) == (base(kind), rank, {})
    whole = [name for name in load_file(third / "adapter_model.safetensors") if "lora_" not in name]
    assert [name for name in whole if "token_adapter" not in name] == ["base_model.model.lm_head.weight"] * (
        kind == "llama"  # peft has no layer with both rows and factors
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"target_modules": ["q_proj", "embed_tokens"], "use_rslora": True, "rank_pattern": {"q_proj": 3}}),
        ("llama", {"use_dora": True, "modules_to_save": ["lm_head", "norm"]}),
        ("qwen", {"target_modules": ["v_proj"], "trainable_token_indices": [END, 9], "init_lora_weights": "pissa"}),
        ("gpt2", {"fan_in_fan_out": True, "bias": "all"}),
    ],
)
def test_a_stage_after_one_of_peft_s_own_adapters(base, kind, options, tmp_path):
    save_adapter(plain_model(base(kind)), tmp_path / "first", **options)
    next_stage(tmp_path / "first", tmp_path / "second", 4)


@pytest.mark.parametrize("after_a_policy", [False, True])
def test_a_value_model_s_adapter_fits_transformers_classifier(model_of, after_a_policy, tmp_path):
    path = model_of("llama")
    if after_a_policy:
        save_adapter(plain_model(path), path := str(tmp_path / "first"), target_modules=["q_proj", "lm_head"])
    critic = Critic(make_config(path, {"ds.lora.rank": 4}), CPU, 3)
    for _ in range(2):
        train_step(critic, make_experiences())
    critic.export(tmp_path / "out")
    merged, bare = (
        transformers.AutoModelForSequenceClassification.from_pretrained(each, num_labels=1)
        for each in (tmp_path / "out", model_of("llama"))
    )
    tuned, ids = PeftModel.from_pretrained(bare, tmp_path / "out/adapter"), token_ids(CHATS[0]) % 64
    assert_close(tuned(ids).logits, merged(ids).logits)


def export_untrained(config, folder):
    Actor(config, CPU, 0).export(folder)


@pytest.mark.slow
@pytest.mark.parametrize("dora", [False, True])
def test_two_ranks_write_the_same_adapter(two_ranks, base, dora, tmp_path):
    save_adapter(plain_model(base("llama")), tmp_path / "first", use_dora=dora)
    config = make_config(str(tmp_path / "first"), {"ds.lora.rank": 2})
    export_untrained(config, tmp_path / "one")
    two_ranks(export_untrained, config, tmp_path / "two")
    one, two = (load_file(tmp_path / name / "adapter/adapter_model.safetensors") for name in ("one", "two"))
    assert_close(two, one)


def test_a_change_to_a_tower_that_a_stage_did_not_load_stays_in_its_adapter(tmp_path):
    auto = transformers.AutoModelForImageTextToText
    model = auto.from_pretrained(architectures.save(tmp_path / "base", "qwen3_5"))
    save_adapter(model, tmp_path / "first", target_modules=["q_proj", "qkv"])
    Actor(make_config(str(tmp_path / "first"), {"ds.lora.rank": 2}), CPU, 0).export(tmp_path / "second")
    Actor(make_config(str(tmp_path / "second/adapter")), CPU, 0).export(tmp_path / "merged")
    start, second, merged = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "second", "merged"))
    assert_close(merged, second)
    assert any("visual" in name and not torch.equal(start[name], merged[name]) for name in start)
