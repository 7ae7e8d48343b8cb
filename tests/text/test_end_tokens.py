"""A reply ends where the chat template ends a turn, in training and in what is exported."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, ProcessorMixin

from async_rlhf.models.roles.actor import Actor
from async_rlhf.text.decoding import decode
from async_rlhf.text.tokenizer import load_tokenizer, stop_token_ids
from testkit import tiny, vision_models
from tests.models.support import CPU, make_config

TOKENS = "<|open|> <|end|> <|last|> <|call|> <|user|> <|tool|> <|assistant|> <call> </call> </answer>".split()  # noqa: SIM905
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}</call>{% endfor %}"
OPEN = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"


def turns(body, after=OPEN):
    return "{% for m in messages %}" + body + "{% endfor %}" + after


CHATML = turns("<|open|>{{ m.role }}\n{{ m.content }}" + CALLS + "<|end|>\n")
GLM = turns("<|{{ m.role }}|>{{ m.content }}" + CALLS, "{{ '<|assistant|>' if add_generation_prompt }}")
HARMONY = turns(
    "{% if m.thinking %}<|open|>thought{{ m.thinking }}<|end|>{% endif %}<|open|>{{ m.role }}"
    "{% if m.tool_calls %}{{ m.tool_calls[0].function.name }}<call>{}<|call|>{% else %}{{ m.content }}"
    "{{ '<|last|>' if loop.last and not add_generation_prompt else '<|end|>' }}{% endif %}"
)
TEMPLATES = {
    "a token closes each turn": (CHATML, "<|end|>"),
    "no turn is closed": (GLM, "<|user|> <|tool|>"),
    "a thought ends as an earlier turn does": (HARMONY, "<|last|> <|call|>"),
    "a thought ends as every turn does": (HARMONY.replace("<|last|>", "<|end|>"), "<|call|>"),
    "two tokens close a turn": (CHATML.replace("<|end|>", "</answer><|end|>"), "<|end|>"),
    "the text ends after the last turn": (CHATML + "{{ '<|last|>' if not add_generation_prompt }}", "<|end|>"),
    "the next reply is always opened": (CHATML.replace(OPEN, "<|open|>assistant\n"), "<|end|>"),
    "calls are wrapped together": (
        turns("<|open|>{{ m.content }}{% if m.tool_calls %}<call>{{ m.tool_calls }}</call>{% endif %}<|end|>"),
        "<|end|>",
    ),
    "text closes a turn": (turns("{{ m.role }}: {{ m.content }}\n\nEND\n", "assistant:"), ""),
    "one token opens every turn": (tiny.CHAT_TEMPLATE, ""),
    "every chat is refused": ("{{ raise_exception('no') }}", ""),
}


def base_model(folder, template=None, *, special=True):
    """Its tokenizer has the chat tokens, and its only end token is </s>."""
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(TOKENS, special_tokens=special)
    tokenizer.add_tokens(["\n\n", "END"])
    tokenizer.chat_template = template
    return tiny.save_model(folder, tokenizer=tokenizer, vocab_size=len(tokenizer))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return base_model(tmp_path_factory.mktemp("base"))


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_reply_ends_where_the_template_ends_a_turn(base, name):
    template, ends = TEMPLATES[name]
    tokenizer = load_tokenizer(base, make_config(base, {"data.tokenizer_chat_template": template}))
    assert set(tokenizer.convert_ids_to_tokens(list(stop_token_ids(base, tokenizer)))) == {"</s>", *ends.split()}


def test_an_end_token_is_no_part_of_a_reply_s_text(tmp_path):
    path = base_model(tmp_path, CHATML, special=False)
    tokenizer = load_tokenizer(path, make_config(path))
    ids = tokenizer.encode("<call>a</call><|end|>")
    assert ids == AutoTokenizer.from_pretrained(path).encode("<call>a</call><|end|>")
    assert decode(tokenizer, ids, special=False) == "<call>a</call>"


def test_an_export_and_its_adapter_keep_the_template_and_stop_where_it_does(base, tmp_path):
    Actor(make_config(base, {"data.tokenizer_chat_template": CHATML, "ds.lora.rank": 2}), CPU, 0).export(tmp_path)
    end = AutoTokenizer.from_pretrained(base).convert_tokens_to_ids("<|end|>")
    for path in map(str, (tmp_path, tmp_path / "adapter")):
        assert load_tokenizer(path, make_config(path)).chat_template == CHATML
        assert GenerationConfig.from_pretrained(path).eos_token_id == [tiny.EOS, end]
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    output = model.generate(torch.tensor([[5]]), max_new_tokens=4, sequence_bias=[[[end], 100.0]])
    assert output.tolist() == [[5, end]]


@pytest.mark.parametrize("given", [None, "Given. "])
def test_a_vision_model_s_export_and_adapter_show_images_with_the_trained_template(given, tmp_path):
    path = vision_models.save(tmp_path / "base", "idefics3")
    own = ProcessorMixin.get_processor_dict(path)[0]["chat_template"]
    (tmp_path / "base" / "chat_template.json").write_text(json.dumps({"chat_template": own}))
    (tmp_path / "base" / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)  # the tokenizer's shows only text
    options = {"ds.lora.rank": 2, "data.tokenizer_chat_template": given and given + own}
    Actor(make_config(path, options), CPU, 0).export(out := tmp_path / "out")
    for later in map(str, (out, out / "adapter")):
        config = make_config(later, {"data.max_images_per_prompt": 1})
        assert load_tokenizer(later, config).chat_template == (given or "") + own
