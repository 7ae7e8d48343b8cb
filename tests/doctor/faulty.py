"""Stand-ins that run in other processes: workers with faults, and a child that crashes, hangs or talks."""

import contextlib
import ctypes
import os
import subprocess
import sys
import time
from unittest import mock

from async_rlhf.doctor.checks import CheckResult

SHARDING = "async_rlhf.models.parallel.sharding"


def faulty_worker(ip, *args):
    """Its broadcasts and files are lost on the way to the second rank, and its model is never cut."""
    import torch.distributed as dist

    from async_rlhf.doctor.worker import DoctorWorker
    from async_rlhf.models.parallel import sharding

    class Faulty(DoctorWorker):
        def collectives(self):
            with mock.patch.object(dist, "broadcast"):
                return super().collectives()

        def exchange_files(self, folders, name):
            return super().exchange_files(
                {flag: path / ("elsewhere" * dist.get_rank()) for flag, path in folders.items()}, name
            )

        def sharding(self):
            with mock.patch.object(sharding, "fully_shard"):
                return super().sharding()

    return Faulty(ip, *args)


def worker_with_faulty_trades(ip, *args):
    """The second time for each check, it trades nothing, splits no experts, or leaves their gradient too large."""
    import torch.distributed as dist

    from async_rlhf.doctor.worker import DoctorWorker

    def second_time(check, fault):
        faults = iter([contextlib.nullcontext(), fault])

        def run(*arguments):
            with next(faults):
                return check(*arguments)

        return run

    class Faulty(DoctorWorker):
        collectives = second_time(DoctorWorker.collectives, mock.patch.object(dist, "all_to_all_single"))
        update = second_time(DoctorWorker.update, mock.patch(f"{SHARDING}.Sharding.finish_gradients"))
        sharding = second_time(DoctorWorker.sharding, mock.patch(f"{SHARDING}.planned_experts", return_value=[]))

    return Faulty(ip, *args)


def main(pipe, case):
    while check := pipe.receive():
        if check.name == "crash":
            print("last words", os.environ.get("HF_TOKEN"), "https://me:hunter2@example.invalid/x?key=hunter3 \x1b[2J")
            ctypes.string_at(0)
        elif check.name == "hang":
            case.storage["ckpt.path"].mkdir()
            stray = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
            print("stray", stray.pid)
            (case.storage["ckpt.path"] / "pid").write_text(f"{stray.pid}\n")
            time.sleep(600)
        pipe.send(
            CheckResult("FAIL" if check.name == "workers" else "ok", f"{os.getpid()} after {sorted(case.failed)}")
        )
