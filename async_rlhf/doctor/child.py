"""The process that runs the checks. It starts with a `Case`, and answers each `Check` with a `CheckResult`."""

import asyncio
import contextlib
import importlib
import logging
import os

from async_rlhf.cluster.worker import portable
from async_rlhf.doctor import devices
from async_rlhf.doctor.bench import Bench
from async_rlhf.doctor.checks import Case, Check, CheckResult, SkippedError
from async_rlhf.doctor.options import is_installed, layout_options
from async_rlhf.errors import OptionsError, PlacementError
from async_rlhf.processes.child import HungUp, ParentPipe
from async_rlhf.tasks import IMPORTING, in_thread

ENGINE_CHECKS = ("vllm", "transformers", "sync colocated", "sleep", "sync apart")


class Checker:
    """Runs one check at a time on a shared `Bench`, and turns its error into a result."""

    def __init__(self, case: Case, stack: contextlib.AsyncExitStack) -> None:
        self._case, self._stack = case, stack
        self._bench: Bench | None = None

    async def run(self, check: Check) -> CheckResult:
        try:
            if check.name == "cluster":
                self._require_ray()
            self._bench = self._bench or await self._stack.enter_async_context(Bench(self._case))
            module = await in_thread(_import_engines) if check.name in ENGINE_CHECKS else devices
            function = getattr(module, "compiled" if check.name == "compile" else check.name.replace(" ", "_"))
            return CheckResult("ok", await function(self._bench))
        except SkippedError as reason:
            return CheckResult("skip", str(reason))
        except (OptionsError, PlacementError) as error:
            return CheckResult("FAIL", str(error))
        except Exception as error:
            return CheckResult("FAIL", f"{str(portable(error)).rstrip()}\n{check.remedy}")

    def _require_ray(self) -> None:
        address = self._case.config.cluster.address
        asked = address or self._case.is_run or os.environ.get("RAY_ADDRESS") or layout_options(self._case.config)
        if asked and address != "inline" and not is_installed("ray"):
            raise PlacementError("Ray is not installed. Install it, or pass --cluster.address inline.")


def _import_engines() -> object:
    with IMPORTING:  # late, so that a torch which does not import fails only the checks that need it
        return importlib.import_module("async_rlhf.doctor.engines")


async def _serve(pipe: ParentPipe, case: Case) -> None:
    async with contextlib.AsyncExitStack() as stack:
        checker = Checker(case, stack)
        with contextlib.suppress(HungUp):
            while True:
                pipe.send(await checker.run(await in_thread(pipe.receive)))


def main(pipe: ParentPipe, case: Case) -> None:
    logging.basicConfig(level=logging.WARNING)
    asyncio.run(_serve(pipe, case))
    os._exit(0)  # a library's threads could keep it from ending
