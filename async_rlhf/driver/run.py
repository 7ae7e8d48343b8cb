"""What lasts for a whole run, across rollbacks: its inputs, its devices and its folder."""

import contextlib
import importlib.util
import logging
import sys
from dataclasses import dataclass

from async_rlhf import plan
from async_rlhf.algorithms.schedules import planned_steps, planned_updates
from async_rlhf.checkpoints import folder
from async_rlhf.checkpoints.compatibility import check_resumable
from async_rlhf.checkpoints.store import Checkpoint, CheckpointStore
from async_rlhf.cluster.cluster import Backend, Cluster, Devices, Lease
from async_rlhf.config import Config
from async_rlhf.config.layout import Layout, Machine, plan_layout
from async_rlhf.driver.inputs import Given, Inputs, check_quickly, open_inputs
from async_rlhf.driver.role import Context
from async_rlhf.driver.saving import Checkpointer
from async_rlhf.errors import OptionsError
from async_rlhf.tasks import IMPORTING, acquire, gather, in_thread
from async_rlhf.tracking import Recorder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    config: Config
    inputs: Inputs
    backend: Backend
    machine: Machine
    layout: Layout
    devices: dict[str, Devices]
    context: Context
    recorder: Recorder
    checkpointer: Checkpointer
    planned_steps: int | None


async def open_run(stack: contextlib.AsyncExitStack, config: Config, given: Given, cluster: Cluster, host: str) -> Run:
    """Whatever can be refused is refused before the folder is claimed, since that may remove an earlier run."""
    if config.rollout.engine == "vllm":
        await in_thread(_require_vllm)
    await in_thread(check_quickly, config, given)
    head_start = [stack.enter_async_context(cluster)] if await in_thread(_starts_ray_early, config) else []
    inputs, *_ = await gather(open_inputs(stack, config, given), *head_start)
    store = CheckpointStore(config)
    await in_thread(_checkpoint_to_resume, config, store, inputs)

    lease = Lease(await stack.enter_async_context(cluster))
    machine = await lease.backend.machine(config)
    layout = plan_layout(config, machine)
    if layout.engine == "vllm":
        await in_thread(_require_vllm)
    if logger.isEnabledFor(logging.INFO):
        logger.info("%s", await in_thread(plan.describe, config, layout, machine, inputs.feed.size))
    else:
        for caution in await in_thread(plan.cautions, config, layout, machine, inputs.feed.size):
            logger.warning("%s", caution)
    devices = await stack.enter_async_context(lease.reserve(layout, config.cluster.placement_timeout))

    await acquire(stack, lambda: folder.claim(config), folder.Claim.release)
    resumed = await in_thread(_checkpoint_to_resume, config, store, inputs)  # again, now that nobody else writes
    if resumed:
        logger.info("Resuming from %s.", resumed.path)
    steps = planned_steps(config, inputs.feed.size)
    context = Context(config, layout.gpu, planned_updates(config, inputs.feed.size), host)
    recorder = await acquire(
        stack,
        lambda: Recorder(config, resume_step=resumed.state.step if resumed else 0, total_steps=steps),
        lambda recorder: recorder.close(context.ledger.take_spans()),
    )
    checkpointer = Checkpointer(config, store, resumed)
    return Run(config, inputs, lease.backend, machine, layout, devices, context, recorder, checkpointer, steps)


def _starts_ray_early(config: Config) -> bool:
    """Ray's start can hide behind the import of transformers. A name that may be wrong is checked first."""
    with IMPORTING:
        return "transformers" not in sys.modules and not config.cluster.address and plan.models_at_hand(config)


def _checkpoint_to_resume(config: Config, store: CheckpointStore, inputs: Inputs) -> Checkpoint | None:
    if checkpoint := store.latest() if config.ckpt.load_enable else None:
        check_resumable(checkpoint, config)
        inputs.feed.restore(checkpoint.state.data)
    return checkpoint


def _require_vllm() -> None:
    if not importlib.util.find_spec("vllm"):
        raise OptionsError(
            "This run generates with vLLM, which is not installed. Install this package with its vllm extra "
            "(pip install '.[vllm]' in the checkout), or pass --rollout.engine transformers, which is slower on GPUs."
        )
