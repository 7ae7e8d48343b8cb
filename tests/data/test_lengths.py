"""Nothing is cut unless the user asks, and a chat loads in proportion to its length."""

import re

import pytest

from async_rlhf import Config, DataError, train
from async_rlhf.data import turns
from async_rlhf.data.example_encoder import ExampleEncoder
from async_rlhf.data.example_loading import load_examples
from async_rlhf.placement import plan
from async_rlhf.placement.layout import Machine, plan_layout
from async_rlhf.text.chat_template import ChatTemplate
from testkit import runs, tiny

TURNS = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ CONTENT }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)
CONTENTS = {
    "plain": "m.content",
    "drops earlier thoughts": "m.content if loop.last else m.content.split(')')[-1]",
    "moves the system prompt": "(messages[0].content if loop.last and m.role == 'user') ~ m.content",
    "numbers the turns": "loop.index ~ m.content",
}
SHORT = {"prompt": "q", "completion": "y", "chosen": "y", "rejected": "n"}
LONG = {"prompt": "q", "completion": "y" * 90, "chosen": "x" * 89 + "y", "rejected": "x" * 89 + "n"}


def fitted(config):
    """The options without a length."""
    options = config.to_dict()
    del options["data"]["max_len"]
    return Config(**options)


def sequences(config, tokenizer, rows, max_len=100_000):
    examples = load_examples(config, ExampleEncoder(config, tokenizer, max_len), rows)
    found = [each.last for row in range(len(examples)) for each in examples[row].trajectories]
    examples.close()
    return [([*each.prompt_ids, *each.response_ids], each.response_ids[each.action_mask].tolist()) for each in found]


@pytest.mark.parametrize("name", ["sft", "rm", "dpo"])
async def test_a_row_that_does_not_fit_is_left_out_and_counted(name, offline):
    config = offline(name)
    metrics = (await train(config, prompts=[SHORT, LONG])).metrics
    assert (metrics["dropped/too_long"], metrics["truncated"]) == (1, 0)
    assert not any("x" in sample["response"] or "yy" in sample["response"] for sample in runs.lines(config, "samples"))


@pytest.mark.parametrize("name", ["sft", "rm", "dpo"])
async def test_if_most_do_not_fit_the_refusal_has_the_length_that_would(name, offline):
    with pytest.raises(DataError, match=r"2 of 3 rows are too long. The longest is prompts\[1\].*max_len 93 would"):
        await train(offline(name), prompts=[SHORT, LONG, LONG])
    assert "dropped/too_long" not in (await train(offline(name, {"data.max_len": 93}), prompts=[LONG])).metrics


async def test_without_a_length_the_data_is_fitted_up_to_the_context(offline, tiny_model):
    config = fitted(offline("dpo", {"model.model_name_or_path": tiny_model(max_position_embeddings=1024)}))
    rows = [SHORT, LONG | {"prompt": "q" * 600}, LONG | {"prompt": "q" * 1000}]
    with pytest.raises(DataError, match=r"max_len 1092 would fit them all, but the model's context is 1,024"):
        await train(config, prompts=rows[2:])
    assert (await train(config, prompts=rows)).metrics["dropped/too_long"] == 1
    assert max(len(each["prompt_ids"] + each["response_ids"]) for each in runs.lines(config, "samples")) == 692
    assert "max_len" not in Config.from_file(f"{config.ckpt.output_dir}/run.yaml").to_dict()["data"]


def test_the_longest_in_memory_is_the_last_that_the_plan_does_not_warn_of(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "max_position_embeddings": 10**6}
    tiny.make_config(**sizes).save_pretrained(tmp_path)
    config, machine = (
        Config(algo={"name": "sft"}, actor={"model_name_or_path": tmp_path}),
        Machine((1,), 8, False, 80 << 30),
    )

    def warns(length):
        options = config.updated({"data.max_len": length})
        layout = plan_layout(options, machine)
        options = plan.with_fitting_budget(options, layout, machine)
        return "not fit" in "".join(plan.cautions(options, layout, machine, 1000))

    longest = plan.longest_in_memory(config, machine, 10**6)
    assert 2048 < longest < 10**6 and (warns(longest), warns(longest + 128)) == (False, True)


async def test_the_memory_bounds_the_fitted_length(offline, monkeypatch):
    monkeypatch.setattr(plan, "longest_in_memory", lambda *_: 50)
    with pytest.raises(DataError, match="max_len 93 would fit them all, but by the plan only 50 tokens fit"):
        await train(fitted(offline("sft")), prompts=[LONG])


@pytest.mark.parametrize("tokenizer", [tiny.make_tokenizer(), tiny.make_tokenizer(add_bos=True)], ids=["plain", "bos"])
@pytest.mark.parametrize("words", [3, 50, 40_000])
def test_pretraining_text_is_split_and_each_token_is_trained_once(words, tokenizer, offline):
    text = " ".join(map(str, range(words)))
    parts = sequences(offline("sft"), tokenizer, [text], 32)
    whole = tokenizer.encode(f"{text} </s>")
    assert [token for _, trained in parts for token in trained] == whole[1:]
    assert max(len(ids) for ids, _ in parts) <= 32
    assert whole[0] != tiny.BOS or all(ids[0] == tiny.BOS for ids, _ in parts)


def long_chat(exchanges):
    texts = [f"(x{turn}) some words" for turn in range(2 * exchanges)]
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return [{"role": "system", "content": "be brief"}, *turns]


@pytest.mark.parametrize("make", [tiny.make_tokenizer, tiny.make_sentencepiece_tokenizer])
@pytest.mark.parametrize("content", CONTENTS)
def test_a_long_chat_has_the_tokens_of_its_turns_rendered_one_by_one(content, make, offline, monkeypatch):
    tokenizer, rows = make(), [long_chat(7)]
    tokenizer.chat_template = TURNS.replace("CONTENT", CONTENTS[content])
    rows[0][6]["weight"] = 0
    quick = sequences(offline("sft"), tokenizer, rows)
    monkeypatch.setattr(turns, "FEW_TURNS", 99)
    assert quick == sequences(offline("sft"), tokenizer, rows)
    assert len(re.findall("some words", "".join(tokenizer.decode(trained) for _, trained in quick))) == 6


@pytest.mark.parametrize("content", [*CONTENTS][:3])
def test_twice_the_exchanges_render_and_tokenise_twice_the_text(content, offline, monkeypatch):
    tokenizer, characters = tiny.make_tokenizer(), [0]
    tokenizer.chat_template = TURNS.replace("CONTENT", CONTENTS[content])
    render, tokenise = ChatTemplate.render, type(tokenizer).__call__

    def counted(texts):
        characters[0] += sum(map(len, texts))
        return texts

    monkeypatch.setattr(ChatTemplate, "render", lambda *given, **named: counted([render(*given, **named)])[0])
    monkeypatch.setattr(
        type(tokenizer), "__call__", lambda self, texts, **named: tokenise(self, counted(texts), **named)
    )
    costs = []
    for exchanges in (40, 80):
        characters[0] = 0
        sequences(offline("sft"), tokenizer, [long_chat(exchanges)])
        costs.append(characters[0])
    assert costs[1] < 2.1 * costs[0]


@pytest.mark.parametrize("truncate", [False, True])
async def test_a_run_with_a_fitted_length_resumes_with_the_same_rows(truncate, offline):
    config = fitted(offline("sft", {"data.truncate": truncate, "train.batch_size": 1, "ckpt.save_steps": 1}))
    rows = [{"prompt": "q" * 9, "completion": "</s>"}, SHORT]
    await train(config.updated({"train.max_steps": 1}), prompts=rows)
    assert (await train(config.updated({"ckpt.load_enable": True}), prompts=rows)).steps == 2
