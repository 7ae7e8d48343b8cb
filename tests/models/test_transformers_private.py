"""Each of these fails when transformers changes a private name that the package relies on."""

import re

import torch
import transformers
from safetensors.torch import load_file
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from async_rlhf.models import transformers_private
from testkit import tiny


def build(config):
    return AutoModelForCausalLM.from_config(config)


def test_both_ways_to_choose_the_attention_reach_the_layers():
    model, layers = build(tiny.make_config()), []

    def attend(module, *args, **kwargs):
        layers.append(module.layer_idx)
        return sdpa_attention_forward(module, *args, **kwargs)

    AttentionInterface.register("noting", attend)
    tokens = torch.tensor([[4, 5]])
    with transformers_private.using_attention(model, "noting"):
        model(tokens)
    model(tokens)
    assert layers == [0, 1]
    vars(model.config)[transformers_private.OWN_ATTENTION] = "noting"
    model(tokens)
    assert layers == [0, 1, 0, 1]


def test_models_with_attention_of_their_own_are_recognised():
    sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1}
    llama, bloom = build(tiny.make_config()), build(transformers.BloomConfig(**sizes))
    assert transformers_private.uses_attention_interface(llama)
    assert not transformers_private.uses_attention_interface(bloom)


def test_a_recurrent_model_is_marked_or_lists_its_layers():
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = build(transformers.RecurrentGemmaConfig(num_hidden_layers=3, **sizes))
    listed = set(getattr(model.config, "layer_types", ())) - {"full_attention", "sliding_attention"}
    assert transformers_private.is_marked_recurrent(model) or listed
    assert not transformers_private.is_marked_recurrent(build(tiny.make_config()))


def test_the_float32_globs_name_what_loading_leaves_in_float32(tiny_model, monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keep_in_fp32_modules_strict", ["lm_head"])
    model = AutoModelForCausalLM.from_pretrained(tiny_model(), dtype=torch.bfloat16)
    [glob] = transformers_private.float32_globs(model, torch.bfloat16)
    wide = [name for name, weight in model.named_parameters() if weight.dtype == torch.float32]
    assert wide == [name for name in model.state_dict() if re.search(glob, name)] == ["lm_head.weight"]


def test_the_weight_conversions_are_those_that_saving_undoes(tiny_model):
    folder = tiny_model("moe")
    model = AutoModelForCausalLM.from_pretrained(folder)
    weights, stored = model.state_dict(), load_file(f"{folder}/model.safetensors")
    assert transformers_private.weight_conversions(model)
    assert set(revert_weight_conversion(model, weights)) == set(stored) != set(weights)
    transformers_private.set_weight_conversions(model, [])
    assert set(revert_weight_conversion(model, weights)) == set(weights)
