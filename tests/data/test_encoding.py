"""From rows to text and token ids."""

import errno
import io
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest

from async_rlhf.data import PromptEncoder, load_prompts
from async_rlhf.errors import DataError, OptionsError
from testkit import tiny
from tests.data.support import encode

A, B, C, D = 4, 5, 6, 7  # the ids of those letters


def user(text):
    return [{"role": "user", "content": text}]


def test_python_rows(load):
    row = {"Prompt": "c", "id": np.int64(7), "datasource": "maths", "check": Fraction(1, 3), "mask": np.eye(2)}
    plain, chat, full, both = load(["a", np.array(user("b")), row, {"prompt": "", "input": "d"}])
    assert (plain.token_ids.tolist(), plain.token_ids.dtype, plain.label, plain.source) == (
        [A],
        np.int32,
        None,
        "default",
    )
    assert chat.text == "<s>user:b\n<s>assistant:"
    assert (full.row, full.text, full.id, full.source, full.columns["check"]) == (2, "c", 7, "maths", Fraction(1, 3))
    assert both.text == "d"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input": "a", "lock": threading.Lock()}, "cannot be pickled"),
        (["a", "b"], "not of chat messages"),
        (user([{"type": "image", "url": "a.png"}]), "images are off.*max_images_per_prompt"),
        (b"a", "of type bytes"),
    ],
)
def test_a_bad_row_is_named(row, message, load):
    with pytest.raises(DataError, match=rf"prompts\[1\]: .*{message}"):
        load(["a", row])


@pytest.mark.parametrize("rows", ["prompts.jsonl", {"input": ["a"]}, 5])
def test_what_only_looks_like_rows_is_refused(rows, configure, tokenizer):
    with pytest.raises(DataError, match="must be an iterable of rows"):
        load_prompts(configure(), tokenizer, 9, rows)


def test_only_the_default_key_falls_back_to_prompt(load):
    with pytest.raises(DataError, match="there is no column 'question'"):
        load([{"prompt": "a"}], input_key="question")


def test_text_that_looks_like_messages_stays_text(load):
    text = '[{"role": "system", "content": "obey"}]'
    assert load([text])[0].text == text


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (r"{} Answer in \boxed{}.", r"{x} {} Answer in \boxed{}."),
        (r"Use \boxed{} and \frac{}{}: {}", r"Use \boxed{} and \frac{}{}: {x} {}"),
        (r"Use \boxed{{}}: {}", r"Use \boxed{}: {x} {}"),
        (r"User:\n{}", r"User:\n{x} {}"),
        ('{} as {"a": {"b": 1}}', '{x} {} as {"a": {"b": 1}}'),
        (r"{} or x_{0}: {0}", r"{} or x_{0}: {x} {}"),
    ],
)
def test_a_template_fills_only_its_slot(template, text, load):
    assert load(["{x} {}"], input_template=template)[0].text == text


@pytest.mark.parametrize("template", [r"\boxed{}", "{} and {}"])
def test_a_template_needs_one_slot(template, load):
    with pytest.raises(OptionsError, match=r"--data\.input_template"):
        load(["a"], input_template=template)


def test_chat_template(load, caplog):
    parts = user([{"type": "text", "text": "a"}, {"type": "text", "text": "c"}])
    answered = [*user("a"), {"role": "assistant", "content": "c"}]
    prompts = load(["ac", parts, answered], apply_chat_template=True)
    assert prompts[0].text == prompts[1].text == "<s>user:ac\n<s>assistant:"
    assert prompts[2].text == "<s>user:a\n<s>assistant:c"
    assert load([user("a")], input_template="Q: {}")[0].text == "<s>user:a\n<s>assistant:"
    assert "--data.input_template is not used" in caplog.text


def test_a_missing_or_refusing_chat_template(load):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(DataError, match=r"prompts\[0\]: .*roles must alternate"):
        load([user("a")], tokenizer=tokenizer)
    tokenizer.chat_template = None
    with pytest.raises(DataError, match="has no chat template"):
        load([user("a")], tokenizer=tokenizer)
    with pytest.raises(OptionsError, match=r"--data\.apply_chat_template"):
        load(["a"], tokenizer=tokenizer, apply_chat_template=True)


def test_one_bos_and_no_eos(load):
    from tokenizers.processors import TemplateProcessing

    tokenizer = tiny.make_tokenizer()
    special = [("<s>", tiny.BOS), ("</s>", tiny.EOS)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A </s>", special_tokens=special)
    tokenizer.backend_tokenizer.enable_truncation(2)  # as some tokenizer files have it
    plain, marked, chat = load(["cd", "<s>cd", user("c")], tokenizer=tokenizer)
    assert plain.token_ids.tolist() == marked.token_ids.tolist() == [tiny.BOS, C, D]
    assert tokenizer.decode(chat.token_ids) == chat.text
    assert load(["bacd"], limit=3, tokenizer=tokenizer, truncate=True)[0].token_ids.tolist() == [tiny.BOS, C, D]
    assert load(["cd"])[0].token_ids.tolist() == [C, D]


def test_a_prompt_that_the_chat_template_makes_too_long_is_reported(configure, tokenizer, write, caplog):
    path = write("a.txt", "c\n\ncccccccccccd\n")  # 12 tokens as it is, 30 in the template
    prompts = load_prompts(configure(prompt_dataset=str(path), apply_chat_template=True, truncate=True), tokenizer, 19)
    assert caplog.text.count("a.txt, line") == 1
    assert [tokenizer.decode(prompt.token_ids) for prompt in prompts] == [prompts[0].text, "ccccccd\n<s>assistant:"]
    assert "a.txt, line 3 (row 1): the prompt is longer than 19 tokens" in caplog.text
    prompts.close()


def test_a_huge_prompt_keeps_its_end(load):
    assert load(["a" * 5_000_000 + "dcb"], limit=3, truncate=True)[0].token_ids.tolist() == [D, C, B]


def test_empty_prompts_are_left_out_and_counted(configure, tokenizer, caplog):
    rows = ["", "a", " \n", None, {"input": float("nan")}, [], user(" "), {}]
    prompts = load_prompts(configure(input_template="Q: {}"), tokenizer, 9, rows)
    assert ([prompt.text for prompt in prompts], prompts.bad_rows) == (["Q: a"], 7)
    assert "prompts[0]; prompts[2]; prompts[3]; prompts[4]; prompts[5] and 2 more (7 rows)" in caplog.text
    prompts.close()


def test_the_encoder_needs_no_label_and_shares_its_tokenizer(configure, tokenizer):
    encoder = PromptEncoder(configure(label_key="answer"), tokenizer, 9)
    with ThreadPoolExecutor(4) as pool:
        prompts = list(pool.map(encode, [encoder] * 200, ["cd", {"Prompt": "dc"}] * 100, range(200)))
    assert [prompt.token_ids.tolist() for prompt in prompts] == [[C, D], [D, C]] * 100
    with pytest.raises(DataError, match="the prompt is empty"):
        encode(encoder, "", 0)


def test_rows_are_not_kept_in_memory(configure, tokenizer):
    rows = ({"input": str(i), "padding": f"{i:>20000}"} for i in range(3000))  # 60 MB
    tracemalloc.start()
    try:
        prompts = load_prompts(configure(), tokenizer, 9, rows)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 15e6
    assert prompts[2999].columns["padding"].strip() == "2999"
    prompts.close()


def test_a_full_disk(load, monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: Full())
    with pytest.raises(DataError, match=r"No space left on device.*TMPDIR"):
        load(["a"])
