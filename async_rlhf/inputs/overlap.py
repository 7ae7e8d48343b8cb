"""Finds the prompts to evaluate on that are trained on too."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence

from async_rlhf.data import PromptSet

logger = logging.getLogger(__name__)


def count_in_training(held_out: Sequence[PromptSet], training: Sequence[PromptSet]) -> int:
    """How many evaluation prompts are training prompts too, of any environment. Blocking."""
    texts = Counter(_hashes(held_out))
    total = texts.total()
    if in_training := sum(texts.pop(text, 0) for text in _hashes(training)) if total else 0:
        logger.warning(
            "%d of the %d evaluation prompts are training prompts too, so their scores are not held out. "
            "Check --eval.dataset and --eval.split.",
            in_training,
            total,
        )
    return in_training


def _hashes(sets: Sequence[PromptSet]) -> Iterator[int]:
    prompts = (each[row] for each in sets for row in range(len(each)))
    return (hash((prompt.text, prompt.images)) for prompt in prompts)
