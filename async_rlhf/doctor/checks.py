"""The checks, in the order in which they run, and what each can come to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from async_rlhf.config import Config
from async_rlhf.errors import AsyncRLHFError

QUICK, SLOW = 180.0, 600.0  # seconds; any check may have to start Ray and the workers again
REPORT = "Please report this, with all of this output."
BUILD = "Check that torch's build supports this hardware, or try another version of it."


class Check(NamedTuple):
    """One check: its name, the remedy if it fails, and its deadline."""

    name: str
    remedy: str  # for an error that names none of its own
    needs_workers: bool = True
    deadline: float = QUICK


CHECKS = (
    Check("cluster", "Check Ray, or run without it with --cluster.address inline.", needs_workers=False),
    Check("driver", "Check that nvidia-smi works, or pass --cluster.device cpu.", needs_workers=False),
    Check("layout", "Change the sizes or the colocation flags.", needs_workers=False),
    Check("workers", f"Every node needs this package, and free devices. {BUILD}", needs_workers=False),
    Check("versions", "Install the same versions on every node."),
    Check(
        "collectives",
        "Open the firewall between the nodes, and name their network in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME. "
        "In a container, raise --shm-size. NCCL_DEBUG=INFO says more, and NCCL_P2P_DISABLE=1 rules out a faulty link.",
    ),
    Check("attention", BUILD),
    Check("storage", "Put --ckpt.output_dir and --ckpt.path on writable storage that all nodes share."),
    Check(
        "sharding", f"Try without --ds.tensor_parallel_size and --ds.expert_parallel_size, or on one device. {REPORT}"
    ),
    Check("precision", f"Try another --ds.param_dtype, or --cluster.cpu_dtype on CPUs. {BUILD}"),
    Check("update", f"{BUILD} {REPORT}"),
    Check("offload", f"Leave out --ds.enable_sleep, --ds.adam_offload, --ref.offload and --reward.offload. {REPORT}"),
    Check("checkpoint", f"Check the storage under --ckpt.path. {REPORT}"),
    Check("compile", "Install a C++ compiler and Python's headers, or leave out --train.compile.", deadline=SLOW),
    Check("vllm", "Try --vllm.enforce_eager, or pass --rollout.engine transformers.", deadline=SLOW),
    Check("transformers", f"{BUILD} {REPORT}"),
    Check(
        "sync colocated",
        "CUDA IPC needs a container with --ipc host, and PYTORCH_ALLOC_CONF without expandable_segments. "
        "--train.async_enable gives the engines devices of their own, and does without it.",
        deadline=SLOW,
    ),
    Check("sleep", "Give the engines GPUs of their own, with --train.async_enable or with sizes.", deadline=SLOW),
    Check(
        "sync apart",
        "The engines' nodes must reach the actor's first node on any port. --train.colocate_all does without that.",
        deadline=SLOW,
    ),
)


class CheckResult(NamedTuple):
    """The outcome of a check, with the text that the report shows for it."""

    status: Literal["ok", "FAIL", "skip"]
    text: str


class SkippedError(Exception):
    """Raised by a check that does not apply here. The message says why."""


class MismatchError(AsyncRLHFError):
    """Raised when the product's result differs from the plain one."""


@dataclass(frozen=True)
class Case:
    """The options that are being checked, with folders for the checks, which the supervisor removes afterwards."""

    config: Config  # the user's
    is_run: bool  # the options name a model, so a package that the run needs must not be missing
    temporary: Path
    storage: Mapping[str, Path]  # by option: a folder on the same storage, which is made only when it is checked
    failed: set[str] = field(default_factory=set)  # the checks so far
