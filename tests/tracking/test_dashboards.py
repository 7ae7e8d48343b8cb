import os
import shutil
import sys

import psutil
import pytest

from async_rlhf.errors import OptionsError
from async_rlhf.tracking import Recorder, check_dashboards, dashboards
from tests.tracking.runs import configure, lines

KEY = "0123456789abcdef0123456789abcdef01234567"


@pytest.mark.parametrize(("option", "package"), [("tensorboard_dir", "tensorboard"), ("wandb.key", "wandb")])
def test_a_missing_package_names_its_extra(monkeypatch, option, package):
    config = configure("out", **{f"logger.{option}": "x"})
    check_dashboards(config)
    monkeypatch.setitem(sys.modules, package, None)
    check_dashboards(configure("out"))
    with pytest.raises(OptionsError, match=rf"--logger\.{option} .*\[{package}\]"):
        check_dashboards(config)


def test_tensorboard_gets_thinned_steps_once_and_every_evaluation(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    config = configure(tmp_path / "run", **{"logger.tensorboard_dir": str(tmp_path / "tb"), "logger.logging_steps": 2})
    for resume_step, reward in ((0, 0.25), (3, 0.5)):
        recorder = Recorder(config, resume_step=resume_step, total_steps=6)
        for step in range(resume_step + 1, 7):
            evaluation = {"eval_default_pass1": 0.75} if step == 3 else {}
            recorder.record(step, {"reward": reward, "kl": float("nan"), **evaluation}, [], [])
        recorder.close()
    board = EventAccumulator(str(tmp_path / "tb" / "run")).Reload()
    assert {tag: [(e.step, e.value) for e in board.Scalars(tag)] for tag in board.Tags()["scalars"]} == {
        "train/reward": [(2, 0.25), (4, 0.5), (6, 0.5)],
        "eval/eval_default_pass1": [(3, 0.75)],
    }
    assert len(lines(tmp_path / "run" / "metrics.jsonl")) == 6


def test_a_dashboard_that_fails_warns_once_and_the_run_goes_on(tmp_path, caplog):
    config = configure(tmp_path / "run", **{"logger.tensorboard_dir": str(tmp_path / "tb")})
    recorder = Recorder(config, resume_step=0, total_steps=2)
    shutil.rmtree(tmp_path / "tb")
    for step in (1, 2):
        recorder.record(step, {"reward": 1.0}, [], [])
    recorder.close()
    [warning] = caplog.messages
    assert "tensorboard failed" in warning
    assert len(lines(tmp_path / "run" / "metrics.jsonl")) == 2


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    return configure(tmp_path / "run", **{"logger.wandb.key": KEY, "logger.wandb.run_name": "first try"})


def test_nothing_goes_to_wandb_without_a_key(tmp_path, offline_wandb, monkeypatch):
    names = {f"logger.wandb.{name}": "x" for name in ("run_name", "group", "org", "project")}
    config = offline_wandb.updated(names | {"logger.wandb.key": None, "logger.tensorboard_dir": str(tmp_path / "tb")})
    monkeypatch.setitem(sys.modules, "wandb", None)
    check_dashboards(config)
    recorder = Recorder(config, resume_step=0, total_steps=1)
    recorder.record(1, {"reward": 1.0}, [], [])
    recorder.close()
    assert any((tmp_path / "tb" / "x").iterdir())
    assert not (tmp_path / "run" / "wandb").exists()


@pytest.mark.slow
def test_wandb_gets_the_metrics_and_leaves_the_host_and_the_key_alone(tmp_path, offline_wandb, caplog, capfd):
    environment, children = dict(os.environ), psutil.Process().children(recursive=True)
    recorder = Recorder(offline_wandb, resume_step=0, total_steps=2)
    recorder.record(1, {"reward": 0.4375}, [], [])
    recorder.record(2, {"reward": 0.8125, "eval_default_pass1": 0.5}, [], [])
    recorder.close()
    [history] = [path.read_bytes() for path in tmp_path.glob("run/wandb/offline-run-*/*.wandb")]
    for part in (b"first try", b"train/reward", b"0.4375", b"0.8125", b"eval/eval_default_pass1", b"distilgpt2"):
        assert part in history
    assert [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()] == []
    assert dict(os.environ) == environment and "wandb" not in sys.modules
    assert psutil.Process().children(recursive=True) == children
    assert caplog.messages == [] and capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_wandb_that_cannot_start_gives_its_cause(tmp_path, offline_wandb, caplog):
    recorder = Recorder(offline_wandb.updated({"logger.wandb.project": "a/b"}), resume_step=0, total_steps=1)
    recorder.record(1, {"reward": 1.0}, [], [])
    recorder.close()
    [warning] = caplog.messages
    assert "wandb failed" in warning and "a/b" in warning and KEY not in warning
    assert len(lines(tmp_path / "run" / "metrics.jsonl")) == 1


@pytest.mark.slow
def test_wandb_that_hangs_is_dropped_and_ended(offline_wandb, monkeypatch, caplog):
    monkeypatch.setattr(dashboards, "_SEND_TIMEOUT", 0.1)
    monkeypatch.setattr(dashboards, "_FINISH_TIMEOUT", 0.1)
    others = set(psutil.Process().children())
    recorder = Recorder(offline_wandb, resume_step=0, total_steps=None)
    [relay] = [child for child in set(psutil.Process().children()) - others if child.name() != "sh"]
    relay.suspend()
    for step in range(1, 30):
        recorder.record(step, {"x" * 100_000: 1.0}, [], [])
    [warning] = caplog.messages
    assert "wandb failed" in warning and not relay.is_running()
