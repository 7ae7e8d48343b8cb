"""The prompts to evaluate on, and what about them would make a score misleading."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from async_rlhf.data import PromptEncoder, PromptSet
from async_rlhf.data.rows import Row

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalSet:
    prompts: PromptSet
    cut: int  # how many lost their beginning


def inspect_eval_set(prompts: PromptSet, encoder: PromptEncoder, longest: int) -> EvalSet:
    """Blocking. The prompts were cut to `longest` tokens, and `encoder` keeps more."""
    cut = 0
    for row in range(len(prompts)):
        prompt = prompts[row]
        if len(prompt.token_ids) == longest:
            read = Row(prompt.text, None, {}, "", None, prompt.chat, images=[each.image for each in prompt.images])
            cut += len(next(encoder.tokenize([read], [prompt.text])).ids) > longest
    return EvalSet(prompts, cut)


def count_in_training(held_out: Sequence[PromptSet], training: Sequence[PromptSet]) -> int:
    """How many evaluation prompts are training prompts too, of any environment. Blocking."""
    texts = Counter(_hashes(held_out))
    total = texts.total()
    if in_training := sum(texts.pop(text, 0) for text in _hashes(training)) if total else 0:
        logger.warning(
            "%d of the %d evaluation prompts are training prompts too, so their scores are not held out. "
            "Check --eval.dataset, and --eval.split, which is train unless it is given.",
            in_training,
            total,
        )
    return in_training


def _hashes(sets: Sequence[PromptSet]) -> Iterator[int]:
    prompts = (each[row] for each in sets for row in range(len(each)))
    return (hash((prompt.text, prompt.images)) for prompt in prompts)
