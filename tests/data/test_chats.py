"""A chat renders as `apply_chat_template` renders what its author wrote, whatever has carried it."""

import copy
import csv
import json

import pytest

from async_rlhf.data import PromptEncoder, StreamFeed, load_prompts
from async_rlhf.data.rows import BadRow
from async_rlhf.errors import DataError, OptionsError
from async_rlhf.text.chat_template import plain_messages
from testkit import tiny
from tests.data.support import encode

# It prints all that it is given, so any added null, widened number or unparsed argument shows.
EVERYTHING = (
    "{% if tools %}{{ tools | tojson(sort_keys=true) }}{% endif %}"
    "{% for m in messages %}{{ m | tojson(sort_keys=true) }}{% endfor %}"
    "{% if think is defined %}think={{ think }}{% endif %}{% if effort is defined %}effort={{ effort }}{% endif %}"
    "{% if add_generation_prompt %}>{% endif %}"
)


def user(text):
    return {"role": "user", "content": text}


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


def calling(name, arguments, **fields):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", **fields, "tool_calls": [call]}


RESULT = {"role": "tool", "content": "06:10"}
ROWS = [
    {
        "prompt": [user("tide?"), calling("tide", {"hours": 2, "lat": 48.0, "day": "2031-05-01"}), RESULT],
        "tools": [tool("tide", hours={"type": "number", "minimum": 1}, day={"type": "string"})],
        "chat_template_kwargs": {"think": False, "effort": 1},
    },
    {
        "prompt": [user("wind?"), calling("wind", {"hours": 2.5, "at": [1, None]}, content="wait"), RESULT],
        "tools": [tool("wind", hours={"type": "number", "minimum": 0.5}, unit={"enum": ["kn"]}), tool("rain")],
        "chat_template_kwargs": {"effort": 0.5},
    },
    {"prompt": [{**user("hello"), "name": "guest"}]},
]


def with_template(template):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    return with_template(EVERYTHING)


@pytest.fixture
def texts(load):
    return lambda source, **options: [prompt.text for prompt in load(source, limit=5000, **options)]


def by_author(tokenizer, row):
    options = {"tools": row.get("tools"), **row.get("chat_template_kwargs", {})}
    return tokenizer.apply_chat_template(row["prompt"], tokenize=False, add_generation_prompt=True, **options)


def in_openai_form(rows):
    rows = copy.deepcopy(rows)
    for message in (message for row in rows for message in row["prompt"]):
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            message.setdefault("content", None)
    return rows


def as_table(rows):
    import pyarrow

    return pyarrow.Table.from_pylist(rows)


def save(rows, form, folder):
    """The rows in a file, and its name."""
    import datasets
    import pandas
    import pyarrow.parquet

    path = folder / f"rows.{form.split()[0]}"
    match form:
        case "jsonl":
            path.write_text("\n".join(map(json.dumps, rows)))
        case "json":
            path.write_text(json.dumps({"data": rows}, indent=1))
        case "csv":
            with path.open("w", newline="") as file:
                writer = csv.DictWriter(file, rows[0])
                writer.writeheader()
                writer.writerows({name: json.dumps(cell) for name, cell in row.items()} for row in rows)
        case "csv from pandas":
            pandas.DataFrame(rows).to_csv(path)
        case "parquet":
            pyarrow.parquet.write_table(as_table(rows), path, row_group_size=1)
        case "parquet with tools as text":
            pyarrow.parquet.write_table(as_table([row | {"tools": json.dumps(row.get("tools"))} for row in rows]), path)
        case "folder":
            datasets.Dataset(as_table(rows)).save_to_disk(path)
        case "parquet through datasets' JSON reader":  # which stores mixed objects as JSON, and guesses dates
            name = str(save(rows, "jsonl", folder))
            datasets.Dataset.from_json(name, cache_dir=str(folder / "cache")).to_parquet(path)
    return path


@pytest.mark.parametrize(
    "form",
    [
        *("jsonl", "json", "csv", "csv from pandas", "parquet", "parquet with tools as text", "folder"),
        "parquet through datasets' JSON reader",
    ],
)
@pytest.mark.parametrize("spell", [list, in_openai_form])
def test_every_format_gives_the_authors_text(form, spell, texts, tokenizer, tmp_path, caplog):
    assert texts(save(spell(ROWS), form, tmp_path)) == [by_author(tokenizer, row) for row in ROWS]
    assert not caplog.messages


async def test_python_rows_data_sets_streams_and_generate_give_it_too(texts, configure, tokenizer):
    import datasets

    async def stream():
        for row in ROWS:
            yield row

    expected, encoder = [by_author(tokenizer, row) for row in ROWS], PromptEncoder(configure(), tokenizer, 5000)
    before = copy.deepcopy(ROWS)
    assert texts(ROWS) == [encode(encoder, row, 0).text for row in ROWS] == expected
    prompts = load_prompts(configure(), tokenizer, 5000, datasets.Dataset(as_table(ROWS)))
    assert [prompt.text for prompt in prompts] == expected
    prompts.close()
    feed = StreamFeed(stream(), encoder)
    assert [(await feed.take(1))[0].text for _ in ROWS] == expected
    await feed.close()
    assert before == ROWS


def test_rows_that_were_copied_out_of_a_column_store_lose_its_nulls(texts, tmp_path):
    table = as_table(
        [{**row, "prompt": [user("a"), calling("f", {f"x{i}": 1}), RESULT]} for i, row in enumerate(ROWS[:2])]
    )
    only_tools = as_table([{**row, "prompt": [user("a")]} for row in ROWS[:2]]).to_pylist()
    for source in (table.to_pylist(), table.to_pandas().to_dict("records"), save(only_tools, "jsonl", tmp_path)):
        assert not [text for text in texts(source) if "null" in text or "None" in text]


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet with tools as text"])
def test_a_null_that_the_author_wrote_in_json_stays(form, texts, tokenizer, tmp_path):
    prompt = [user("a"), calling("tide", {"day": None}), RESULT]
    row = {"prompt": prompt, "tools": [tool("tide", day={"type": "string", "default": None})]}
    [text] = texts(save(in_openai_form([row]), form, tmp_path))
    assert text == by_author(tokenizer, row)
    assert text.count("null") == 2


def test_a_rows_arguments_override_the_option(texts):
    rows = [{"prompt": [user("a")], "chat_template_kwargs": own} for own in ({"think": True}, {"think": None}, "")]
    endings = [text.partition("}")[2] for text in texts(rows, chat_template_kwargs={"think": False, "effort": 2})]
    assert endings == ["think=Trueeffort=2>", "think=Falseeffort=2>", "think=Falseeffort=2>"]


def wind(port: str):
    """The wind's force.

    Args:
        port: Its name.
    """


def test_tools_for_text_for_every_row_and_as_functions(texts):
    rows = ["a", {"input": "a", "tools": [wind]}]
    shared, own = texts(rows, apply_chat_template=True, chat_template_kwargs={"tools": [tool("rain")]})
    assert ("rain" in shared, "rain" in own, "wind" in own) == (True, False, True)


def test_the_last_message_can_be_continued(texts, caplog):
    row = {"prompt": [user("a"), {"role": "assistant", "content": "so"}]}
    options = {"chat_template_kwargs": {"continue_final_message": True}, "tokenizer": tiny.make_tokenizer()}
    assert texts([row], **options) == ["<s>user:a\n<s>assistant:so"]
    assert not caplog.messages


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"thinks": False}, r"does not read 'thinks'.*Did you mean 'think'"), ({"tokenize": True}, "cannot set")],
)
def test_an_option_that_cannot_take_effect_is_refused(arguments, message, texts):
    with pytest.raises(OptionsError, match=message):
        texts([[user("a")]], chat_template_kwargs=arguments)


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"prompt": [user("a")], "tools": ["hammer", "saw"]}, "holds no JSON schemas"),
        ({"prompt": [user("a")], "chat_template_kwargs": {"think": False}}, "does not read"),
    ],
)
def test_what_a_row_gives_in_vain_is_warned_about(row, warning, texts, configure, caplog):
    texts([row], tokenizer=tiny.make_tokenizer())
    assert warning in caplog.text
    caplog.clear()
    encoder = PromptEncoder(configure(), tiny.make_tokenizer(), 99)  # as for a stream, whose rows are private
    for index in range(3):
        encode(encoder, row, index)
    assert caplog.text.count(warning) == 1
    assert not [word for word in ("tide", "hammer", "think") if word in "".join(caplog.messages)]


def test_arguments_that_are_no_object_are_shown_as_text(texts, caplog):
    assert '{\\"cut' in texts([[user("a"), calling("tide", '{"cut'), RESULT]])[0]
    assert "not a JSON object" in caplog.text


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": [user("use tide")], "tools": [tool("tide")]}, "does not show the tools"),
        ({"prompt": [user("a"), calling("tide", {}), RESULT]}, "leaves out tool calls"),
        ({"prompt": "a", "tools": [tool("tide")]}, "plain text, so the model would never see its tools"),
        ({"prompt": [user("a"), calling("tide", {})]}, "ends with a tool call"),
        (
            {"prompt": [{"role": "tide", "content": "a"}, user("a")]},
            "a role that",
        ),
        ({"prompt": [{"role": "system", "content": "a"}, user("a")], "system": "tide"}, "'system' holds another"),
        ({"prompt": "a", "context": "tide"}, "never see the column 'context'"),
        ({"prompt": "a", "history": "tide"}, "holds neither pairs"),
        ({"prompt": "a", "videos": ["tide.mp4"]}, "audio and video are not supported"),
    ],
)
def test_a_row_that_would_lose_a_part_is_refused(row, cause, configure):
    with pytest.raises(BadRow, match=cause) as refusal:
        encode(PromptEncoder(configure(), tiny.make_tokenizer(), 99), row, 0)
    assert "tide" not in refusal.value.cause  # a stream logs it


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"tools": '[{"name": "tide"'}, "the tools is not valid JSON"),
        ({"chat_template_kwargs": "[1]"}, "not a JSON object"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set 'chat_template'"),
        ({"prompt": [user("a"), {"role": "assistant", "tool_calls": [1]}]}, "not JSON objects"),
        ({"prompt": [{"from": "robot", "value": "a"}]}, "unknown speaker.*'robot'"),
    ],
)
def test_a_broken_chat_is_named(columns, message, texts):
    with pytest.raises(DataError, match=rf"prompts\[0\]: .*{message}"):
        texts([{"prompt": [user("a")], **columns}])


def test_a_column_store_that_pandas_wrote_as_a_table(load, tokenizer, tmp_path):
    import pandas as pd

    chat = [{"role": "system", "content": "Be brief."}, user("a}\n {b")]
    pd.DataFrame([{"prompt": chat, "reward_model": {"ground_truth": "7"}}]).to_parquet(tmp_path / "rows.parquet")
    pd.read_parquet(tmp_path / "rows.parquet").to_csv(tmp_path / "rows.csv", index=False)
    [prompt] = load(tmp_path / "rows.csv", limit=5000, label_key="reward_model.ground_truth")
    assert (prompt.text, prompt.label) == (by_author(tokenizer, {"prompt": chat}), "7")


def test_a_template_that_wants_text_gets_text(texts):
    template = (
        "{% for m in messages %}{{ '|' + m.content }}"
        "{% for call in m.tool_calls %}{{ '(' + call.function.arguments }}{% endfor %}{% endfor %}"
    )
    rows = [[user("a"), calling("f", arguments, content=None), RESULT] for arguments in ('{"x":1}', {"x": 1})]
    assert texts(rows, tokenizer=with_template(template)) == ['|a|({"x":1}|06:10', '|a|({"x": 1}|06:10']


@pytest.mark.parametrize(
    ("content", "of_text", "of_parts"),
    [
        ("{{ m.content }}", "ac", "ac"),
        ("{{ m.content if m.content is string }}", "ac", "ac"),
        ("{% for part in m.content %}[{{ part.text }}]{% endfor %}", "[ac]", "[a][c]"),
        ("{{ m.content if m.content is string else m.content | join('/', 'text') }}", "ac", "a/c"),
    ],
)
def test_content_comes_as_parts_where_the_template_reads_them(content, of_text, of_parts, texts):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "c"}]
    tokenizer = with_template("{% for m in messages %}" + content + "{% endfor %}")
    assert texts([[user("ac")], [user(parts)]], tokenizer=tokenizer) == [of_text, of_parts]


def test_rewards_get_their_own_copy_of_plain_messages(load):
    [prompt] = load([[user([{"type": "text", "text": "a"}]), calling("f", '{"x": 1}'), RESULT]], limit=5000)
    plain_messages(prompt.chat).clear()
    assert plain_messages(prompt.chat) == [user("a"), calling("f", {"x": 1}, content=None), RESULT]


SHAREGPT = {
    "conversations": [
        {"from": "human", "value": "tide?"},
        {"from": "function_call", "value": '{"name": "tide", "arguments": {"hours": 2}}'},
        {"from": "observation", "value": "06:10"},
        {"from": "gpt", "value": "the answer"},
    ],
    "system": "be brief",
    "tools": json.dumps([tool("tide")["function"]]),
}


@pytest.mark.parametrize("form", ["jsonl", "json", "parquet", "folder", "csv from pandas"])
def test_a_sharegpt_conversation_ends_before_its_last_reply(form, texts, tokenizer, tmp_path, caplog):
    own_system = [{"from": "system", "value": "be kind", "weight": 0}, {"from": "human", "value": "hello"}]
    rows = [SHAREGPT, {"conversations": own_system, "system": "", "tools": "[]"}]
    first = [{"role": "system", "content": "be brief"}, user("tide?"), calling("tide", {"hours": 2}), RESULT]
    assert texts(save(rows, form, tmp_path)) == [
        by_author(tokenizer, {"prompt": first, "tools": [tool("tide")]}),
        by_author(tokenizer, {"prompt": [{"role": "system", "content": "be kind"}, user("hello")]}),
    ]
    assert not caplog.messages


@pytest.mark.parametrize(
    "turns",
    [
        json.dumps([{"from": "human", "value": "a"}, {"from": "gpt", "value": "c"}]),
        {"from": ["Human", "GPT"], "value": ["a", "c"]},
        [user("a"), {"role": "assistant", "content": "c"}],
    ],
)
def test_other_ways_to_store_a_conversation(turns, texts):
    assert texts([{"conversations": turns}]) == texts([[user("a")]])


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("a.json", '{"conversations": [{"input": "a"}, {"input": "c"}]}', ["a", "c"]),
        ("a.jsonl", '{"input": "a", "conversations": [{"from": "human", "value": "a"}]}', ["a"]),
        ("a.txt", "conversations\na\n", ["conversations", "a"]),
        ("a.csv", "Conversations\nprompt\na\n", ["a"]),
        ("a.csv", "prompt\n[{'value': 3}] is what?\n", ["[{'value': 3}] is what?"]),
    ],
)
def test_what_only_resembles_sharegpt_is_read_as_it_is(name, content, prompts, texts, write):
    assert texts(write(name, content)) == prompts


def test_tools_and_arguments_leave_the_fingerprint_as_it_was_released(configure, tokenizer):
    rows = [*in_openai_form(ROWS), [user([{"type": "text", "text": "a"}, {"type": "text", "text": "c"}])]]
    prompts = load_prompts(configure(), tokenizer, 5000, rows)
    assert prompts.fingerprint == "df1c96ba0c28b9ac2fea1449acd69250"
    prompts.close()
