"""Reward models in each format, and the critics that start from them."""

import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from async_rlhf.errors import OptionsError
from async_rlhf.models.roles.critic import Critic
from async_rlhf.models.roles.reward import RewardModel
from testkit import tiny
from tests.models.support import (
    CPU,
    assert_close,
    before_actions,
    make_config,
    make_trajectories,
    save_encoder,
    save_value_model,
    token_ids,
)

TEXTS = [("the film was", " good"), ("the film was", " not so bad"), ("a", "b"), ("the book was", " awful")]


@pytest.fixture
def config_with(model_of):
    return lambda path, options=(): make_config(model_of("llama"), {"reward.model_name_or_path": path, **dict(options)})


def sampled(prompt, response, *, finished=True):
    encode = tiny.make_tokenizer().encode
    return tiny.trajectory([tiny.BOS, *encode(prompt)], encode(response) + [tiny.EOS] * finished)


def classify(path, ids):
    return AutoModelForSequenceClassification.from_pretrained(path)(torch.tensor([ids])).logits[0].detach()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize(("normalise", "mean", "std"), [(False, 0, 1), (True, 0.5, 2)])
def test_an_openrlhf_model_gives_rewards_and_starts_the_critic(config_with, tmp_path, kind, normalise, mean, std):
    path, outputs = save_value_model(tmp_path, kind)
    config, trajectories = config_with(path, {"reward.normalize_enable": normalise}), make_trajectories()
    expected = [(outputs(token_ids(trajectory)[0].tolist()) - mean) / std for trajectory in trajectories]
    rewards, cuts = zip(*RewardModel(config, CPU).forward(trajectories), strict=True)
    assert_close(rewards, [values[-1].item() for values in expected])
    assert not any(cuts)
    for scored, values, trajectory in zip(
        Critic(config, CPU, 1).forward(trajectories), expected, trajectories, strict=True
    ):
        assert_close(torch.tensor(scored), before_actions(values[None], trajectory))


def test_with_another_tokenizer_it_reads_the_text_and_its_own_end_token(config_with, tmp_path):
    tokenizer = tiny.make_tokenizer(reverse=True)
    path, outputs = save_value_model(tmp_path, tokenizer=tokenizer)
    scored = RewardModel(config_with(path), CPU).forward([sampled("a", "b c"), sampled("a", "b c", finished=False)])
    ids = tokenizer.encode("ab c")
    assert_close([reward for reward, _ in scored], [outputs([*ids, tiny.EOS])[-1].item(), outputs(ids)[-1].item()])


def test_a_cut_keeps_the_end_of_the_sampled_ids(config_with, tmp_path):
    path, outputs = save_value_model(tmp_path, "gpt2", n_positions=8)
    long, short = tiny.trajectory(range(4, 12), [20, 21]), tiny.trajectory(range(4, 10), [20, 21])
    (failure, _), (whole, _) = RewardModel(config_with(path), CPU).forward([long, short])
    assert "longer than the 8 tokens" in failure.cause and isinstance(whole, float), "unless a cut is asked for"
    (reward, cut), (_, short_cut) = RewardModel(config_with(path, {"data.truncate": True}), CPU).forward([long, short])
    assert (cut, short_cut) == (True, False)
    assert reward == pytest.approx(outputs([*range(6, 12), 20, 21])[-1].item(), abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "label", "read"),
    [
        ({}, "good", lambda logits: logits.softmax(0)[1]),
        ({"problem_type": "multi_label_classification"}, "bad", lambda logits: logits[0].sigmoid()),
        ({"labels": ["quality"]}, None, lambda logits: logits[0]),
    ],
)
def test_a_classifier_scores_the_text_in_its_own_tokens(config_with, tmp_path, settings, label, read):
    path = save_encoder(tmp_path, **settings)
    model, encode = (
        RewardModel(config_with(path, {"reward.class_label": label}), CPU),
        AutoTokenizer.from_pretrained(path).encode,
    )
    expected = [read(classify(path, encode(prompt + response))).item() for prompt, response in TEXTS]
    assert_close([reward for reward, _ in model.forward([sampled(*text) for text in TEXTS])], expected)
    assert model.forward([]) == []


@pytest.mark.parametrize(("kind", "positions"), [("bert", 8), ("roberta", 9)])
def test_a_cut_keeps_the_end_of_the_text_and_the_classifier_s_first_token(config_with, tmp_path, kind, positions):
    path = save_encoder(tmp_path, kind, ["quality"], max_position_embeddings=positions)
    [(reward, cut)] = RewardModel(config_with(path, {"data.truncate": True}), CPU).forward(
        [sampled("the film was", " good")]
    )
    assert cut
    assert reward == pytest.approx(
        classify(path, AutoTokenizer.from_pretrained(path).encode("as good")).item(), abs=1e-4
    )


def test_a_special_token_that_the_policy_spells_out_stays_text(config_with, tmp_path):
    path = save_encoder(tmp_path, labels=["quality"])
    policy, own = tiny.make_tokenizer(), AutoTokenizer.from_pretrained(path)
    [(reward, _)] = RewardModel(config_with(path), CPU).forward(
        [tiny.trajectory([1], policy.convert_tokens_to_ids(list("</s>")))]
    )
    assert reward == pytest.approx(
        classify(path, [tiny.BOS, *own.convert_tokens_to_ids(list("</s>"))]).item(), abs=1e-4
    )


def test_a_causal_classifier_gives_its_label_s_probability(config_with, tiny_model):
    path, trajectories = tiny_model("qwen", classifier=True, num_labels=3), make_trajectories()
    scored = RewardModel(config_with(path, {"reward.class_label": "LABEL_2"}), CPU).forward(trajectories)
    expected = [classify(path, token_ids(trajectory)[0].tolist()).softmax(0)[2].item() for trajectory in trajectories]
    assert_close([reward for reward, _ in scored], expected)


@pytest.mark.parametrize(
    "unsuitable", [{"tokenizer": tiny.make_tokenizer(reverse=True)}, {"max_position_embeddings": 8}]
)
def test_otherwise_the_critic_is_the_actor_with_a_zero_head(config_with, tmp_path, unsuitable):
    config = config_with(save_value_model(tmp_path, **unsuitable)[0])
    critic = Critic(config, CPU, 1)
    assert critic.network.model.name_or_path == config.actor.model_name_or_path
    assert not any(values.any() for values in critic.forward(make_trajectories()))


def test_a_head_that_would_be_random_is_refused(config_with, tmp_path):
    path, _ = save_value_model(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    del settings["value_head_prefix"]
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(OptionsError, match=r"score\.weight.*--ds\.value_head_prefix"):
        RewardModel(config_with(path), CPU)
    assert (
        len(RewardModel(config_with(path, {"ds.value_head_prefix": "value_head"}), CPU).forward(make_trajectories()))
        == 7
    )


def test_cut_off_weights_are_refused(config_with, tmp_path):
    path, _ = save_value_model(tmp_path)
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:5000])
    with pytest.raises(OptionsError, match="weight files"):
        RewardModel(config_with(path), CPU)
