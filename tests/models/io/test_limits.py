"""What bounds a model: its context, its vocabulary and its heads."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from async_rlhf.errors import OptionsError
from async_rlhf.models.io.checks import check_models
from async_rlhf.models.roles.critic import Critic
from async_rlhf.models.roles.reference import Reference
from testkit import architectures, tiny
from tests.models.matrix import own_model, own_scores
from tests.models.support import CPU, assert_close, before_actions, make_config, save_value_model

ORIGINAL = {"original_max_position_embeddings": 32}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [2.0] * 16}


def with_settings(path, folder, **settings):
    file = Path(shutil.copytree(path, folder), "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return str(folder)


@pytest.mark.parametrize(
    ("stated", "rope", "context"),
    [
        (32, {"rope_type": "yarn", **ORIGINAL}, 128),  # as Qwen 2.5's authors write it
        (40, {"rope_type": "yarn", **ORIGINAL}, 128),  # Qwen 3's
        (128, {"type": "yarn", **ORIGINAL}, 128),  # DeepSeek's
        (32, {"rope_type": "yarn"}, 128),
        (32, {"type": "linear"}, 128),
        (32, {"rope_type": "dynamic"}, 32),
        (64, {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}, 64),
        (128, LONGROPE | ORIGINAL, 128),
    ],
)
def test_the_context_is_stretched_once(tiny_model, stated, rope, context, tmp_path):
    scaling = {"rope_parameters": None, "rope_scaling": rope | {"factor": 4.0}}
    path = with_settings(tiny_model(), tmp_path / "model", max_position_embeddings=stated, **scaling)
    assert check_models(make_config(path)).context_length == context


def test_gemma_s_context_is_already_stretched(tmp_path):
    rope = {"full_attention": {"rope_type": "linear", "factor": 8.0}, "sliding_attention": {"rope_type": "default"}}
    path = architectures.save(tmp_path, "gemma3_text", rope_parameters=rope)
    assert check_models(make_config(path)).context_length == 256


def test_tokens_in_the_stretch_get_the_model_s_own_numbers(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 8}
    path = tiny.save_model(tmp_path, max_position_embeddings=8, rope_parameters=rope, initializer_range=0.1)
    samples = [tiny.trajectory(range(4, 20), range(start, start + 16)) for start in (10, 30)]
    assert_close(Reference(make_config(path), CPU).forward(samples), own_scores(own_model(path), samples))


@pytest.mark.parametrize("role", ["actor", "critic", "reward"])
def test_a_context_below_the_longest_sample_is_said(tiny_model, role, caplog):
    head = {"classifier": True, "num_labels": 1} if role == "reward" else {}
    short = tiny_model(max_position_embeddings=48, **head)
    config = make_config(tiny_model(), {f"{role}.model_name_or_path": short})
    check_models(config.updated({"data.max_len": 48}))
    assert "context" not in caplog.text
    check_models(config)
    assert caplog.text.count(f"{short} has a context of 48 tokens, less than --data.max_len 64") == 1


@pytest.mark.parametrize("pad", [tiny.PAD, tiny.EOS, None])
def test_a_critic_reads_its_pad_token_and_ids_that_it_has_no_row_for(tiny_model, pad, tmp_path):
    path, own = save_value_model(tmp_path, pad_token_id=pad)
    config = make_config(tiny_model(vocab_size=72), {"critic.model_name_or_path": path})
    check_models(config)
    sampled = tiny.trajectory([1, tiny.EOS, 9], [tiny.PAD, 70, 8, 64, tiny.EOS, 9])
    expected = before_actions(own([1, tiny.EOS, 9, tiny.PAD, 0, 8, 0, tiny.EOS, 9])[None], sampled)
    assert_close(torch.tensor(Critic(config, CPU, 1).forward([sampled])[0]), expected)


def test_the_actor_may_have_a_pad_token_that_the_critic_lacks_but_no_other(tiny_model, tmp_path):
    tokenizer, critic = tiny.make_tokenizer(), {"critic.model_name_or_path": tiny_model()}
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    config = make_config(tiny.save_model(tmp_path, tokenizer=tokenizer, vocab_size=72), critic)
    assert len(check_models(config).tokenizer) == 65
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(OptionsError, match="another vocabulary"):
        check_models(config)


def test_a_critic_without_a_row_for_a_real_token_is_refused(tiny_model):
    with pytest.raises(OptionsError, match="no embedding for the actor's token 'ab'"):
        check_models(make_config(tiny_model(), {"critic.model_name_or_path": tiny_model(vocab_size=63)}))


def test_tensor_parallelism_must_divide_the_heads_of_every_layer(tmp_path):
    split = {"ds.tensor_parallel_size": 2, "actor.num_gpus_per_node": 2}
    with pytest.raises(OptionsError, match="num_key_value_heads 1"):
        check_models(make_config(architectures.save(tmp_path, "gemma4"), split))
