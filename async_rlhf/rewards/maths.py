"""The built-in maths checker, on math-verify."""

import functools
import numbers
import re
import reprlib
import threading
from decimal import Decimal
from typing import Any

from async_rlhf.rewards.outcomes import UnusableError
from async_rlhf.samples import Sample

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # an escaped brace is matched whole, and so not counted
_GSM8K = re.compile(r"####[ \t]*([^\n]*)\s*\Z")  # only the last line: elsewhere it is a Markdown heading
_TEXT = re.compile(r"\\(?:text|mbox|mathrm)\w*\{([^{}]*)\}")
_PROSE = re.compile(r"(?<![\\\w])[A-Za-z]{2,}(?:\s+[A-Za-z]{2,}){2}")


def reward(sample: Sample) -> float:
    """1 if the response's final answer equals the label, and 0 if it differs or is missing."""
    truths = _truths(sample.label)
    answer = _marked_answer(sample.response)
    given = _extract(sample.response) if answer is None else _parse(answer)
    return float(any(_matches(truth, given) for truth in truths))


def is_equal(given_answer: object, ground_truth: object) -> bool:
    """Whether an answer that is already extracted equals a label. As in OpenRLHF, that may also be plain words."""
    given = None if given_answer is None else _as_text(given_answer)
    if isinstance(ground_truth, str) and ground_truth.strip() and _truth(ground_truth) is None:
        return given is not None and _as_words(given) == _as_words(ground_truth)
    truths = _truths(ground_truth)
    return given is not None and any(given == truth or _matches(truth, _parse(given)) for truth in truths)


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
    truths = []
    for entry in entries:
        if (truth := _truth(entry)) is None:
            raise UnusableError(
                f"The label {reprlib.repr(entry)} holds no maths answer. It must be a number, LaTeX, or a solution "
                "with \\boxed{ANSWER} or a last line '#### ANSWER'. Check --data.label_key."
            )
        truths.append(truth)
    return truths


def _truth(label: object) -> str | None:
    if not isinstance(label, str | numbers.Real | Decimal) or label != label:  # NaN is how tables spell an empty cell
        return None
    text = _as_text(label)
    marked = _marked_answer(text)
    truth = (text if marked is None else marked).strip()
    return truth if truth and not _PROSE.search(_TEXT.sub("", truth)) and _parse(truth) else None


def _as_words(text: str) -> str:
    return "".join(_TEXT.sub(r"\1", text).casefold().split())


def _as_text(value: object) -> str:
    # LaTeX would read the "e" of 1e-07 as Euler's number.
    return format(Decimal(str(value)), "f") if isinstance(value, float | Decimal) else str(value).strip()


@functools.lru_cache(maxsize=1024)  # a group of samples shares its label
def _parse(answer: str) -> list[Any]:
    answer = " ".join(answer.split()).rstrip(".")
    if answer.startswith("$") and not answer.endswith("\\$"):
        answer = answer.strip("$")
    return _extract(f"\\boxed{{{answer}}}") if answer else []


def _extract(text: str) -> list[Any]:
    from math_verify import parse

    return parse(text, parsing_timeout=_time_limit())


def _matches(truth: str, given: list[Any]) -> bool:
    from math_verify import verify

    return verify(_parse(truth), given, timeout_seconds=_time_limit())


def _time_limit() -> int:
    """math-verify keeps time with a signal, which only the main thread may set. 0 leaves it to the call's deadline."""
    return 5 if threading.current_thread() is threading.main_thread() else 0
