"""Parquet, folders, data sets and mixtures."""

import json
import os
import subprocess
import sys
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from async_rlhf.data import check_files, count_prompts, load_prompts
from async_rlhf.data.columns import Columns
from async_rlhf.data.data_sets import find_data_sets
from async_rlhf.data.reading import Notes, Reading
from async_rlhf.errors import DataError

CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: main/a.csv}, {split: test, path: main/b.csv}]
- config_name: other
  data_files: other/a.csv
---
"""


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return datasets


def texts(prompts):
    return [prompt.text for prompt in prompts]


def test_verl_parquet_works_as_it_is(load, tmp_path):
    row = {
        "data_source": "gsm8k",
        "prompt": [{"role": "user", "content": "1+1?", "tool_calls": None}],
        "reward_model": {"style": "rule", "ground_truth": "02"},
        "extra_info": {"index": 5},
    }
    pq.write_table(pa.Table.from_pylist([row] * 300), tmp_path / "train.parquet", row_group_size=70)
    prompts = load(tmp_path / "train.parquet")
    last = prompts[-1]
    assert (last.row, last.text, last.label, last.source) == (299, "<s>user:1+1?\n<s>assistant:", "02", "gsm8k")
    assert last.columns == row
    assert load(tmp_path / "train.parquet", label_key="extra_info.index")[0].label == 5


def test_parquet_numbers_stay_as_written(load, tmp_path):
    columns = {"input": ["a"], "short": pa.array([0.1], pa.float32()), "exact": [Decimal("1.10")], "big": [2**62 + 1]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert load(tmp_path / "a.parquet")[0].columns == {"input": "a", "short": 0.1, "exact": "1.10", "big": 2**62 + 1}


def test_damaged_parquet(load, write):
    with pytest.raises(DataError, match=r"a\.parquet is damaged"):
        load(write("a.parquet", b"PAR1 and no more"))


def repeated(text, count):
    return pa.DictionaryArray.from_arrays(pa.array([0] * count, pa.int32()), [text])


@pytest.mark.parametrize("form", ["text", "dictionary", "chats", "one chat", "arrow"])
def test_a_tiny_file_of_huge_repeated_prompts_is_refused_in_little_memory(form, tmp_path):
    column = repeated("x" * 10_000_000, 1000)
    if "chat" in form:
        messages = pa.StructArray.from_arrays([repeated("user", 1000), column], ["role", "content"])
        column = pa.ListArray.from_arrays([0, 1000] if form == "one chat" else list(range(1001)), messages)
    table, path = pa.table({"input": column}), tmp_path / ("a.arrow" if form == "arrow" else "a.parquet")
    if form == "arrow":
        with pa.ipc.new_file(path, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as file:
            file.write_table(table)
    else:
        options = {"write_statistics": False, "dictionary_pagesize_limit": 10**8}
        pq.write_table(table, path, compression="zstd", store_schema=form == "dictionary", **options)
    code = (
        "import sys, tracemalloc, pyarrow; from async_rlhf.config import Config\n"
        "from async_rlhf.data import check_files; tracemalloc.start()\n"
        "data = {'prompt_dataset': sys.argv[1], 'max_samples': 1}\n"
        "try: check_files(Config(actor={'model_name_or_path': 'm'}, data=data))\n"
        "finally: print(tracemalloc.get_traced_memory()[1] + pyarrow.default_memory_pool().max_memory())"
    )
    result = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert "unpacks to more than 1,000,000,000, which is the limit" in result.stderr
    assert int(result.stdout) < 700_000_000


def test_a_few_huge_prompts_are_read(configure, tmp_path):
    pq.write_table(pa.table({"input": ["x" * 10_000_000] * 20}), tmp_path / "a.parquet", compression="zstd")
    assert count_prompts(configure(prompt_dataset=str(tmp_path / "a.parquet"))) == 20


@pytest.mark.parametrize(
    ("train", "other"),
    [
        ("Train.csv", "Test.csv"),
        ("train(1).csv", "test(1).csv"),
        ("train.csv", "eval/a.csv"),
        ("training/a.csv", "training/test.csv"),
        ("rl_training_train.csv", "rl_training_test.csv"),
        ("rows.csv", "train.py"),
    ],
)
def test_held_out_files_are_not_trained_on(train, other, load, write, tmp_path):
    write(f"set/{other}", "input\nno")
    write(f"set/{train}", "input\nyes")
    assert texts(load(tmp_path / "set")) == ["yes"]


def test_a_data_set_saved_for_torch_needs_no_torch(datasets, tmp_path):
    datasets.Dataset.from_dict({"input": ["a"]}).with_format("torch").save_to_disk(tmp_path / "set")
    assert count_and_heavy_imports(tmp_path / "set") == "1 {'pyarrow'}\n"


def test_saved_data_sets(load, datasets, tmp_path):
    data = datasets.Dataset.from_dict({"input": list("abcd")})
    datasets.DatasetDict(train=data.select([2, 0, 1]), held=data.select([3])).save_to_disk(tmp_path / "both")
    data.save_to_disk(tmp_path / "one", num_shards=2)
    assert texts(load(tmp_path / "both")) == list("cab")
    assert texts(load(tmp_path / "both", prompt_split="held")) == ["d"]
    assert texts(load(tmp_path / "one")) == list("abcd")
    with pytest.raises(DataError, match=r"no split 'test'\. Its splits are 'held', 'train'.*--data.prompt_split"):
        load(tmp_path / "both", prompt_split="test")


def test_configurations_and_splits_as_on_the_hub(load, write, datasets, configure):
    folder = write("repo/README.md", CARD).parent
    for name, text in {"main/a": "a,007\nb,1", "main/b": "c,2", "other/a": "d,3"}.items():
        write(f"repo/{name}.csv", f"input,y\n{text}\n")
    assert [(p.text, p.label) for p in load(f"{folder}:main", label_key="y")] == [("a", "007"), ("b", "1")]
    assert texts(load(f"{folder}:main,{folder}:other", prompt_split="train[:1]")) == ["a", "d"]
    assert texts(load(f"{folder}:main", prompt_split="test")) == ["c"]
    with pytest.raises(DataError, match=r"main.*other.*NAME:CONFIG"):
        load(folder)
    assert count_prompts(configure(prompt_dataset="openai/gsm8k:main")) is None
    with pytest.raises(DataError, match="'nobody/nothing' is not a path here, and the hub does not give it"):
        load("nobody/nothing")


def test_folders_of_files(load, write, tmp_path):
    names = ["train-00001.jsonl", "train-00000.jsonl", "dev.jsonl", "._train.jsonl", "notes.txt"]
    for name in names:
        write(f"set/en/{name}", json.dumps({"input": name}))
    write("set/fr/rows.jsonl", '"fr"')
    write("set/en/statistics.json", '{"rows": 3}')
    folder = tmp_path / "set"
    assert texts(load(folder / "en")) == ["train-00000.jsonl", "train-00001.jsonl"]
    assert texts(load(folder, prompt_split="validation")) == texts(load(folder, prompt_split="dev")) == ["dev.jsonl"]
    assert texts(load(f"{folder}@fr")) == ["fr"]
    assert texts(load(f"{folder}/*/*1.jsonl")) == ["train-00001.jsonl"]
    write("set/fr/rows.csv", "input\nfr")
    with pytest.raises(DataError, match="may be copies of each other"):
        load(folder / "fr")


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ("train.jsonl", "extra.jsonl", r"rows of no split in 'extra.jsonl'.*train\*.jsonl"),
        ("train.txt", "extra.txt", "rows of no split in 'extra.txt'"),
        ("a.jsonl", "b.txt", "may be copies"),
        ("train-0.jsonl", "train-1.jsonl.zst", "may be copies"),
        ("a.jsonl", "a.jsonl.gz", "may be copies"),
    ],
)
def test_no_file_of_a_folder_is_passed_over_or_read_twice(first, second, cause, load, write):
    write(f"set/{first}", '{"input": "a"}')
    with pytest.raises(DataError, match=cause):
        load(write(f"set/{second}", '{"input": "b"}').parent)


@pytest.fixture(params=["folder", "saved", "hub", "json", "workbook"])
def with_splits(request, write, tmp_path, datasets):
    """Makes a data set of each kind. A split's only prompt is its name."""

    def make(names):
        path = tmp_path / "set"
        if request.param == "saved":
            splits = {name: datasets.Dataset.from_dict({"input": [name]}) for name in names}
            datasets.DatasetDict(splits).save_to_disk(path)
        elif request.param == "json":
            path = write("set.json", json.dumps({name: [{"input": name}] for name in names}))
        elif request.param == "workbook":
            book = openpyxl.Workbook()
            for sheet in map(book.create_sheet, names):
                sheet["A1"], sheet["A2"] = "input", sheet.title
            book.save(path := tmp_path / "set.xlsx")
        else:
            files = [{"split": name, "path": write(f"set/{name}.csv", f"input\n{name}").name} for name in names]
            if request.param == "hub":
                write("set/README.md", f"---\nconfigs:\n- config_name: default\n  data_files: {files}\n---\n")
        return path

    return make


def evaluated(path, configure, chosen=None):
    reading = Reading(Columns(configure()), None, None, chosen or "test", "--eval.split", Notes(), bool(chosen))
    return [row["input"] for each in find_data_sets(str(path), reading) for _, row in each.read(reading)]


@pytest.mark.parametrize("names", ["train validation test", "train validation", "train dev", "train eval", "train"])
def test_evaluation_prefers_a_split_that_is_held_out(names, with_splits, configure):
    path = with_splits(names.split())
    assert evaluated(path, configure) == names.split()[-1:]
    assert evaluated(path, configure, "train") == ["train"]


def test_evaluation_does_not_guess_among_other_splits(with_splits, configure):
    path = with_splits(["train", "hard"])
    with pytest.raises(DataError, match=r"splits .*('train'.*'hard|'hard'.*'train')"):
        evaluated(path, configure)
    assert evaluated(path, configure, "hard") == ["hard"]


def test_a_chosen_split_has_no_substitute(with_splits, configure):
    with pytest.raises(DataError, match=r"test.*--eval.split"):
        evaluated(with_splits(["train"]), configure, "test")


def test_odd_and_wrong_names(load, write, tmp_path):
    assert texts(load(write("a,b@c:d [1].txt", "hi"))) == ["hi"]
    write("prompts.txt", "hi")
    os.mkfifo(tmp_path / "pipe.txt")
    for name, message in {
        tmp_path / "promts.txt": r"no file or folder .*Did you mean .*prompts\.txt",
        tmp_path / "pipe.txt": "not a regular file",
        tmp_path / "script.py": "scripts are not run",
        "https://user:secret@localhost/a.jsonl": "^(?!.*secret).*from a URL",
    }.items():
        with pytest.raises(DataError, match=message):
            load(name)


@pytest.fixture
def two(write):
    a, b = write("a.txt", "\n".join(f"a{i}" for i in range(900))), write("b.txt", "b0\nb1\nb2")
    return f"{a}, {b}"


def test_data_sets_follow_each_other_up_to_max_samples(load, two, configure, caplog):
    assert texts(load(two, max_samples=901))[-2:] == ["a899", "b0"]
    assert count_prompts(configure(prompt_dataset=two)) == 903
    assert texts(load(two, max_samples=2)) == ["a0", "a1"]
    assert "b.txt: nothing is used" in caplog.text


def test_weights_mix_until_every_row_was_drawn(load, two, configure):
    prompts = load(two, prompt_probs="3,1")
    mix = texts(prompts)
    assert [text for text in mix if text[0] == "a"] == [f"a{i}" for i in range(900)]
    small = [text for text in mix if text[0] == "b"]
    assert small == [f"b{i % 3}" for i in range(len(small))]
    assert (mix[-1], len(small) / len(mix)) == ("a899", pytest.approx(0.25, abs=0.04))
    assert [prompt.row for prompt in prompts] == list(range(len(mix)))
    assert count_prompts(configure(prompt_dataset=two, prompt_probs="3,1")) == len(mix)
    assert texts(load(two, prompt_probs="0.75,0.25", max_samples=50)) == mix[:50]
    assert texts(load(two, prompt_probs="3,1", max_samples=50, train={"seed": 1})) != mix[:50]
    assert texts(load(two, prompt_probs="0,1")) == ["b0", "b1", "b2"]
    with pytest.raises(DataError, match="Raise the smallest weight"):
        load(two, prompt_probs="1e-9,1")


def test_evaluation_has_its_own_data_and_split(configure, tokenizer, write, two):
    write("set/train.txt", "a")
    held_out = {"dataset": str(write("set/test.txt", "b").parent), "split": "test"}
    prompts = load_prompts(
        configure(prompt_dataset=two, prompt_probs="1,1", eval=held_out), tokenizer, 9, evaluation=True
    )
    assert texts(prompts) == ["b"]
    prompts.close()


def test_check_files_looks_at_the_first_rows_of_every_data_set(configure, write):
    good = str(write("good.jsonl", '{"input": "a", "y": 1}\n' * 200 + "broken"))
    bad = str(write("bad.csv", "input,answer\na,1\n"))
    check_files(configure())
    check_files(configure(prompt_dataset=f"{good},openai/gsm8k:main", label_key="y"))
    with pytest.raises(DataError, match=r"bad.csv, line 2: there is no column 'y'.*--data.label_key 'answer'"):
        check_files(configure(prompt_dataset=good, label_key="y", eval={"dataset": bad}))


def count_and_heavy_imports(path):
    code = (
        "import sys; from async_rlhf.config import Config; from async_rlhf.data import count_prompts\n"
        "config = Config(actor={'model_name_or_path': 'm'}, data={'prompt_dataset': sys.argv[1]})\n"
        "heavy = {'torch', 'transformers', 'datasets', 'pyarrow', 'openpyxl'}\n"
        "print(count_prompts(config), heavy & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    return result.stdout or result.stderr


def test_json_lines_need_no_heavy_import(write):
    assert count_and_heavy_imports(write("a.jsonl", '"é"')) == "1 set()\n"


@pytest.mark.parametrize("name", ["a.txt", "*.txt"])
def test_a_split_that_a_file_cannot_have_is_not_ignored_in_silence(load, write, caplog, name):
    path = write("a.txt", "a\nb\n").with_name(name)
    assert texts(load(path)) == ["a", "b"]
    assert not caplog.text
    assert texts(load(path, prompt_split="train_sft")) == ["a", "b"]
    assert "a file has no splits, so --data.prompt_split 'train_sft'" in caplog.text


@pytest.mark.parametrize(("name", "content"), [("a.txt", "a"), ("a.json", '["a"]'), ("a.json", '{"data": ["a"]}')])
def test_a_file_cannot_be_sliced(name, content, load, write):
    with pytest.raises(DataError, match=r"cannot be sliced with --data.prompt_split.*--data.max_samples"):
        load(write(name, content), prompt_split="train[:1]")
