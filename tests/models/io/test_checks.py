import json
import shutil
import subprocess
import sys

import pytest

from async_rlhf.config import Config
from async_rlhf.errors import OptionsError
from async_rlhf.models.io.checks import check_models
from async_rlhf.text.tokenizer import load_tokenizer, stop_token_ids
from testkit import tiny
from tests.models.support import make_config, save_encoder, save_value_model


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    def without(name, pattern):
        folder = tmp_path_factory.mktemp(name) / "model"
        return str(shutil.copytree(tiny_model("llama"), folder, ignore=shutil.ignore_patterns(pattern)))

    return {
        "llama": tiny_model("llama"),
        "gpt2": tiny_model("gpt2"),
        "scorer": tiny_model("llama", classifier=True, num_labels=1),
        "encoder": save_encoder(tmp_path_factory.mktemp("encoder")),
        "foreign": save_value_model(tmp_path_factory.mktemp("foreign"), tokenizer=tiny.make_tokenizer(reverse=True))[0],
        "missing": str(tmp_path_factory.mktemp("empty") / "missing"),
        "no tokenizer": without("no_tokenizer", "tokenizer*"),
        "no weights": without("no_weights", "*.safetensors"),
    }


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ({"actor": "missing"}, {}, r"--actor.model_name_or_path.*not a folder"),
        ({"reward": "missing"}, {}, r"--reward.model_name_or_path.*not a folder"),
        ({"actor": "no weights"}, {}, "holds no weights"),
        ({"actor": "no tokenizer"}, {}, "tokenizer"),
        ({"actor": "encoder"}, {}, "bert model, which cannot generate"),
        ({"actor": "scorer"}, {}, "score head"),
        ({"reward": "llama"}, {}, "no trained reward head"),
        ({"reward": "encoder"}, {}, r"2 labels\. Set --reward.class_label to one of 'bad', 'good'"),
        ({"reward": "encoder"}, {"reward.class_label": "great"}, "no label 'great'"),
        ({"reward": "foreign"}, {"reward.class_label": "good"}, "Leave out --reward.class_label"),
        ({"critic": "foreign"}, {}, "another vocabulary"),
        ({"critic": "encoder"}, {}, "not a causal model"),
        ({"actor": "gpt2"}, {"ds.tensor_parallel_size": 2, "actor.num_gpus_per_node": 2}, "no tensor-parallel plan"),
        ({}, {"ds.tensor_parallel_size": 4, "actor.num_gpus_per_node": 4}, "num_key_value_heads 2"),
    ],
)
def test_a_wrong_model_gets_a_short_error(folders, models, options, message):
    paths = {f"{role}.model_name_or_path": folders[name] for role, name in models.items()}
    with pytest.raises(OptionsError, match=message) as caught:
        check_models(make_config(folders["llama"], paths | options))
    assert "\n" not in str(caught.value)


def test_the_context_is_the_shorter_of_the_actor_s_and_the_critic_s(folders, tiny_model):
    facts = check_models(make_config(folders["gpt2"], {"critic.model_name_or_path": folders["no tokenizer"]}))
    assert (facts.context_length, facts.tokenizer.eos_token_id) == (256, tiny.EOS)
    short = {"critic.model_name_or_path": tiny_model("gpt2", n_positions=32)}
    assert check_models(make_config(folders["llama"], short)).context_length == 32


def test_a_reply_ends_on_the_tokenizer_s_and_the_model_s_end_tokens(tmp_path):
    path = tiny.save_model(tmp_path, eos_token_id=7)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [8, 9]}))
    tokenizer = load_tokenizer(path, make_config(path))
    assert stop_token_ids(path, tokenizer) == {2, 7, 8, 9}
    (tmp_path / "generation_config.json").unlink()
    assert stop_token_ids(path, tokenizer) == {2, 7}


def test_an_adapter_adds_its_end_tokens_to_its_base_s(tmp_path):
    base, adapter = tiny.save_model(tmp_path / "base", eos_token_id=7), tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": 9}))
    assert stop_token_ids(str(adapter), load_tokenizer(base, make_config(base))) == {2, 7, 9}


def with_more_tokens(folder, template=tiny.CHAT_TEMPLATE, **special):
    """A model with 64 rows, whose tokenizer has 66 tokens."""
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<|image|>", "<|end|>"], special_tokens=True)
    tokenizer.add_special_tokens(special)
    tokenizer.chat_template = template
    path = tiny.save_model(folder)
    tokenizer.save_pretrained(path)
    return path


@pytest.mark.parametrize("algorithm", ["sft", "rm", "dpo", None])
def test_a_token_that_the_template_writes_needs_a_row(tmp_path, algorithm):
    options = {"data.tokenizer_chat_template": tiny.CHAT_TEMPLATE.replace("\n", "<|end|>")}
    options |= {"algo.name": algorithm} if algorithm else {}
    config = Config(**options, actor={"model_name_or_path": with_more_tokens(tmp_path)})
    with pytest.raises(OptionsError, match=r"64 embedding rows.* 66 tokens.*'<\|end\|>'.*template.*resize_token_emb"):
        check_models(config)


def test_the_end_of_a_text_needs_a_row(tmp_path):
    with pytest.raises(OptionsError, match=r"'<\|end\|>', which the tokenizer ends a text with"):
        check_models(make_config(with_more_tokens(tmp_path, None, eos_token="<|end|>")))


def test_a_token_that_no_text_has_needs_no_row(tmp_path, tiny_model):
    template = "{% if messages[0].content is not string %}<|image|>{% endif %}" + tiny.CHAT_TEMPLATE
    path = with_more_tokens(tmp_path, template, pad_token="<|end|>")
    assert check_models(make_config(path)).vocabulary_size == 64
    wide = tiny_model("llama", vocab_size=72)
    assert check_models(make_config(wide)).vocabulary_size == 72
    assert check_models(make_config(wide, {"critic.model_name_or_path": tiny_model("llama")})).vocabulary_size == 64


def test_the_driver_s_side_imports_neither_torch_nor_transformers():
    code = "import sys, async_rlhf.models.io.checks; sys.exit(bool({'torch', 'transformers'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], check=True)
