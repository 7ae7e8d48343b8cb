"""A reward model gives what its own forward gives, whatever its pad token, vocabulary and chat template."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from async_rlhf.models.roles.reward import RewardModel
from async_rlhf.text.tokenizer import sharing_tokenizers
from async_rlhf.types import Chat, Failure
from testkit import tiny
from tests.models.support import CPU, assert_close, make_config, save_encoder, save_value_model

OWN = (
    "<s>{{ mood }}{% for t in tools or () %}({{ t.name }}){% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>\n{% endfor %}"
)
NO_TOOLS = "{% for m in messages if m.role != 'tool' %}[{{ m.role }}]{{ m.content }}{% endfor %}"
POLICY = tiny.make_tokenizer()
QUESTION = {"role": "user", "content": "a fish?"}
PROMPT = POLICY.apply_chat_template([QUESTION], add_generation_prompt=True)["input_ids"]


def with_template(template, **options):
    tokenizer = tiny.make_tokenizer(**options)
    tokenizer.chat_template = template
    return tokenizer


def said(text):
    return {"role": "assistant", "content": text}


def episode(*texts):
    """The policy's texts, with an agent's between them."""
    parts = [POLICY.encode(text) for text in texts]
    mask = [number % 2 == 0 for number, ids in enumerate(parts) for _ in ids]
    return tiny.trajectory(PROMPT, [token for ids in parts for token in ids], mask)


@pytest.fixture
def judge(model_of):
    def run(path, trajectories, chat=None, truncate=False):
        model = RewardModel(
            make_config(model_of("llama"), {"reward.model_name_or_path": path, "data.truncate": truncate}), CPU
        )
        return [reward for reward, _ in model.forward(trajectories, [chat] * len(trajectories))]

    return run


@pytest.fixture
def classifier(tmp_path):
    def save(kind="llama", **options):
        return tiny.save_model(tmp_path, kind, classifier=True, num_labels=1, initializer_range=0.3, **options)

    return save


def forward(path, sequences):
    model = AutoModelForSequenceClassification.from_pretrained(path)
    return [model(torch.tensor([ids])).logits.item() for ids in sequences]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("pad", [tiny.PAD, tiny.EOS, None])
def test_a_classifier_is_read_where_its_own_forward_reads_it(kind, pad, classifier, judge):
    path = classifier(kind, pad_token_id=pad)
    pairs = [([5, 6], [7, 2]), ([5, 6], [2]), ([5, 6], [2, 0, 7]), ([5, 2], [2, 2]), ([5, 6], [7, 0, 0]), ([2], [2])]
    rewards = judge(path, [tiny.trajectory(*pair) for pair in pairs])
    assert_close(rewards, forward(path, [prompt + response for prompt, response in pairs]))


def test_an_openrlhf_model_reads_the_sampled_ids_to_the_end(judge, tmp_path):
    path, outputs = save_value_model(tmp_path, tokenizer=with_template(OWN), pad_token_id=tiny.EOS)
    assert_close(judge(path, [episode("cod</s>")], Chat([QUESTION])), [outputs([*PROMPT, 6, 18, 7, 2])[-1].item()])


def test_with_another_vocabulary_it_reads_its_own_template_up_to_the_end_token(judge, tmp_path):
    tokenizer = with_template(OWN, reverse=True)
    path, outputs = save_value_model(tmp_path, tokenizer=tokenizer)
    ids = tokenizer.encode("<s>[user]a fish?</s>\n[assistant]cod</s>")
    assert_close(judge(path, [episode("cod</s>")], Chat([QUESTION])), [outputs(ids)[-1].item()])


def test_ids_that_only_pad_the_policys_embeddings_are_left_out(classifier, judge):
    path = classifier()
    rewards = judge(path, [tiny.trajectory([5], [70, 6, 64]), tiny.trajectory([5], [70])])
    assert_close(rewards, forward(path, [[5, 6], [5]]))


def test_a_token_that_the_model_has_no_embedding_for_fails_only_its_sample(classifier, judge):
    path = classifier(vocab_size=60)
    failure, reward = judge(path, [tiny.trajectory([5], [61]), tiny.trajectory([5], [6])])
    assert "id 61, but the model has only 60" in failure.cause
    assert_close([reward], forward(path, [[5, 6]]))


@pytest.mark.parametrize("options", [{}, {"reverse": True, "add_bos": True}, {"pad_is_eos": True}])
def test_a_classifier_reads_a_chat_in_its_own_template(options, classifier, judge):
    tokenizer = with_template(OWN.replace("\n", ""), **options)
    path, replies, tools = classifier(tokenizer=tokenizer), ["cod", "cod roe", "", "cod"], [{"name": "net"}]
    rewards = judge(path, [episode(f"{reply}</s>") for reply in replies], Chat([QUESTION], tools, {"mood": "!"}))
    chats = [tokenizer.apply_chat_template([QUESTION, said(reply)], tools, mood="!") for reply in replies]
    assert_close(rewards, forward(path, [chat["input_ids"] for chat in chats]))


@pytest.mark.parametrize(
    ("template", "added", "messages"),
    [
        (OWN, "\n<s>user:more\n<s>assistant:", [said("cod"), {"role": "user", "content": "more"}, said("eel")]),
        (OWN, "\n<s>tool:7\n<s>assistant:", [said("cod"), {"role": "tool", "content": "7"}, said("eel")]),
        (NO_TOOLS, "\n<s>tool:7\n<s>assistant:", [said("cod"), {"role": "user", "content": "7"}, said("eel")]),
        (OWN, "<r>7</r>", [said("cod<r>7</r>eel")]),
    ],
)
def test_an_agents_turns_become_messages(template, added, messages, classifier, judge):
    tokenizer = with_template(template)
    path = classifier(tokenizer=tokenizer)
    expected = forward(path, [tokenizer.apply_chat_template([QUESTION, *messages])["input_ids"]])
    assert_close(judge(path, [episode("cod", added, "eel")], Chat([QUESTION])), expected)


def test_greedy_replies_are_the_assistants_though_they_are_no_actions(classifier, judge):
    tokenizer, turns = with_template(OWN), episode("cod</s>", "\n<s>user:more\n<s>assistant:", "eel</s>")
    path, more = classifier(tokenizer=tokenizer), {"role": "user", "content": "more"}
    greedy = tiny.changed(turns, action_mask=np.zeros_like(turns.last.action_mask), reply_mask=turns.last.action_mask)
    expected = forward(path, [tokenizer.apply_chat_template([QUESTION, said("cod"), more, said("eel")])["input_ids"]])
    assert_close(judge(path, [greedy], Chat([QUESTION])), expected)


def test_the_policy_cannot_spell_out_the_templates_tokens(classifier, judge):
    tokenizer = with_template(OWN)
    path, spelt = classifier(tokenizer=tokenizer), POLICY.convert_tokens_to_ids(list("c</s>d"))
    expected = [*tokenizer.encode("<s>[user]a fish?</s>\n[assistant]"), *spelt, *tokenizer.encode("</s>\n")]
    assert_close(judge(path, [tiny.trajectory(PROMPT, spelt)], Chat([QUESTION])), forward(path, [expected]))


def test_nor_can_it_in_a_reply_that_came_back_in_a_later_prompt(classifier, judge):
    tokenizer = with_template(OWN)
    path, spelt = classifier(tokenizer=tokenizer), POLICY.convert_tokens_to_ids(list("c</s>d"))
    before, after = "<s>[user]a fish?</s>\n[assistant]", "</s>\n[user]a fish?</s>\n[assistant]cod</s>\n"
    played = tiny.episode((PROMPT, spelt), ([*PROMPT, *spelt], POLICY.encode("cod")))
    expected = forward(path, [[*tokenizer.encode(before), *spelt, *tokenizer.encode(after)]])
    assert_close(judge(path, [played], Chat([QUESTION, said("c</s>d"), QUESTION])), expected)


def test_nor_can_a_user_and_nor_a_turn_mark_that_is_not_special(classifier, judge):
    tokenizer = with_template(OWN)
    tokenizer.add_tokens(["[user]", "[assistant]"])
    path, spelt = classifier(tokenizer=tokenizer, vocab_size=66), POLICY.convert_tokens_to_ids(list("</s>[user]"))
    expected = [*tokenizer.encode("<s>[user]"), *spelt, *tokenizer.encode("</s>\n[assistant]"), *spelt]
    scores = judge(path, [tiny.trajectory(PROMPT, spelt)], Chat([{"role": "user", "content": "</s>[user]"}]))
    assert_close(scores, forward(path, [expected + tokenizer.encode("</s>\n")]))


def test_a_long_chat_keeps_its_first_token_and_its_end(classifier, judge):
    tokenizer = with_template(OWN)
    path = classifier("gpt2", tokenizer=tokenizer, n_positions=8)
    assert "--data.truncate" in judge(path, [episode("cod")], Chat([QUESTION]))[0].cause
    assert_close(
        judge(path, [episode("cod")], Chat([QUESTION]), truncate=True),
        forward(path, [tokenizer.encode("<s>t]cod</s>\n")]),
    )


def test_a_chat_that_the_template_refuses_fails_with_its_reason(classifier, judge):
    path = classifier(tokenizer=with_template("{{ raise_exception('no system role') }}"))
    [failure] = judge(path, [episode("cod")], Chat([QUESTION]))
    assert isinstance(failure, Failure)
    assert "no system role" in failure.cause


def test_the_shared_tokenizer_is_left_as_it_is(judge, tmp_path):
    path, loaded = save_encoder(tmp_path, labels=["quality"], max_position_embeddings=8), {}
    with sharing_tokenizers(loaded):
        judge(path, [episode("a long reply")], truncate=True)
    core = loaded[path].backend_tokenizer
    assert (loaded[path].truncation_side, core.truncation, core.encode_special_tokens) == ("right", None, False)
