"""`open_run`: from options to an open run. It checks the inputs, reserves the devices, and claims the folder."""

import contextlib
import logging
from functools import partial
from typing import Any

from async_rlhf.algorithms.schedules import length_left, planned_steps, planned_updates
from async_rlhf.checkpoints.compatibility import binding_options, check_resumable, model_folders, reading_options
from async_rlhf.checkpoints.manifest import Checkpoint, Meaning, json_digest
from async_rlhf.checkpoints.origin import model_digests
from async_rlhf.checkpoints.store import CheckpointStore
from async_rlhf.cluster.user_code import PackedFunctions
from async_rlhf.config import Config
from async_rlhf.data.feed import other_prompts
from async_rlhf.data.stream import StreamFeed
from async_rlhf.inputs.base import Inputs
from async_rlhf.inputs.given import UserInputs
from async_rlhf.placement import plan
from async_rlhf.roles.role import WorkerSettings
from async_rlhf.run.checkpointer import Checkpointer
from async_rlhf.run.folder.claim import claim
from async_rlhf.run.folder.contents import RunFolder
from async_rlhf.run.parts import RunParts
from async_rlhf.run.resolution import check_quickly, resolve_options
from async_rlhf.run.resources import RunResources
from async_rlhf.run.starting_models import with_starting_models
from async_rlhf.run.status import TrainingStatus
from async_rlhf.run.workers import RunWorkers
from async_rlhf.tasks import acquire, in_thread
from async_rlhf.tracking import Recorder
from async_rlhf.tracking.status_writer import StatusWriter

logger = logging.getLogger(__name__)

REREADING = (
    "The checkpoint is from a release that read these rows differently, or they have changed. The weights, the "
    "optimizer and step %d are kept, and the pass over the data starts again."
)


async def open_run(
    stack: contextlib.AsyncExitStack,
    parts: RunParts[Any],
    config: Config,
    given: UserInputs,
    workers: RunWorkers,
    status_file: StatusWriter,
) -> RunResources[Any]:
    """Open a run. All checks come before the folder is claimed, since claiming may remove an earlier run."""
    asked = await workers.open(stack, config)
    checked, given = await in_thread(check_quickly, parts, asked, given)
    config = await in_thread(with_starting_models, checked)
    await workers.preload(stack, config, parts.service.preload)
    inputs = await parts.open_inputs(stack, config, given, partial(workers.machine, stack, config))
    options = await in_thread(resolve_options, asked, checked, inputs)
    config, recorded, meaning = options.used, options.recorded, await in_thread(_meaning_of, inputs)
    store = CheckpointStore(config, decided=options.decided, template=inputs.template, meaning=meaning)
    await in_thread(_checkpoint_to_resume, parts, config, store, inputs, meaning)

    machine = await workers.machine(stack, config)
    layout = await workers.layout(config, machine)
    config = await in_thread(plan.with_fitting_budget, config, layout, machine)
    functions = await in_thread(PackedFunctions.pack, given.functions, inline=machine.inline)
    if shows_plan := logger.isEnabledFor(logging.INFO):
        logger.info("%s", await in_thread(plan.describe, config, layout, machine, inputs.feed.size))
    for caution in await in_thread(plan.cautions, config, layout, machine, inputs.feed.size):
        if shows_plan:  # which holds them
            status_file.warn(caution)
        else:
            logger.warning("%s", caution)
    devices = await workers.reserve(stack, layout, config.cluster.placement_timeout)

    await acquire(stack, lambda: claim(recorded, config), contextlib.ExitStack.close)
    resumed = await in_thread(_checkpoint_to_resume, parts, config, store, inputs, meaning)  # now nobody else writes
    step = resumed.state.step if resumed else 0
    private = config.kind.holds_users_text or isinstance(inputs.feed, StreamFeed)
    await acquire(stack, lambda: status_file.open(step, private=private), lambda _: status_file.close())
    stack.push(lambda _, error, __: status_file.fail(error) if isinstance(error, Exception) else None)  # in closing
    steps = planned_steps(config, inputs.feed.size)
    if resumed:
        logger.info("Resuming from %s.", resumed.path)
        if left := length_left(config, inputs.feed.size, inputs.feed.given, resumed.state.step):
            steps = max(steps or 0, resumed.state.step + left.steps)  # it may have begun with other sizes
        if inputs.feed.rereads and not (left and left.steps == 0):
            logger.warning(REREADING, resumed.state.step)
    updates = planned_updates(config, inputs.feed.size)
    settings = WorkerSettings(config, layout, machine, devices, updates, workers.worker_class, functions)
    recorder = await acquire(
        stack,
        lambda: Recorder(recorded, resume_step=step, total_steps=steps),
        lambda recorder: recorder.close(settings.timeline.take_spans()),
    )
    lack_of_memory = await in_thread(plan.lack_of_memory_to_save, config, layout, machine)
    checkpointer = Checkpointer(config, store, resumed, lack_of_memory)
    status = TrainingStatus(parts.service.retries_storage_errors)
    return RunResources(config, inputs, workers, settings, recorder, checkpointer, steps, status, status_file)


def _meaning_of(inputs: Inputs) -> Meaning:
    """The options, tokenizer and weights that the run reads its rows with. A resume must agree. Blocking."""
    tokenizer = inputs.prompter.tokenizer
    return Meaning(
        options={name: reading_options(options, inputs.max_len) for name, options in inputs.configs().items()},
        vocabulary=json_digest(tokenizer.get_vocab()),
        chat_template=json_digest(tokenizer.chat_template),
        weights={flag: model_digests(folder) for flag, folder in model_folders(binding_options(inputs.config)).items()},
    )


def _checkpoint_to_resume(
    parts: RunParts[Any], config: Config, store: CheckpointStore, inputs: Inputs, meaning: Meaning
) -> Checkpoint | None:
    if checkpoint := store.latest() if config.ckpt.load_enable else None:
        run = RunFolder(config.ckpt.output_dir)
        check_resumable(checkpoint, config, meaning, run.options())
        if parts.resumes_feed(config, checkpoint.state.data):
            inputs.feed.restore(checkpoint.state.data)
            if inputs.feed.rereads and run.had_another("data.prompt_dataset", config):
                raise other_prompts()
    return checkpoint
