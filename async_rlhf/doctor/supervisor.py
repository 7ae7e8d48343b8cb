"""Runs the checks in a child process, each with a deadline. After a failure the next check gets a new process."""

import contextlib
import os
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from multiprocessing.connection import wait
from pathlib import Path

import psutil

from async_rlhf.config import Config
from async_rlhf.doctor.checks import CHECKS, Case, Check, CheckResult
from async_rlhf.doctor.options import FALLBACKS
from async_rlhf.options.tree import OPTIONS
from async_rlhf.processes.ending import kill_all, wait_for_end
from async_rlhf.processes.parent import BlockingChild

CHILD = "async_rlhf.doctor.child:main"
GRACE = 15.0  # for processes to end by themselves, and so to remove their own files
LOG_LINES = 40
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT")


@contextlib.contextmanager
def open_case(config: Config, is_run: bool) -> Iterator[Case]:
    name = f".async-rlhf-doctor-{secrets.token_hex(4)}"
    folders = {"ckpt.output_dir": Path(config.ckpt.output_dir), "ckpt.path": config.checkpoint_dir}
    storage = {flag: _nearest(folder) / name for flag, folder in folders.items()}
    temporary = Path(tempfile.mkdtemp(prefix="rlhf-"))
    try:
        yield Case(config, is_run, temporary, storage)
    finally:
        for folder in (temporary, *storage.values()):
            shutil.rmtree(folder, ignore_errors=True)


def _nearest(folder: Path) -> Path:
    """The folder itself, or the one in which a run would make it."""
    folder = folder.absolute()
    return next(path for path in (folder, *folder.parents) if os.path.lexists(path))


def run_checks(case: Case) -> Generator[tuple[Check, CheckResult]]:
    limit = case.config.cluster.call_timeout if OPTIONS["cluster.call_timeout"].is_changed(case.config) else None
    child = None
    try:
        for check in CHECKS:
            if check.needs_workers and "workers" in case.failed:
                yield check, CheckResult("skip", "it needs workers")
                continue
            child = child or CheckProcess(case)
            result = child.run(check, limit or check.deadline + case.config.cluster.placement_timeout)
            if result.status == "FAIL":
                case.failed.add(check.name)
                result = CheckResult("FAIL", f"{result.text}\n{FALLBACKS.get(check.name, '')}".rstrip())
                child.end()  # a fault may have spoilt its CUDA context or its process groups
                child = None
            yield check, result
    except BaseException:
        if child:
            child.kill()
        raise
    finally:
        if child:
            child.end()


class CheckProcess:
    """The child that runs the checks, with its log and every process that it has started."""

    def __init__(self, case: Case) -> None:
        self._log = case.temporary / "log"
        self._family: set[psutil.Process] = set()
        environment = {name: str(case.temporary / name) for name in CACHES} | {
            "TMPDIR": str(case.temporary),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "PYTHONFAULTHANDLER": "1",
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        with self._log.open("wb") as log:
            self._child = BlockingChild(CHILD, case, env=os.environ | environment, stdout=log, stderr=log)

    def run(self, check: Check, deadline: float) -> CheckResult:
        logged = self._log.stat().st_size
        try:
            self._child.send(check)
            if self._answers_within(deadline):
                result: CheckResult = self._child.receive()
            else:
                self.kill()
                result = CheckResult("FAIL", f"It gave no answer within {deadline:g} s.\n{check.remedy}")
        except (EOFError, OSError):
            result = CheckResult("FAIL", f"Its process {self._child.process.end(GRACE)}.\n{check.remedy}")
        lines = [line for line in self._log.read_bytes()[logged:].decode(errors="replace").splitlines() if line]
        if result.status == "FAIL" and lines:
            return CheckResult("FAIL", "\n  | ".join([f"{result.text}\nThe end of its log:", *lines[-LOG_LINES:]]))
        return result

    def _answers_within(self, seconds: float) -> bool:
        """Whether the child answers in time. Its descendants are noted meanwhile, since a crash would orphan them."""
        deadline = time.monotonic() + seconds
        while True:
            answered = bool(wait([self._child.socket], min(1.0, max(deadline - time.monotonic(), 0))))
            with contextlib.suppress(psutil.Error):
                self._family.update(psutil.Process(self._child.process.pid).children(recursive=True))
            if answered or time.monotonic() >= deadline:
                return answered

    def kill(self) -> None:
        self._child.process.end()

    def end(self) -> None:
        self._child.hang_up()
        self._child.process.end(GRACE)
        wait_for_end(list(self._family), GRACE)
        kill_all(list(self._family), GRACE)
        self._child.close()
