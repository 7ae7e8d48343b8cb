r"""The ways in which a text marks its answer: \boxed{}, <answer> tags and GSM8K's last line."""

import re
from typing import NamedTuple

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # an escaped brace is matched whole, and so not counted
_TAGGED = re.compile(
    r"(?:<answer>|<\|begin_of_box\|>)((?:(?!<answer>|<\|begin_of_box\|>).)*?)(?:</answer>|<\|end_of_box\|>)",
    re.DOTALL | re.IGNORECASE,
)


class TextSpan(NamedTuple):
    """A part of a text, with its position."""

    start: int
    end: int
    text: str


def last_boxed(solution: str) -> str | None:
    r"""What the last \boxed{} holds, or None if there is none or it is not closed."""
    openings = list(_BOX.finditer(solution))
    box = _box(solution, openings[-1]) if openings else None
    return box and box.text


def boxes(text: str) -> list[TextSpan] | None:
    """The outermost boxes, or None if one is never closed."""
    found: list[TextSpan] = []
    while opening := _BOX.search(text, found[-1].end if found else 0):
        if (box := _box(text, opening)) is None:
            return None
        found.append(box)
    return found


def tags(text: str) -> list[TextSpan]:
    return [TextSpan(*tagged.span(), tagged[1]) for tagged in _TAGGED.finditer(text)]


def hashed_line(text: str) -> str | None:
    """What follows #### on the last line. On any other line that is a Markdown heading."""
    _, hashes, answer = text.rstrip().rpartition("\n")[2].partition("####")
    return answer.strip() if hashes else None


def _box(text: str, opening: re.Match[str]) -> TextSpan | None:
    depth = 1
    for brace in _BRACE.finditer(text, opening.end()):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return TextSpan(opening.start(), brace.end(), text[opening.end() : brace.start()])
    return None
