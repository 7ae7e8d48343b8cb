"""`async-rlhf train`: train with the terminal's display, or only print the plan."""

import asyncio
import contextlib
import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from async_rlhf.cli.session import run_session, unless
from async_rlhf.cluster.cluster import Cluster
from async_rlhf.cluster.connection import is_joined
from async_rlhf.config import Config
from async_rlhf.environments.spec import EnvironmentSpec
from async_rlhf.errors import AsyncRLHFError, OptionsError
from async_rlhf.inputs.given import UserInputs, environments_of
from async_rlhf.kinds import parts_of
from async_rlhf.options.tree import MODEL_OPTIONS, OPTIONS
from async_rlhf.placement import plan
from async_rlhf.placement.layout import plan_layout
from async_rlhf.placement.machine import local_machine
from async_rlhf.run.resolution import as_resumed, check_quickly, derive_and_check
from async_rlhf.run.starting_models import without_converting
from async_rlhf.tasks import in_thread
from async_rlhf.text.trained_template import read_template, with_template
from async_rlhf.tracking.bottleneck import bottleneck, read_times
from async_rlhf.tracking.comparison import read_comparison
from async_rlhf.tracking.display import Display
from async_rlhf.tracking.terminal import Messages
from async_rlhf.tracking.text import printable
from async_rlhf.trainer import Step, Trainer

JOINED_RAY = (
    "If the signal has reached the joined Ray too, its workers end and nothing can be saved. "
    "Signal the driver alone, as `sbatch --signal=B:TERM@300` does."
)


def main(argv: Sequence[str], algorithm: str = "rl") -> int:
    config = Config.from_args([algorithm] * (algorithm != "rl") + [word for word in argv if word != "--dry-run"])
    if "--dry-run" in argv:
        _dry_run(config)
        return 0
    config.kind.check_without_server()
    if flags := [word.partition("=")[0] for word in argv if word.startswith("--serve.")]:
        raise OptionsError(f"{flags[0]} is an option of serve, which takes these options and answers while it trains.")
    check_quickly(parts_of(config), config, UserInputs())
    return run_session(config, functools.partial(_run, config))


def _dry_run(config: Config) -> None:
    kind = parts_of(config)
    config, given = derive_and_check(kind, without_converting(as_resumed(config)), UserInputs())
    if Path(model := config.actor.model_name_or_path, "tokenizer_config.json").is_file():  # the hub is not asked
        config = with_template(config, read_template(model))
    environments = environments_of(config, given)
    missing = [path for path in _local_paths(config, environments) if not os.path.exists(os.path.expanduser(path))]
    warnings = [f"{path} does not exist on this machine." for path in missing]
    kind.check_files(config, given, warnings.append)
    machine = local_machine(config)
    layout = plan_layout(config, machine, dry_run=True)
    plan.check_known_experts(config)
    config = plan.with_fitting_budget(config, layout, machine)
    print(plan.describe(config, layout, machine, kind.count_rows(config)))
    if layout.gpu and not any(machine.gpus_per_node):
        warnings.append("No GPU is visible here, so any size that is left out is planned as small as it can be.")
    for warning in warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)


def _local_paths(config: Config, environments: Sequence[EnvironmentSpec]) -> list[str]:
    """List the models and files whose names can only be paths, as opposed to names on a hub."""
    models = [OPTIONS[name].value(config) for name in MODEL_OPTIONS]
    paths = [name for name in models if name and (name.startswith(("/", ".", "~")) or name.count("/") > 1)]
    for each in environments:
        paths += [*each.config.reward.files, *filter(None, [each.config.train.agent_func_path])]
    return list(dict.fromkeys(paths))


async def _run(config: Config, out: TextIO, messages: Messages, stop: asyncio.Future[int]) -> None:
    trainer = Trainer(config, cluster=Cluster(config.cluster.address, forward_logs=True))
    async with contextlib.AsyncExitStack() as stack:
        if not await unless(stop, asyncio.create_task(stack.enter_async_context(trainer))):
            return
        summary = await train_until(stop, trainer, out, messages)
    with contextlib.suppress(OSError):
        print(printable(summary), file=out, flush=True)


async def train_until(stop: asyncio.Future[int], trainer: Trainer, out: TextIO, messages: Messages) -> str:
    """Train to the end, or until `stop` and then save a checkpoint. Returns a line that says how it ended."""
    config = trainer.config
    with Display(trainer.planned_steps, trainer.completed_steps + 1, out) as display, messages.through(display):

        def show(step: Step) -> None:
            if step.number % config.logger.logging_steps == 0 or out.isatty() or step.metrics.get("timing/eval"):
                display.update(step.number, step.metrics)

        finished = await unless(stop, asyncio.create_task(trainer.run(show)))
    if finished:
        await _show_bottleneck(config, out, messages)
        if comparison := await in_thread(read_comparison, Path(config.ckpt.output_dir)):
            messages.show(comparison.table(), out)
        if trainer.completed_steps < (trainer.planned_steps or 0):
            messages.show(f"The data ran out before the {trainer.planned_steps} steps that were planned.", out)
        done = trainer.completed_steps
        summary = f"Trained for {done} step{'s' * (done != 1)}. The model is in {config.ckpt.output_dir}"
    else:
        messages.show("Saving a checkpoint. Signal again to exit at once.")
        if is_joined(config.cluster.address):  # said now, since a dying Ray takes seconds to show it
            messages.show(JOINED_RAY)
        try:
            resume = "The same command goes" if config.ckpt.load_enable else "Add --ckpt.load_enable to go"
            summary = f"Saved {await trainer.stop()}. {resume} on from it."
        except AsyncRLHFError:
            messages.show("No checkpoint could be saved. --ckpt.load_enable goes on from the last one, if any.")
            raise
        await _show_bottleneck(config, out, messages)  # a slow run is the one that people interrupt
        if config.ckpt.disable_ds:
            summary = "Stopped. With --ckpt.disable_ds there is no state to go on from."
    return summary


async def _show_bottleneck(config: Config, out: TextIO, messages: Messages) -> None:
    if sentence := bottleneck(config, await in_thread(read_times, Path(config.ckpt.output_dir))):
        messages.show(sentence, out)
