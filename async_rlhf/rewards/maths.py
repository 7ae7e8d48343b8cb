"""The built-in maths checker, on math-verify. That limits its time with signals, so it needs a main thread."""

import functools
import numbers
import re
import reprlib
from decimal import Decimal
from typing import Any

from async_rlhf.rewards.outcomes import UnusableError
from async_rlhf.samples import Sample

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # an escaped brace is matched whole, and so not counted
_GSM8K = re.compile(r"####[ \t]*([^\n]*)\s*\Z")  # only the last line: elsewhere it is a Markdown heading
_TEXT = re.compile(r"\\(?:text|mbox|mathrm)\w*\{[^{}]*\}")
_PROSE = re.compile(r"(?<![\\\w])[A-Za-z]{2,}(?:\s+[A-Za-z]{2,}){2}")


def reward(sample: Sample) -> float:
    """1 if the response's final answer equals the label, and 0 if it differs or is missing."""
    from math_verify import parse, verify

    truths = _truths(sample.label)
    answer = _marked_answer(sample.response)
    given = parse(sample.response) if answer is None else _parse(answer)
    return float(any(verify(_parse(truth), given) for truth in truths))


def is_equal(given_answer: object, ground_truth: object) -> bool:
    """Whether an answer that is already extracted equals a label."""
    from math_verify import verify

    truths = _truths(ground_truth)
    if given_answer is None:
        return False
    given = _as_text(given_answer)
    return any(given == truth or verify(_parse(truth), _parse(given)) for truth in truths)


def last_boxed(solution: str) -> str | None:
    r"""What the last \boxed{} holds, or None if there is none or it is not closed."""
    boxes = list(_BOX.finditer(solution))
    if not boxes:
        return None
    start, depth = boxes[-1].end(), 1
    for brace in _BRACE.finditer(solution, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return solution[start : brace.start()]
    return None


def _marked_answer(text: str) -> str | None:
    boxed = last_boxed(text)
    if boxed is None and (line := _GSM8K.search(text)):
        return line[1]
    return boxed


def _truths(label: object) -> list[str]:
    """The answers that a label accepts. A list accepts each of its entries."""
    entries = label if isinstance(label, list | tuple) else [label]
    if not entries or any(entry is None or (isinstance(entry, str) and not entry.strip()) for entry in entries):
        raise UnusableError("A maths answer cannot be checked without a label. Name its column with --data.label_key.")
    return [_truth(entry) for entry in entries]


def _truth(label: object) -> str:
    if isinstance(label, str | numbers.Real | Decimal) and label == label:  # NaN is how tables spell an empty cell
        text = _as_text(label)
        marked = _marked_answer(text)
        truth = (text if marked is None else marked).strip()
        if truth and not _PROSE.search(_TEXT.sub("", truth)) and _parse(truth):
            return truth
    raise UnusableError(
        f"The label {reprlib.repr(label)} holds no maths answer. It must be a number, LaTeX, or a solution with "
        "\\boxed{ANSWER} or a last line '#### ANSWER'. Check --data.label_key."
    )


def _as_text(value: object) -> str:
    # LaTeX would read the "e" of 1e-07 as Euler's number.
    return format(Decimal(str(value)), "f") if isinstance(value, float | Decimal) else str(value).strip()


@functools.lru_cache(maxsize=1024)  # a group of samples shares its label
def _parse(answer: str) -> list[Any]:
    from math_verify import parse

    answer = " ".join(answer.split()).rstrip(".")
    if answer.startswith("$") and not answer.endswith("\\$"):
        answer = answer.strip("$")
    return parse(f"\\boxed{{{answer}}}") if answer else []
