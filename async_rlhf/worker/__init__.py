"""What runs in a worker process, and the messages between it and the driver."""

from typing import cast

from async_rlhf.cluster.calls import MethodNames
from async_rlhf.worker.protocol import WorkerCalls

worker = cast(WorkerCalls, MethodNames())  # for the driver's calls, as in `Call.of(worker.models.vacate, "actor")`
