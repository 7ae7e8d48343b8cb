import io
import os
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from async_rlhf.checkpoints import tensors
from async_rlhf.checkpoints.compatibility import check_resumable
from async_rlhf.checkpoints.storage import Writer
from async_rlhf.checkpoints.store import CheckpointStore
from async_rlhf.checkpoints.tensors import Saver, load
from async_rlhf.errors import CheckpointError
from tests.checkpoints.helpers import make_config, no_space, run_state
from tests.checkpoints.two_ranks import example

HERE = Path(__file__).parent


def save(state, folder):
    saver = Saver()
    saver.start(state, folder)
    saver.wait()


def assert_holds_example(folder):
    state = example(0)
    load(state, folder)
    torch.testing.assert_close(state, example(), rtol=0, atol=0)


def test_two_ranks_and_one_read_each_others_checkpoints(tmp_path):
    save(example(), tmp_path / "one")
    command = [sys.executable, "-m", "tests.checkpoints.two_ranks"]
    ranks = [subprocess.Popen([*command, str(rank), tmp_path], cwd=HERE.parents[1]) for rank in range(2)]
    try:
        assert [rank.wait(timeout=120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert (tmp_path / "actor/rank1.bin").stat().st_size > 0
    assert_holds_example(tmp_path / "actor")
    assert_holds_example(tmp_path / "critic")


def test_a_format_1_checkpoint_opens(tmp_path):
    """format1/ was written by two ranks. It must keep loading, so never regenerate it."""
    config = make_config(tmp_path, {"ckpt.path": str(HERE / "format1")})
    checkpoint = CheckpointStore(config).latest()
    check_resumable(checkpoint, config)
    assert checkpoint.state == run_state(3, best_step=3)
    assert_holds_example(checkpoint.path / "actor")


def test_start_returns_before_the_write_and_keeps_a_copy(tmp_path, monkeypatch):
    release, write_data = threading.Event(), Writer.write_data
    monkeypatch.setattr(Writer, "write_data", lambda *arguments: release.wait(60) and write_data(*arguments))
    saver, state = Saver(), example()
    saver.wait()  # nothing to wait for yet
    saver.start(state, tmp_path)
    state["model"]["rows"].zero_()
    with ThreadPoolExecutor(2) as pool:
        waits = [pool.submit(saver.wait) for _ in range(2)]
        assert not (tmp_path / "index.json").exists()
        assert not any(wait.done() for wait in waits)
        release.set()
        assert [wait.result() for wait in waits] == [None, None]
    assert_holds_example(tmp_path)


def test_parameters_load_in_place(tmp_path):
    saved, restored = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    save({"model": dict(saved.named_parameters())}, tmp_path)
    load({"model": dict(restored.named_parameters())}, tmp_path)
    torch.testing.assert_close(restored.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("write", [save, tensors.save], ids=["from a copy", "in place"])
def test_gpu_tensors(tmp_path, write):
    write({"weight": torch.arange(4.0, device="cuda")}, tmp_path)
    state = {"weight": torch.zeros(4, device="cuda")}
    load(state, tmp_path)
    assert state["weight"].tolist() == [0, 1, 2, 3]


def test_a_full_disk_is_named_and_the_next_save_works(tmp_path, monkeypatch):
    saver = Saver()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_space)
        saver.start(example(), tmp_path / "first")
        with pytest.raises(CheckpointError, match=r"disk is full.*--ckpt\.max_num"):
            saver.wait()
    saver.start(example(), tmp_path / "second")
    saver.wait()
    assert_holds_example(tmp_path / "second")


def test_a_staging_folder_that_the_worker_cannot_see(tmp_path):
    with pytest.raises(CheckpointError, match="all nodes share"):
        save(example(), tmp_path / "on-the-driver-only/actor")


def test_only_tensors_are_saved(tmp_path):
    with pytest.raises(TypeError, match="'step' is a int"):
        save({"optimizer": {"step": 3}}, tmp_path)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("rank0.bin", lambda data: data[:-1], "cut off"),
        ("rank0.bin", lambda data: bytes(len(data)), "checksum"),
        ("index.json", lambda data: data[:50], "Invalid JSON"),
    ],
)
def test_damage_is_found(tmp_path, name, damage, message):
    save(example(), tmp_path)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(CheckpointError, match=message):
        load(example(0), tmp_path)


@pytest.mark.parametrize("name", ["rows", "unknown"])
def test_another_model_is_refused_by_the_tensors_name(tmp_path, name):
    save(example(), tmp_path)
    with pytest.raises(CheckpointError, match=f"model.{name}"):
        load({"model": {name: torch.zeros(9, 9)}}, tmp_path)


class Marker:
    """Unpickling this creates an empty file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("dump", [pickle.dump, torch.save])
def test_loading_runs_no_code(tmp_path, dump):
    marker, payload = tmp_path / "marker", io.BytesIO()
    dump(Marker(marker), payload)
    save(example(), tmp_path / "good")
    for name in (".metadata", "__0_0.distcp"):  # what DCP's stock reader would unpickle
        (tmp_path / "good" / name).write_bytes(payload.getvalue())
    assert_holds_example(tmp_path / "good")
    for name in ("index.json", "rank0.bin"):
        folder = shutil.copytree(tmp_path / "good", tmp_path / f"bad-{name}")
        (folder / name).write_bytes(payload.getvalue())
        with pytest.raises(CheckpointError):
            load(example(0), folder)
    assert not marker.exists()
    pickle.loads(pickle.dumps(Marker(marker)))
    assert marker.exists()  # the payload does work
