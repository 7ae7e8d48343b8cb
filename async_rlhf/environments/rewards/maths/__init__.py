"""The built-in maths checker.

A policy is trained against it, so two rules hold throughout. Which answer a reply gives never depends on the label's
value, so no reply does better than one guess. And the checker does no work for the policy: a sum that is left undone
is not its result.
"""

import numbers
import re
import reprlib
from decimal import Decimal

from async_rlhf.environments.rewards.maths.comparing import equal
from async_rlhf.environments.rewards.maths.finding import candidates, marked_in_label, within_mark
from async_rlhf.environments.rewards.maths.marks import last_boxed
from async_rlhf.environments.rewards.maths.notation import as_choice, kind_of, tidy, unwrapped
from async_rlhf.environments.rewards.maths.thoughts import without_thoughts
from async_rlhf.environments.rewards.outcomes import UnusableError
from async_rlhf.types import Sample

__all__ = ["is_equal", "last_boxed", "reward"]

_TEXT = re.compile(r"\\(?:text|mbox|mathrm)\w*\{[^{}]*\}")
_PROSE = re.compile(r"(?<![\\\w])[A-Za-z]{2,}(?:\s+[A-Za-z]{2,}){2}")


def reward(sample: Sample) -> float:
    """1 if the response's final answer equals the label, and 0 if it differs or is missing."""
    truths = _truths(sample.label)
    reply, question = without_thoughts(sample), _question(sample)
    # One reading for all the accepted answers of a kind, so that a list of them does not widen the search.
    found = {kind: candidates(reply, kind, question, cut_off=sample.truncated) for kind in set(map(kind_of, truths))}
    return float(any(_agree(truth, found[kind_of(truth)], question) for truth in truths))


def is_equal(given_answer: object, ground_truth: object) -> bool:
    """Whether an answer that is already extracted equals a label. As in OpenRLHF, that may also be plain words."""
    if isinstance(ground_truth, str) and ground_truth.strip() and _truth(ground_truth) is None:
        truths = [ground_truth]
    else:
        truths = _truths(ground_truth)
    if given_answer is None:
        return False
    given = _as_text(given_answer)
    return any(equal(truth, given) or _agree(truth, within_mark(given, kind_of(truth)), "") for truth in truths)


def _agree(truth: str, found: list[str], question: str) -> bool:
    """Whether the candidates are right: each one is the answer, or the answer is just that list."""
    if not found:
        return False
    if all(equal(truth, candidate, question) for candidate in found):
        return True
    return len(found) > 1 and equal(truth, ", ".join(found), question)


def _question(sample: Sample) -> str:
    asked = [message.get("content") for message in sample.messages or () if message.get("role") == "user"]
    return asked[-1] if asked and isinstance(asked[-1], str) else sample.prompt


def _truths(label: object) -> list[str]:
    """The answers that a label accepts. A list accepts each of its entries."""
    entries = label if isinstance(label, list | tuple) else [label]
    if not entries or any(entry is None or (isinstance(entry, str) and not entry.strip()) for entry in entries):
        raise UnusableError("A maths answer cannot be checked without a label. Name its column with --data.label_key.")
    truths = []
    for entry in entries:
        if (truth := _truth(entry)) is None:
            raise UnusableError(
                f"The label {reprlib.repr(entry)} holds no maths answer. It must be a number, LaTeX, or a solution "
                "with \\boxed{ANSWER} or a last line '#### ANSWER'. Check --data.label_key."
            )
        truths.append(truth)
        if as_choice(truth) and (option := re.fullmatch(r"\(([A-J])\) (.+)", unwrapped(tidy(truth)))):
            truths += option.groups()  # "(C) 12" accepts either half
    return truths


def _truth(label: object) -> str | None:
    if not isinstance(label, str | numbers.Real | Decimal) or label != label:  # NaN is how tables spell an empty cell
        return None
    text = _as_text(label)
    marked = marked_in_label(text)
    truth = (text if marked is None else marked).strip()
    starts_with_number = re.fullmatch(r"\W?[\d.,]+( [A-Za-z]+){1,3}", truth)  # such as "60 miles per hour"
    return truth if truth.strip("$. ") and (starts_with_number or not _PROSE.search(_TEXT.sub("", truth))) else None


def _as_text(value: object) -> str:
    return format(Decimal(str(value)), "f") if isinstance(value, float | Decimal) else str(value).strip()
