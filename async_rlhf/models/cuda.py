"""Why torch cannot use a GPU: there is none, the driver is too old, or torch is built for CPUs.

torch itself has the last word, since a compatibility package lets an old driver run a newer CUDA. It is slow to import,
so `find_fault` asks it only when something looks wrong.
"""

import importlib.util
import os
import re
import runpy
import socket
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

from async_rlhf.errors import PlacementError
from async_rlhf.placement.machine import query_gpus, visible_gpus
from async_rlhf.tasks import IMPORTING

FIRST_DRIVER = {11: 450, 12: 525, 13: 580}  # by CUDA's major version; its minor versions need no newer one
CUDA_BUILD = "Install a CUDA build of torch, as pytorch.org/get-started describes."


class Build(NamedTuple):
    """What the installed torch was built for."""

    version: str
    cuda: str | None
    rocm: str | None = None

    @classmethod
    def installed(cls) -> "Build":
        if loaded := sys.modules.get("torch.version"):
            names = vars(loaded)
        else:
            spec = importlib.util.find_spec("torch")
            assert spec and spec.origin
            names = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
        return cls(names["__version__"], names["cuda"], names["hip"])

    @property
    def first_driver(self) -> int | None:
        return FIRST_DRIVER.get(int(self.cuda.split(".")[0])) if self.cuda else None

    def outgrows(self, driver: str | None) -> bool:
        return bool(driver and self.first_driver and int(driver.split(".")[0]) < self.first_driver)


def driver_version() -> str | None:
    rows, _ = query_gpus("driver_version")
    return next((version for [version] in rows if re.fullmatch(r"\d+(\.\d+)+", version)), None)


def driver_is_broken() -> bool:
    """Whether there are GPUs that nvidia-smi cannot list, because the driver was updated without a reboot."""
    return "version mismatch" in (query_gpus("index")[1] or "")


def find_fault() -> str | None:
    """Why this node's GPUs cannot be used, if they cannot. Blocking."""
    build, driver = Build.installed(), driver_version()
    if driver and build.first_driver and not build.outgrows(driver) and visible_gpus():
        return None
    refusal = _ask_torch() if build.cuda or build.rocm else ""
    return None if refusal is None else _explain(refusal)


def require_gpu() -> None:
    """Raise unless this process, which is about to load a model, can use a GPU."""
    import torch

    if not torch.cuda.is_available():
        cause = _explain(_ask_torch() or "")
        raise PlacementError(
            f"On {socket.gethostname()}: {cause}\nTo train on CPUs instead, pass --cluster.device cpu."
        )


def _ask_torch() -> str | None:
    """None if CUDA starts, and otherwise what torch says."""
    with IMPORTING:
        import torch

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()  # which may have asked NVML alone, and not CUDA
        try:
            torch.cuda.init()
        except (AssertionError, RuntimeError) as error:
            return str(caught[0].message if caught and not available else error)
    return None if available else ""


def _explain(refusal: str) -> str:
    build, driver = Build.installed(), driver_version()
    if driver_is_broken():
        return f"NVIDIA's driver does not match its libraries: {query_gpus('index')[1]}. Reboot, or reload the driver."
    if not visible_gpus() and "too old" not in refusal:
        cpu_build = f" Besides, torch {build.version} is built for CPUs." * (not build.cuda)
        return f"no GPU is visible. {_why_none()}{cpu_build}"
    if not build.cuda:
        return f"torch {build.version} is built for CPUs, so it cannot use the GPUs. {CUDA_BUILD}"
    if build.outgrows(driver) or "too old" in refusal:
        return _old_driver(build, driver, refusal)
    return (
        f"torch {build.version} cannot start CUDA {build.cuda} on driver {driver}. It says: {refusal or 'nothing'}\n"
        "Check that a container was given the driver's compute libraries, and that NVSwitch's fabric manager runs."
    )


def _why_none() -> str:
    rows, complaint = query_gpus("index", "uuid", "memory.total")
    if rows:
        return f"CUDA_VISIBLE_DEVICES is {os.environ['CUDA_VISIBLE_DEVICES']!r}, which hides all {len(rows)} of them."
    return (
        f"{complaint or 'nvidia-smi lists none'}. "
        "Install NVIDIA's driver, or give the container or the job its GPUs, as with `docker run --gpus all`."
    )


def _old_driver(build: Build, driver: str | None, refusal: str) -> str:
    if found := re.search(r"found version (\d+)", refusal):
        runs = f"{int(found[1]) // 1000}.{int(found[1]) % 1000 // 10}"
    else:
        major = int(driver.split(".")[0]) if driver else 0
        runs = next((f"{cuda}.x" for cuda, first in reversed(FIRST_DRIVER.items()) if first <= major), "10.x")
    newer = f"to {build.first_driver} or later" if build.first_driver else f"to one for CUDA {build.cuda}"
    name = f"NVIDIA's driver {driver}" if driver else "NVIDIA's driver"
    return (
        f"{name} is too old. It runs CUDA {runs}, and torch {build.version} is built for CUDA {build.cuda}. "
        f"Update the driver {newer}, or install builds of torch and vLLM for CUDA {runs.split('.')[0]}."
    )
