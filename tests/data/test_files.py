"""Text files as people save them give the prompts of a clean one, or an error that says where and why."""

import csv
import gzip
import json

import pytest

from async_rlhf.config import Config
from async_rlhf.data.columns import Columns
from async_rlhf.data.example_columns import ExampleColumns
from async_rlhf.data.formats import decoding, read_file
from async_rlhf.data.loading import reading_of
from async_rlhf.data.rows import MAX_ROW_CHARS
from async_rlhf.errors import DataError

PAIRS = [('a café, "or" not?', "007"), ("two\nlines", "1.50"), ("NA", "null")]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in PAIRS]
CSV = 'prompt,answer\n"a café, ""or"" not?",007\n"two\nlines",1.50\nNA,null\n'
SEMICOLONS = 'prompt;answer\n"a café, ""or"" not?";007\n"two\nlines";1.50\nNA;null\n'
TSV = SEMICOLONS.replace(";", "\t")
BODY = CSV.removeprefix("prompt,answer\n")
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CHAT = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hi"}]
RENDERED = "<s>system:be brief\n<s>user:hi\n<s>assistant:"

SAME = {
    "clean.csv": CSV,
    "UPPER.CSV": CSV,
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": SEMICOLONS,
    "declared.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": TSV,
    "unicode-text.txt": TSV.encode("utf-16"),
    "big-endian.tsv": ("\ufeff" + TSV).encode("utf-16-be"),
    "header.csv": " Prompt , ANSWER\n" + BODY,
    "title.csv": "Prompt,\nExported by,Ann\n,\n" + CSV,
    "empty-rows.csv": "\n" + CSV + ",\n\n  \n",
    "fenced.csv": "```csv\n" + CSV + "```\n",
    "prose-title.csv": "Exported by Ann, in May\n" + CSV,
    "joined.csv": CSV.replace("NA,", "\ufeffprompt,answer\nNA,"),
    "spaced.csv": 'answer, prompt\n007, "a café, ""or"" not?"\n1.50, "two\nlines"\nnull, NA',
    "index.csv": ',prompt,answer,\n0,"a café, ""or"" not?",007,\n1,"two\nlines",1.50,\n2,NA,null,\n',
    "clean.jsonl": JSONL,
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "powershell.jsonl": JSONL.replace("\n", "\r\n").encode("utf-16"),
    "notes.jsonl": "// by Ann\n\n" + JSONL.replace("}\n", "},\n\n"),
    "keys.jsonl": JSONL.replace('"prompt"', '"Prompt "'),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "list.jsonl": json.dumps(ROWS),
    "lines.json": JSONL,
    "typed.json": "/* by\nAnn */ [ // all\n" + JSONL.replace("}\n", "},\n").replace("\\n", "\n") + "]",
    "list.json": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "wrapped.json": json.dumps({"version": 1, "questions": ROWS}),
    "splits.json": json.dumps({"test": ROWS[:1], "train": ROWS}),
    "by-id.json": json.dumps(dict(zip("abc", ROWS, strict=True))),
    "lists.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "pandas.json": json.dumps({key: {i: row[key] for i, row in enumerate(ROWS)} for key in ROWS[0]}),
    "pandas-split.json": json.dumps({"columns": ["prompt", "answer"], "index": [0, 1, 2], "data": PAIRS}),
}


@pytest.mark.parametrize("name", SAME)
def test_saved_forms_give_the_same_prompts(name, load, write):
    prompts = load(write(name, SAME[name]), label_key="answer")
    assert [(prompt.text, prompt.label) for prompt in prompts] == PAIRS


REFUSED = {
    "column.csv": (
        "Report\nid,Question\n1,hi\n",
        r"line 2: there is no column 'input'.*'id', 'Question'.*key 'Question'",
    ),
    "column.jsonl": (
        '{"input": "a"}\n\n{"inptu": "b"}\n',
        r"line 3: there is no column.*mean --data.input_key 'inptu'",
    ),
    "comma.csv": ("input,answer\na,1\nb, c,2\n", "line 3 has 3 cells, but the header in line 1 has 2"),
    "quote.csv": ('input,answer\n"a\nb",1\n"c,2\nd,3\n', "line 4: a quoted cell is not closed"),
    "twice.csv": ("input,x,x\na,1,2\n", "line 1: two columns are named 'x'"),
    "case.csv": ("Input,INPUT\na,b\n", "several columns could be 'input'"),
    "chat.csv": ('input\n"[{""role"": ""user"""\n', "line 2: the prompt begins like a list of chat messages"),
    "cut.jsonl": ('{"input": "a"}\n{"input": "b', "line 2: this is not valid JSON. Unterminated string"),
    "cut.json": ('[\n{"input": "a"},\n', "the file is cut off"),
    "comma.jsonl": ('{"input": "a",}', "line 1: .* comma"),
    "twice.jsonl": ('{"input": "a", "input": "b"}', "line 1: the key 'input' appears twice"),
    "number.jsonl": ('{"input": "a"}\n{"input": 5}', "line 2: the prompt is of type int"),
    "message.json": ('{"input": {"role": "user", "content": "a"}}', "line 1: the prompt is of type dict"),
    "half.jsonl": ('{"input": "a\\ud83d"}', "line 1: .*surrogate"),
    "lists.json": (json.dumps({"a": ROWS, "b": ROWS}), "'a', 'b'. Choose one with --data.prompt_split"),
    "wrappers.json": (json.dumps({"data": ROWS, "examples": ROWS}), "'data', 'examples'. Choose one"),
    "cells.json": (json.dumps({"columns": ["input"], "data": [["a"], ["b", "c"]]}), "item 2 has 2 cells"),
    "break.csv": ("input,answer\nWhat is\n2+2?,4\n", "line 2 has 1 cell, .* line break in double quotes"),
    "comment.csv": ("input,answer\na,1\n# of primes below 10\n", "line 3 has 1 cell, .* delete comments"),
    "gap.csv": ("input,source,answer\na,x,1\nb,2\n", "line 3 has 2 cells, but the header in line 1 has 3"),
    "trailing.csv": ("input,answer,\na,1,\nb, c,2,\n", "line 3 has 4 cells"),
    "total.csv": ("input,answer\nSum,3\nPartial,7\nTotal,5\n", "line 4: 'Total' could be a prompt.*Delete the row"),
    "sum.csv": (CSV + "Total,8.5\n", "line 6: 'Total' could be a prompt.*Delete the row"),
    "count.csv": ("id,input\n1,a\n2,b\nTotal,2\n", "line 4: 'Total' could be a prompt"),
    "subtotal.csv": ("input,answer\na,3\nSubtotal,1\nb,4\n", "line 3: 'Subtotal' could be a prompt"),
    "again.csv": ("input\noutput\ninput\n", "line 3 repeats the header"),
    "cell.csv": ("question,kind\nWhy?,prompt\nHow?,other\n", "line 2 names the prompt's column.*--data.input_key"),
    "word.csv": ("word\noutput\ninput\nerror\n", "line 3 names the prompt's column"),
    "inches.tsv": ('input\tx\n"open\t1\n5"\t2\n', "lines 2 to 3 could be several rows"),
    "deep.jsonl": ('{"input": "a", "x": ' + "[" * 100 + "]" * 100 + "}", "line 1: .* more than 100 levels"),
    "deeper.json": ("[" * 100_000, "line 1: .* more than 100 levels"),
    "mixed.txt": ("é è\nà\n".encode() + "é\n".encode("cp1252"), "line 3: the text is not valid utf-8"),
    "unclear.txt": ("a\nvysvět\n".encode("cp1250"), "line 2: .*not valid utf-8.*--data.encoding"),
    "old-mac.txt": ("a\rb\ré\r".encode("mac_roman"), "line 3: .*not valid utf-8"),
    "no-mark.txt": ("a\nb\n".encode("utf-16-le"), "line 1: .*NUL.*--data.encoding"),
    "wide.txt": ("a\nb\n".encode("utf-32"), "line 1: .*NUL.*--data.encoding"),
    "cut.txt": ("a\nb\nc".encode("utf-16")[:-1], "line 3: .*not valid utf-16"),
    "cut.csv.gz": (gzip.compress(CSV.encode())[:-12], "gzip data is cut off"),
    "workbook.csv": (b"PK\x03\x04...", "Excel workbook"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "sheet.ods": (b"", "Save a spreadsheet as .xlsx or CSV"),
    "sheet.xlsx": (b"", "not an Excel workbook"),
    "empty.jsonl": ("", "holds no prompts"),
    "header.csv": ("input\n", "holds no prompts"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_errors_name_the_file_the_line_and_the_cause(name, load, write):
    content, message = REFUSED[name]
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        load(write(name, content))


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "It\u2019s 5 € for a crème brûlée in São Paulo, “größer” at 20 °C"),
        ("cp1251", "Сколько будет два плюс два? Объясните решение задачи подробно."),
        ("cp932", "日本の首都はどこですか。理由も説明してください。"),
        ("cp950", "台灣最高的山是哪一座。請詳細說明你的理由\uff5e"),
        ("cp1250", "Czy mogę prosić o pomoc?"),
        ("cp850", "It costs £5"),
        ("utf-16-be", "naïve"),
        ("utf-32", "naïve"),
    ],
)
def test_an_encoding_is_never_guessed(encoding, text, load, write, caplog):
    path = write("a.txt", ("x\n" + " " * 70_000 + "\n" + text + "\n").encode(encoding))
    with pytest.raises(DataError, match=rf"a.txt, line {1 if 'utf' in encoding else 3}: .*--data.encoding"):
        load(path)
    assert [prompt.text for prompt in load(path, encoding=encoding)] == ["x", text]
    assert not caplog.text


def test_options_name_the_encoding_and_delimiter(load, write, caplog):
    options = {"encoding": "cp1250", "delimiter": "~", "label_key": "x"}
    [prompt] = load(write("a.csv", "input~x\nřešení, a~1\n".encode("cp1250")), **options)
    assert (prompt.text, prompt.label, caplog.text) == ("řešení, a", "1", "")
    for marked in ("utf-8-sig", "utf-16"):  # the option holds for all files, so a file's own mark comes first
        assert load(write("b.csv", "input~x\né~1\n".encode(marked)), **options)[0].text == "é"


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", 'The movie was \r\n\r\n# a, "b"\tc\u2028d', ["The movie was ", '# a, "b"\tc\u2028d']),
        ("a.csv", 'prompt\nyes, no\n"a, b"\n# c\nTotal\n', ["yes, no", "a, b", "# c", "Total"]),
        ("a.csv", "prompt,y\n# a,1\nTotal,1\n```b,2\nTotal,Gesamt\n", ["# a", "Total", "```b", "Total"]),
        ("a.csv", ",prompt\n0,# a\n1,Total\n", ["# a", "Total"]),
        ("a.csv", "prompt,y,,\na,1\nb,2,,a remark\n", ["a", "b"]),
        ("a.txt", "a\nInput\tOutput\nb\n", ["a", "Input\tOutput", "b"]),
        ("a.tsv", 'x\tinput\n1\t"if a:\n\tb"\n', ["if a:\n\tb"]),
        ("a.csv", ",prompt,kind\n0,a,input\n1,b,input\n", ["a", "b"]),
        ("a.tsv", 'input\tx\n"Hi" he said\t1\n"open\t2\n5" nail\t3\n', ['"Hi" he said', '"open', '5" nail']),
        ("a.json", '["a", "b"]', ["a", "b"]),
        ("a.jsonl", f"{json.dumps(CHAT)}\n" * 2, [RENDERED] * 2),
        ("a.jsonl", json.dumps({"prompt": CHAT}), [RENDERED]),
        ("a.tsv", f"prompt\tx\n{json.dumps(CHAT)}\t1\n{CHAT!r}\t2\n", [RENDERED] * 2),
    ],
)
def test_layouts(name, content, texts, load, write):
    assert [prompt.text for prompt in load(write(name, content))] == texts


MENTION = "Define these words: model, prompt, token"


@pytest.mark.parametrize(
    "rows",
    [
        [MENTION],
        [MENTION, "What is 2+2?"],
        ["What is 2+2?", MENTION, "Name a colour"],
        [MENTION, "Sort these words: c, b, a"],
        ["Define these words: model,prompt,token", "Why?"],
        ["model, prompt, token", "Why?", "Yes, or no?"],
        ["Which is best; input; or output", "Why?"],
        ["Fill the table: a | prompt | b"],
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_a_row_that_mentions_the_column_is_not_the_header(name, rows, load, write, caplog):
    assert [prompt.text for prompt in load(write(name, "\n".join(["prompt", *rows])))] == rows
    assert not caplog.text


def test_such_a_row_does_not_hide_a_wrong_column_name(load, write):
    with pytest.raises(DataError, match=r"no column 'input'"):
        load(write("a.csv", f"question\nWhy?\n{MENTION}\nHow?\n"))


def test_a_row_under_an_index_may_be_the_name_of_the_column(load, write):
    assert [prompt.text for prompt in load(write("a.csv", ",prompt\n0,input\n1,b\n"))] == ["input", "b"]


@pytest.mark.parametrize("header", ["prompt,y", "prompt, y", "prompt,Expected answer (a number only)"])
@pytest.mark.parametrize("title", ["Prompt", "Prompt,", "Our best prompts"])
def test_a_title_may_be_the_name_of_the_column(title, header, load, write):
    assert [prompt.text for prompt in load(write("a.csv", f"{title}\n{header}\na,1\nb,2\n"))] == ["a", "b"]


def long_array(last):
    """A list on one line that is longer than a row may be, with `last` as its second item from the end."""
    rows = [json.dumps({"input": str(i), "y": i / 10, "padding": "x" * (MAX_ROW_CHARS // 10)}) for i in range(11)]
    return f'[{", ".join(rows)}, {last}, {{"input": "end", "y": 1}}]'


@pytest.mark.parametrize(
    ("written", "label"),
    [
        ("1E5", 1e5),
        ("1" + "0" * 30, 10**30),
        ('{"a": ["\\ud83d\\ude00", null, 0.1]}', {"a": ["😀", None, 0.1]}),
        ("1e999", "1e999"),
        ("Infinity", float("inf")),
        ('1, "z": NaN', 1),
        ('1, "y": 1', 1),
        ('"a\tb"', "a\tb"),
        ('"\\ud83d and more"', "\ud83d and more"),
    ],
)
def test_a_long_array_reads_like_a_short_one(written, label, load, write):
    prompts = load(write("a.json", long_array(f'{{"input": "a", "y": {written}}}')), label_key="y")
    assert [repr(prompt.label) for prompt in prompts] == list(map(repr, [*(i / 10 for i in range(11)), label, 1]))


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ('{"input": "a", "input": "b"}', "appears twice"),
        ("[" * 100_000, "more than 100 levels"),
        ('{"input": }', "not valid JSON"),
        ('{"input": "a", "z": "' + "x" * (MAX_ROW_CHARS + 100_000) + '"}', "more than 16,000,000 characters"),
    ],
    ids=["key", "depth", "syntax", "size"],
)
def test_a_long_array_is_refused_like_a_short_one(item, message, load, write):
    with pytest.raises(DataError, match=message):
        load(write("a.json", long_array(item)))


def test_a_long_array_is_read_only_as_far_as_it_is_used(load, write):
    content = long_array('"' + "x" * 300_000 + '"').encode("utf-8-sig") + b"\xff"
    assert [prompt.text for prompt in load(write("a.json", content), max_samples=2)] == ["0", "1"]


def test_json_labels_are_not_rounded(load, write):
    written = ['"007"', "7", "0.1", "1" + "0" * 30, "0.12345678901234567890123", "1e999", '["a", 1]']
    path = write("a.jsonl", "".join(f'{{"input": "a", "y": {label}, "z": NaN}}\n' for label in written))
    labels = [prompt.label for prompt in load(path, label_key="y")]
    assert labels == ["007", 7, 0.1, 10**30, "0.12345678901234567890123", "1e999", ["a", 1]]


def test_what_a_table_loses_is_reported(load, write, caplog):
    prompts = load(write("a.csv", "Title\ninput,y\na,\n,2\nb,3\n"), label_key="y")
    assert [(prompt.row, prompt.text, prompt.label) for prompt in prompts] == [(0, "a", ""), (1, "b", "3")]
    for remark in ("2: this is taken as the header", "3: the label is empty", "4: the prompt is empty"):
        assert f"a.csv, line {remark}" in caplog.text


@pytest.mark.parametrize("first", ["Text", "Instruction", "# Prompt"])
def test_every_line_of_a_text_file_is_a_row_to_pretrain_on(first, write):
    lines = [first, '"Hi," he said.', "Total", first]
    path = write("a.txt", "\n".join(lines))
    config = Config.from_args(["sft", "--model.model_name_or_path", "model", "--data.dataset", str(path)])
    assert [row for _, row in read_file(path, reading_of(config, False, ExampleColumns(config)))] == lines


def test_rows_that_straddle_read_blocks(load, write):
    rows = [{"input": f"{i} é\n" + "a" * (i % 997), "y": i / 7} for i in range(600)]
    path = write("a.json", json.dumps(rows, indent=1, ensure_ascii=False).replace("\n", "\r\n"))
    assert [prompt.columns for prompt in load(path, limit=2000)] == rows


@pytest.mark.parametrize("block", [1, 2, 3, 5, 7, 11, 13])
def test_a_block_may_end_anywhere_in_json(block, write, configure, monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK", block)
    values = ["1234567890" * 5, "-1.25e-3", "-Infinity", "true", '"\\ud83d\\ude00 é"', '{"a": [1, {"b": null}]}'] * 5
    gaps = ["\r\n", " // a remark that is longer than the margin\n", ", /* " + "a" * 50 + "\n*/ "] * 10
    path = write("a.jsonl", "".join(value + gap for value, gap in zip(values, gaps, strict=True)))
    rows = list(read_file(path, reading_of(configure(), False, Columns(configure()))))
    assert rows == [(f"{path}, line {line}", json.loads(value)) for line, value in enumerate(values, 1)]


def test_a_json_object_with_a_list_per_column_gives_its_other_keys_to_every_row(load, write):
    path = write("a.json", json.dumps({"system": "be brief", "prompt": ["a", "c"]}))
    assert [prompt.text for prompt in load(path)] == ["be brief\n\na", "be brief\n\nc"]


def test_a_long_cell_is_read_without_changing_the_csv_module(load, write):
    before = csv.field_size_limit()
    [prompt] = load(write("a.csv", f'input,y\nhi,"{"x" * 300_000}"\n'), label_key="y")
    assert (len(prompt.label), csv.field_size_limit()) == (300_000, before)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.txt", "a\n", "x"), ("a.jsonl", '"a"\n{"input": "', "x"), ("a.csv", 'input,y\n"', "x" * 9999 + "\n")],
)
def test_a_row_past_the_limit_is_refused(name, start, filler, load, write):
    with pytest.raises(DataError, match="line 2: the row has more than 16,000,000 characters"):
        load(write(name, start + filler * (MAX_ROW_CHARS // len(filler) + 10)))


def test_a_wrapper_may_be_larger_than_a_row(load, write):
    rows = [{"input": str(i), "padding": "x" * (MAX_ROW_CHARS // 10)} for i in range(11)]
    path = write("a.json", json.dumps({"name": "x", "test": ["no"], "data": rows}))
    assert [prompt.text for prompt in load(path)] == [str(i) for i in range(11)]
