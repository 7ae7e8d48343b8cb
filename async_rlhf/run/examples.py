"""Checks and opens the data of SFT, a reward model or DPO, before any worker starts."""

import contextlib
import logging
from collections.abc import AsyncIterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from async_rlhf.config import Config
from async_rlhf.data.example_encoder import LEAST_ROOM, ExampleEncoder
from async_rlhf.data.example_set import ExampleSet, load_examples
from async_rlhf.errors import OptionsError
from async_rlhf.serving.prompter import Prompter
from async_rlhf.tasks import acquire, in_thread

logger = logging.getLogger(__name__)

LEAST_CALIBRATION_ROWS = 16


@dataclass(frozen=True)
class OpenExamples:
    tokenizer: Any
    training: ExampleSet
    evaluation: ExampleSet  # the training set itself, if there is no other
    eval_rows: int  # how many of its first rows are evaluated
    eval_rows_in_training: int

    def length_within(self, limit: int) -> int:
        """The least length that reads the rows as `limit` has. Blocking."""
        if self.training.left_out.keys() & {"too_long", "image_cut"}:
            return limit
        return min(max(max(self.training.lengths), max(self.evaluation.lengths)) + LEAST_ROOM, limit)


def check_offline_inputs(config: Config, rows: Any, eval_rows: Any, others: dict[str, Any]) -> None:
    """`others` are the arguments that only RL has a use for."""
    name = config.algo.name
    if unused := [argument for argument, value in others.items() if value is not None]:
        raise OptionsError(f"{name} learns from its rows alone, so it has no use for {unused[0]}=. Leave that out.")
    if isinstance(rows, AsyncIterable):
        raise OptionsError(f"{name} reads all of its rows before it starts. Give prompts= as a list, not a stream.")
    if rows is None and not config.data.prompt_dataset:
        raise OptionsError("There is no data. Give --data.dataset, or the rows as prompts= in Python.")
    if config.eval.interval > 0 and eval_rows is None and not config.eval.dataset and name != "rm":
        raise OptionsError("--eval.steps is set, but there is nothing to evaluate on. Give --eval.dataset.")


async def open_examples(
    stack: contextlib.AsyncExitStack, config: Config, prompter: Prompter, rows: Any, eval_rows: Any
) -> OpenExamples:
    tokenizer = prompter.tokenizer
    encoder = await in_thread(
        ExampleEncoder, config, tokenizer, prompter.max_len, prompter.images, prompter.encoder.limits
    )
    training = await acquire(stack, partial(load_examples, config, encoder, rows), ExampleSet.close)
    if eval_rows is not None or config.eval.dataset:
        read = partial(load_examples, config, encoder, eval_rows, evaluation=True)
        held_out = await acquire(stack, read, ExampleSet.close)
        if seen := int((await in_thread(np.isin, held_out.digests, training.digests)).sum()):
            logger.warning("%d of the evaluation's rows are training rows too, so its figures are not held out.", seen)
        return OpenExamples(tokenizer, training, held_out, len(held_out), seen)
    if config.algo.name != "rm":
        return OpenExamples(tokenizer, training, training, 0, 0)
    count = min(max(len(training) // 100, LEAST_CALIBRATION_ROWS), len(training))
    logger.warning(
        "Without --eval.dataset, the first %d training pairs are evaluated, and give the reward model its mean and "
        "std. The accuracy on them is not held out.",
        count,
    )
    return OpenExamples(tokenizer, training, training, count, count)
