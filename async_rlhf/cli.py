"""The command line: arguments, signals, the terminal and exit codes."""

import asyncio
import contextlib
import gc
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import anyio

from async_rlhf import plan
from async_rlhf.cluster.cluster import Cluster
from async_rlhf.config import Config, arguments
from async_rlhf.config.layout import local_machine, plan_layout
from async_rlhf.data import check_files, count_prompts
from async_rlhf.driver.inputs import Given, check_complete, check_quickly
from async_rlhf.errors import AsyncRLHFError, DataError, OptionsError
from async_rlhf.tasks import cancel
from async_rlhf.tracking.display import Display
from async_rlhf.tracking.terminal import Messages, noise_to
from async_rlhf.tracking.text import printable
from async_rlhf.trainer import Step, Trainer

USAGE = """\
usage: async-rlhf train [--config FILE] [--dry-run] [OPTIONS]    train a model; --help lists the options
       async-rlhf report DIR                                     write DIR/report.html, also during a run
"""


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0, with 2 for bad options or data, with 1 for any other failure, and with 128 + N after signal N."""
    command, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        if command == "train":
            return _train(rest)
        if command == "report" and len(rest) == 1 and not rest[0].startswith("-"):
            from async_rlhf.tracking.report import write_report

            print(printable(str(write_report(rest[0]))))
            return 0
        asked = bool({"-h", "--help"} & {command, *rest})
        print(USAGE, end="", file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    except AsyncRLHFError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, OptionsError | DataError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _train(argv: Sequence[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print(arguments.help_text())
        return 0
    config = Config.from_args([word for word in argv if word != "--dry-run"])
    if "--dry-run" in argv:
        _dry_run(config)
        return 0
    check_quickly(config, Given())
    # pdb needs the real terminal.
    log = None if config.cluster.address == "inline" else Path(config.ckpt.output_dir) / "run.log"
    with noise_to(log) as (out, err), Messages(out, err) as messages:
        return asyncio.run(_until_signal(config, out, messages))


def _dry_run(config: Config) -> None:
    check_complete(config, Given())
    missing = [path for path in _local_paths(config) if not os.path.exists(os.path.expanduser(path))]
    warnings = [f"{path} does not exist on this machine." for path in missing]
    check_files(config, on_absent=warnings.append)
    machine = local_machine(config)
    layout = plan_layout(config, machine, dry_run=True)
    print(plan.describe(config, layout, machine, count_prompts(config)))
    if layout.gpu and not any(machine.gpus_per_node):
        warnings.append("No GPU is visible here, so any size that is left out is planned as small as it can be.")
    for warning in warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)


def _local_paths(config: Config) -> list[str]:
    """The models and code that can only be paths, as opposed to names on a hub."""
    models = [role.model_name_or_path for role in (config.actor, config.critic, config.reward)]
    paths = [name for name in models if name and (name.startswith(("/", ".", "~")) or name.count("/") > 1)]
    return [*paths, *config.reward.files, *filter(None, [config.train.agent_func_path])]


async def _until_signal(config: Config, out: TextIO, messages: Messages) -> int:
    """The first SIGTERM or Ctrl-C saves a checkpoint and exits. The second exits at once."""
    stop: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    async def listen() -> None:
        async for number in signals:
            if stop.done():
                messages.show("Exiting at once.")
                print("\x1b[?25h" * out.isatty(), end="", file=out, flush=True)  # the display hid the cursor
                os._exit(128 + number)  # the workers end when this process does
            stop.set_result(number)

    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        listener = asyncio.create_task(listen())
        try:
            await _run(config, out, messages, stop)
        finally:
            await cancel([listener])
    return 128 + stop.result() if stop.done() else 0


async def _run(config: Config, out: TextIO, messages: Messages, stop: asyncio.Future[int]) -> None:
    trainer = Trainer(config, cluster=Cluster(config.cluster.address, forward_logs=True))
    async with contextlib.AsyncExitStack() as stack:
        if not await _unless(stop, asyncio.create_task(stack.enter_async_context(trainer))):
            return
        gc.freeze()  # every full collection would walk all of torch's and transformers' objects again
        with Display(trainer.planned_steps, trainer.completed_steps + 1, out) as display, messages.through(display):

            def show(step: Step) -> None:
                if step.number % config.logger.logging_steps == 0 or out.isatty() or step.metrics.get("timing/eval"):
                    display.update(step.number, step.metrics)

            finished = await _unless(stop, asyncio.create_task(trainer._finish(show)))
        if finished:
            summary = f"Trained for {trainer.completed_steps} steps. The model is in {config.ckpt.output_dir}"
        else:
            messages.show("Saving a checkpoint. Signal again to exit at once.")
            summary = f"Saved {await trainer._interrupt()}. Add --ckpt.load_enable to go on from it."
            if config.ckpt.disable_ds:
                summary = "Stopped. With --ckpt.disable_ds there is no state to go on from."
    with contextlib.suppress(OSError):
        print(printable(summary), file=out, flush=True)


async def _unless(stop: asyncio.Future[int], task: asyncio.Task[object]) -> bool:
    """Whether the task finished. It is cancelled if `stop` comes first."""
    either: list[asyncio.Future[Any]] = [stop, task]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    if not task.done():
        await cancel([task])
        return False
    task.result()
    return True
