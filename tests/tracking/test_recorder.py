import datetime
import errno
import gc
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from async_rlhf.config import Config
from async_rlhf.errors import CheckpointError
from async_rlhf.tracking.trace import read_header
from tests.tracking.runs import events, lines, record, start, step_spans, strict


def assert_holds(folder, *steps):
    assert [line["step"] for line in lines(folder / "metrics.jsonl")] == list(steps)
    assert [line["step"] for line in lines(folder / "samples.jsonl")] == sorted(steps * 2)
    assert [event["args"]["step"] for event in events(folder)] == list(steps)


def test_the_options_read_back_without_their_secrets(tmp_path):
    start(tmp_path, **{"actor.adam.lr": 5e-5}).close()
    assert Config.from_file(tmp_path / "run.yaml").actor.adam.lr == 5e-5
    start(tmp_path, **{"reward.remote_url": "http://user:hunter2@127.0.0.1:1/score"}).close()
    assert "hunter2" not in (tmp_path / "run.yaml").read_text()
    assert sorted(os.listdir(tmp_path)) == ["run.yaml", "trace.json"]
    assert read_header(tmp_path / "trace.json")["total_steps"] == 9


def test_metrics_are_strict_json_with_the_step_first(tmp_path):
    metrics = {"reward": np.float32(0.5), "kl": float("nan"), "step": 7.5, "norm": -np.inf}
    start(tmp_path).record(1, metrics, [], [])
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1, "reward": 0.5, "kl": null, "norm": null}\n'
    assert not (tmp_path / "samples.jsonl").exists()


class Unprintable:
    def __str__(self):
        raise RuntimeError


def looped():
    label = [1]
    label += [label, label]
    return label


@pytest.mark.parametrize(
    ("label", "written"),
    [
        ({"answer": "007", "n": [1, 2.5, None, True]}, {"answer": "007", "n": [1, 2.5, None, True]}),
        (np.array([1.0, np.nan]), [1.0, None]),
        ({(1, 2): {3, 1}}, {"(1, 2)": [1, 3]}),
        (datetime.date(2020, 1, 2), "2020-01-02"),
        (b"\xff", "b'\\xff'"),
        (looped(), [1, "...", "..."]),
        (Unprintable(), "<Unprintable>"),
        ("数\u2028\x85\n\x1b\ud800", "数\u2028\x85\n\x1b\ud800"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_label_may_be_anything(tmp_path, label, written):
    start(tmp_path).record(1, {}, [{"label": label, "response_ids": [5, 6]}], [])
    assert lines(tmp_path / "samples.jsonl") == [{"step": 1, "label": written, "response_ids": [5, 6]}]


def test_resume_and_rewind_leave_each_step_once(tmp_path):
    record(start(tmp_path), 1, 2, 3, 4)
    recorder = start(tmp_path, resume_step=2)
    assert_holds(tmp_path, 1, 2)
    record(recorder, 3, 4)
    recorder.rewind(3)
    record(recorder, 4, 5)
    assert_holds(tmp_path, 1, 2, 3, 4, 5)
    record(start(tmp_path), 1)
    assert_holds(tmp_path, 1)


def test_a_kill_at_any_byte_of_a_step_is_repaired(tmp_path):
    recorder = start(tmp_path)
    record(recorder, 1, 2)
    paths = [tmp_path / name for name in ("metrics.jsonl", "samples.jsonl", "trace.json")]
    intact = [len(path.read_bytes().removesuffix(b"]}\n")) for path in paths]
    record(recorder, 3)
    whole = [path.read_bytes() for path in paths]
    for written in [*range(14), *range(14, 170, 13)]:
        for path, data, size in zip(paths, whole, intact, strict=True):
            path.write_bytes(data[: size + written])
        (tmp_path / ".trace.json.0123abcd.tmp").touch()
        record(start(tmp_path, resume_step=2), 3)
        assert [path.read_bytes() for path in paths] == whole
        assert len(os.listdir(tmp_path)) == 4


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_named(tmp_path):
    recorder = start(tmp_path)
    (tmp_path / "samples.jsonl").symlink_to("/dev/full")
    with pytest.raises(CheckpointError, match=r"disk is full.*--ckpt\.load_enable") as caught:
        record(recorder, 1)
    assert caught.value.__cause__.errno == errno.ENOSPC
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_write_that_fails_half_way_leaves_valid_files(tmp_path):
    script = """
import resource, sys, pathlib
from async_rlhf.errors import CheckpointError
from tests.tracking.runs import step_spans
from tests.tracking.runs import record, start

recorder = start(sys.argv[1])
record(recorder, 1)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
for samples, spans in (([], step_spans(2)), ([{"response": "x" * 300}] * 9, [])):
    try:
        recorder.record(2, {}, samples, spans)
    except CheckpointError:
        print("refused")
assert not {"torch", "transformers", "tensorboard", "wandb"} & set(sys.modules)
"""
    root = os.path.join(os.path.dirname(__file__), "..", "..")
    done = subprocess.run([sys.executable, "-B", "-c", script, tmp_path], capture_output=True, text=True, cwd=root)
    assert (done.stdout.split(), done.stderr) == (["refused", "refused"], "")
    assert_holds(tmp_path, 1)


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match=r"--ckpt\.output_dir"):
        start(tmp_path / "file" / "run")


def test_memory_stays_flat_and_steps_only_append(tmp_path):
    recorder = start(tmp_path)

    def held_after(steps):
        for step in steps:
            recorder.record(step, {"reward": 1.0}, [{"response": "x"}], step_spans(step + 1)[:4])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early = held_after(range(1, 20))
        inode = (tmp_path / "trace.json").stat().st_ino
        late = held_after(range(20, 170))
    finally:
        tracemalloc.stop()
    assert late - early < 10_000
    assert (tmp_path / "trace.json").stat().st_ino == inode
    assert strict((tmp_path / "trace.json").read_text())["otherData"]["total_steps"] == 9
