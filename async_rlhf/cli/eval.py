"""`async-rlhf eval`: score a model, an adapter or a checkpoint, without training."""

import asyncio
import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from async_rlhf.checkpoints.export import has_weights
from async_rlhf.cli.session import run_session, unless
from async_rlhf.cluster.cluster import Cluster
from async_rlhf.config import Config
from async_rlhf.config.command_line import read_arguments
from async_rlhf.errors import OptionsError, RewardError
from async_rlhf.inputs.given import UserInputs, environments_of
from async_rlhf.kinds import parts_of
from async_rlhf.run.folder.claim import evaluation_folder
from async_rlhf.run.resolution import check_quickly
from async_rlhf.run.standalone import evaluate_model, without_training
from async_rlhf.tasks import in_thread
from async_rlhf.tracking.comparison import read_comparison
from async_rlhf.tracking.terminal import Messages
from async_rlhf.tracking.text import printable


def main(argv: Sequence[str]) -> int:
    options = read_arguments(argv)
    if (name := options.get("algo.name", "rl")) != "rl":
        raise OptionsError(
            f"These options are for {name}, which evaluates its loss while it trains. `async-rlhf eval` scores "
            "generated replies: give it --actor.model_name_or_path, --eval.dataset and a reward."
        )
    options.pop("eval.steps", None)
    config = Config(**without_training(options))
    if not any(environment.has_eval_prompts for environment in environments_of(config, UserInputs())):
        raise OptionsError("There is nothing to evaluate on. Give --eval.dataset.")
    output = Path(config.ckpt.output_dir)
    unused = str(evaluation_folder(output))
    config = config.updated({"ckpt.output_dir": unused, "ckpt.path": unused})
    config, _ = check_quickly(parts_of(config), config, UserInputs(trains=False))
    if has_weights(output) and not Path(config.actor.model_name_or_path).resolve().is_relative_to(output.resolve()):
        print(printable(f"To score the trained model instead, add --actor.model_name_or_path {output}"))
    return run_session(config, functools.partial(_run, config))


async def _run(config: Config, out: TextIO, messages: Messages, stop: asyncio.Future[int]) -> None:
    results = Path(config.ckpt.output_dir)
    cluster = Cluster(config.cluster.address, forward_logs=True)
    if not await unless(stop, evaluation := asyncio.create_task(evaluate_model(config, cluster))):
        return
    comparison = await in_thread(read_comparison, results)
    lines = [comparison.table()] if comparison else []
    lines += [f"{name} {value:.4g}" for name, value in evaluation.result().items() if name.endswith("_kl")]
    if not lines:
        raise RewardError("No reply got a reward, so there is no score. The warning above has the cause.")
    with contextlib.suppress(OSError):
        print(printable("\n".join([*lines, f"The scores and the replies are in {results}"])), file=out, flush=True)
