"""The command as a user runs it: its report, its exit code, and what it leaves."""

import os
import re
import signal
import subprocess
import sys
import tempfile

import psutil
import pytest

from async_rlhf import cli
from async_rlhf.doctor import supervisor
from async_rlhf.doctor.checks import CHECKS, Check
from testkit import runs


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with a run in it, and the temporary one too. Afterwards it must be as it was."""
    (tmp_path / "ckpt/checkpoints").mkdir(parents=True)
    (tmp_path / "ckpt/metrics.jsonl").write_text("an earlier run\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    before = sorted(tmp_path.rglob("*"))
    yield tmp_path
    assert sorted(tmp_path.rglob("*")) == before
    assert (tmp_path / "ckpt/metrics.jsonl").read_text() == "an earlier run\n"


def statuses(report):
    return {name: status for status, name in re.findall(r"(?m)^(ok|FAIL|skip) +(\w+(?: \w+)?)  ", report)}


def stand_in(monkeypatch, *names):
    monkeypatch.setattr(supervisor, "CHILD", "tests.doctor.faulty:main")
    monkeypatch.setattr(supervisor, "GRACE", 0.5)
    checks = [Check(name, f"Mend {name}.", deadline=2 if name == "hang" else 60) for name in names]
    monkeypatch.setattr(supervisor, "CHECKS", checks)


def test_a_crash_or_a_hang_costs_one_check_and_shows_no_secret(folder, monkeypatch, capsys):
    stand_in(monkeypatch, "first", "crash", "second", "hang", "third", "workers", "last")
    for name, value in {"HF_TOKEN": "hf_hunter1xx", "RAY_AUTH_TOKEN": "hunter", "NCCL_DEBUG": "INFO"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("NCCL_PROXY", "http://me:hunter4@example.invalid")
    assert cli.main(["doctor", "--cluster.placement_timeout", "0.1", "--logger.wandb.key", "hunter5555"]) == 1
    report = capsys.readouterr().out
    assert list(statuses(report).values()) == ["ok", "FAIL", "ok", "FAIL", "ok", "FAIL", "skip"]
    assert re.search(r"(?s)signal 11 \(Segmentation fault\).*Mend crash.*last words \*\*\*", report)
    assert "no answer within 2.1 s" in report and "after ['crash', 'hang']" in report
    assert "NCCL_DEBUG=INFO" in report and "3 passed, 3 failed and 1 skipped" in report
    assert "hunter" not in report and "\x1b" not in report
    stray = int(re.search(r"stray (\d+)", report)[1])
    assert not (psutil.pid_exists(stray) and runs.is_alive(psutil.Process(stray)))


def test_bad_options_are_refused_before_any_check(folder, capsys):
    assert cli.main(["doctor", "--cluster.adress", "inline"]) == 2
    assert cli.main(["doctor", "--help"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("usage: async-rlhf doctor") and "--cluster.address" in err


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing(number, folder):
    command = [sys.executable, "-m", "async_rlhf", "doctor", "--cluster.address", "inline"]
    command = ["env", "--default-signal=INT", *command]  # a shell's background jobs ignore it, and pass that on
    with subprocess.Popen(
        command, env=os.environ | {"TMPDIR": str(folder)}, stdout=subprocess.PIPE, text=True
    ) as doctor:
        assert any(line.startswith("ok    storage") for line in doctor.stdout)
        family = psutil.Process(doctor.pid).children(recursive=True)
        doctor.send_signal(number)
        doctor.communicate()
    assert doctor.returncode == 128 + number
    assert family and not any(map(runs.is_alive, family))


@pytest.mark.slow
def test_on_an_image_with_an_old_driver_and_few_packages(folder, tmp_path_factory, nvidia_smi):
    nvidia_smi(driver="470.1")
    site = tmp_path_factory.mktemp("site")
    missing = ["ray", "vllm", "datasets", "pyarrow", "peft", "math_verify"]
    (site / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({missing}))\n")
    environment = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{os.environ['PYTHONPATH']}", "TMPDIR": str(folder)}
    doctor = subprocess.run(
        [sys.executable, "-m", "async_rlhf", "doctor"], env=environment, capture_output=True, text=True
    )
    found = statuses(doctor.stdout)
    assert doctor.returncode == 1 and [name for name in found if found[name] == "FAIL"] == ["driver"], doctor.stdout
    assert re.search("built for CPUs|470.1 is too old", doctor.stdout) and "2 x NVIDIA H100" in doctor.stdout
    assert list(found) == [check.name for check in CHECKS]
    assert found["update"] == found["sync colocated"] == found["sync apart"] == "ok"


@pytest.mark.slow
def test_on_two_nodes(folder, ray_address, capsys):
    code = cli.main(["doctor", "--cluster.address", ray_address, "--cluster.device", "cpu"])
    report = capsys.readouterr().out
    assert code == 0 and "which has 2 node(s)" in report, report
    skipped = {name for name, status in statuses(report).items() if status == "skip"}
    assert skipped == {"driver", "offload", "compile", "vllm", "sleep"}
