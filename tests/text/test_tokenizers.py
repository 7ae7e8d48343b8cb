"""Whole runs with a tokenizer whose pad token is its end token, and with a SentencePiece one."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from async_rlhf import Trainer, train
from testkit import runs, tiny

TOKENIZERS = {"pad is eos": lambda: tiny.make_tokenizer(pad_is_eos=True), "pieces": tiny.make_sentencepiece_tokenizer}
OWN_TEMPLATE = "<s>{% for m in messages %}{{ m.role }}?{{ m.content }}</s>{% endfor %}"


@pytest.mark.parametrize("name", TOKENIZERS)
async def test_ppo_with_a_reward_model_on_texts_and_chats(name, configure, tmp_path):
    tokenizer, own = TOKENIZERS[name](), TOKENIZERS[name]()
    own.chat_template = OWN_TEMPLATE
    actor = tiny.save_model(tmp_path / "actor", tokenizer=tokenizer, vocab_size=72)  # it has ids without text
    judge = tiny.save_model(tmp_path / "judge", classifier=True, tokenizer=own, num_labels=1, initializer_range=0.3)
    options = {"actor.model_name_or_path": actor, "reward.model_name_or_path": judge, "logger.samples_per_step": -1}
    config = configure(options | {"algo.advantage.estimator": "gae", "rollout.max_new_tokens": 24})
    chat = [{"role": "user", "content": "a fish?"}]
    await train(config, prompts=["film was", chat] * 4)

    model, samples = AutoModelForSequenceClassification.from_pretrained(judge), runs.lines(config, "samples")
    for sample in samples:
        ids = [token for token in sample["prompt_ids"] + sample["response_ids"] if token < 64]
        if sample["prompt"] != "film was":
            ids = own.apply_chat_template([*chat, {"role": "assistant", "content": sample["response"]}])["input_ids"]
        assert sample["reward"] == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-3)
    assert {sample["truncated"] for sample in samples} == {False, True}
    assert any(max(sample["response_ids"]) >= 64 for sample in samples)
    assert runs.distance(config.ckpt.output_dir, actor) > 0


@pytest.mark.parametrize("name", TOKENIZERS)
async def test_rewards_and_replies_read_as_the_whole_sequence(name, configure, tmp_path):
    tokenizer, seen = TOKENIZERS[name](), []

    def reward(sample):
        seen.append(sample)
        return runs.letters(sample)

    actor = tiny.save_model(tmp_path / "actor", tokenizer=tokenizer)
    options = {"actor.model_name_or_path": actor, "data.apply_chat_template": True, "logger.samples_per_step": -1}
    config = configure(options)
    async with Trainer(config, prompts=["film was"] * 8, reward=reward) as trainer:
        replies = await trainer.generate(["film was"] * 16, seed=0)
        async for _ in trainer.steps():
            pass

    samples = runs.lines(config, "samples")
    prompt_ids, prompt = samples[0]["prompt_ids"], tokenizer.decode(samples[0]["prompt_ids"])
    wholes = [tokenizer.decode(prompt_ids + sample["response_ids"]) for sample in samples]
    assert sorted(prompt + sample.raw_response for sample in seen) == sorted(wholes)
    plain = [tokenizer.decode(prompt_ids + reply.token_ids, skip_special_tokens=True) for reply in replies]
    assert [text.partition("assistant:")[2] for text in plain] == [reply.text for reply in replies]
    assert name != "pieces" or any(sample.response.startswith(" ") for sample in seen)
    assert seen[0].messages == [{"role": "user", "content": "film was"}]
