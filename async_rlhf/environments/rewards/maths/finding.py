"""Finds a reply's final answer, with every other candidate that the reply offers beside it."""

import re

from async_rlhf.environments.rewards.maths import prose
from async_rlhf.environments.rewards.maths.marks import TextSpan, boxes, hashed_line, tags
from async_rlhf.environments.rewards.maths.notation import Kind, as_choice, tidy, unwrapped
from async_rlhf.environments.rewards.maths.qualifiers import is_qualified
from async_rlhf.environments.rewards.maths.remarks import disowns, without_courtesies
from async_rlhf.environments.rewards.maths.units import scale_after

MOST_BRACES = 100  # bounds the depth of boxes within boxes

_MOVES_ON = re.compile(
    r"\b(?:but|actually|really|wait|instead|correct\w*|mistake|wrong|final\w*|therefore|thus|hence|so|total)\b",
    re.IGNORECASE,
)
_GUESSES = re.compile(r"\b(?:maybe|perhaps|possibly|probably|might|could|guess\w*|try|suppose|if)\b", re.IGNORECASE)
_DOUBTS = re.compile(
    r"^\W*\?|\b(?:but|however|wait|hmm+|actually|maybe|perhaps|alternatively|let me|let['\u2019]s|(?:re|double-)?check"
    r"|verify|wrong|mistake)\b|^\W*(?:or|no)\b",
    re.IGNORECASE,
)
_AND = re.compile(r"\W*(?:(?:and|or)\W*)?")
_OPENS_WITH_WORDS = re.compile(r"\W*[A-Za-z]{2,}[,:]? ")


def candidates(reply: str, kind: Kind, question: str = "", *, cut_off: bool = False) -> list[str]:
    """The reply's final answers: one if it commits to an answer, several if it hedges, and none if it gives none."""
    marks = _marks(reply)
    if marks is None:
        return []
    if marks:
        if _is_denied(reply, marks[-1], question) or (cut_off and _is_tentative(reply, marks[-1])):
            return []
        offered = _rivals(reply, marks)
        texts = [_scaled(_signed(reply, mark), reply[mark.end :], question) for mark in offered]
        found = [answer for text in texts for answer in within_mark(text, kind, question) or [""]]
        return list(dict.fromkeys([*found, *prose.alternatives(reply, offered[0].start, offered[-1].end, kind)]))
    if cut_off:  # its last number is only where the limit fell
        return []
    line = hashed_line(reply)
    if line and (found := within_mark(line, kind, question)):
        earlier = re.findall(r"####[ \t]*(\W?[\d.,]+)[ \t]*$", reply, re.MULTILINE)
        return list(dict.fromkeys([*earlier, *found]))
    return prose.answers(reply, kind, question)


def within_mark(text: str, kind: Kind, question: str = "") -> list[str]:
    """The candidates in a box or a tag, which may hold a whole sentence, or boxes of its own."""
    if text.count("{") < MOST_BRACES and (inner := boxes(text)):
        first, last = inner[0], inner[-1]
        if len(inner) > 1 or re.search(r"(?<![\\A-Za-z])[A-Za-z]{2}", text[: first.start] + text[last.end :]):
            return candidates(text, kind, question)
        return within_mark(text[: first.start] + first.text + text[first.end :], kind, question)
    plain = unwrapped(tidy(text))
    if kind == "choice":
        return [choice] if (choice := as_choice(text)) else prose.answers(plain, kind, question)
    is_sentence = _OPENS_WITH_WORDS.match(plain) and (kind == "maths" or " is " in plain)
    if is_sentence or ("\n" in text.strip() and "\\" not in text):
        return prose.answers(text if "\\text" not in text else plain, kind, question) or [text]
    return [text]


def marked_in_label(label: str) -> str | None:
    """The answer in a label that is a whole solution."""
    if tagged := tags(label):
        label = tagged[-1].text
    label = re.sub(r"\\boxed +([\w.]*\w)", r"\\boxed{\1}", label)
    if boxed := boxes(label):  # the roots of an equation may have a box each
        first = len(boxed) - 1
        while first and _AND.fullmatch(label, boxed[first - 1].end, boxed[first].start):
            first -= 1
        return ", ".join(dict.fromkeys(box.text for box in boxed[first:]))
    marked = hashed_line(label)
    return label if marked is None and tagged else marked


def _marks(reply: str) -> list[TextSpan] | None:
    """The marked answers, without empty marks and without boxes before the first tag, which are working."""
    if tagged := [tag for tag in tags(reply) if tag.text.strip()]:
        end = tagged[-1].end
        return [*tagged, *(TextSpan(end + box.start, end + box.end, box.text) for box in boxes(reply[end:]) or ())]
    boxed = boxes(reply)
    return boxed and [box for box in boxed if box.text.strip()]


def _rivals(reply: str, marks: list[TextSpan]) -> list[TextSpan]:
    """The last mark, and those before it that the reply has neither taken back nor built on."""
    first = len(marks) - 1
    while first:
        between = reply[marks[first - 1].end : marks[first].start]
        was_working = "answer" not in _last_sentence(reply[: marks[first - 1].start]).lower()
        moves_on = _MOVES_ON.search(between) or (was_working and re.search(r"\banswer(?: is\b|:)", between.lower()))
        if moves_on and not _GUESSES.search(_last_sentence(between)):
            break
        first -= 1
    return marks[first:]


def _signed(reply: str, mark: TextSpan) -> str:
    """The marked text, with a minus sign that stands just outside the box."""
    return f"-{mark.text}" if re.search(r"[ $=(]-$", reply[max(0, mark.start - 2) : mark.start]) else mark.text


def _scaled(text: str, after: str, question: str) -> str:
    """The marked text, with a word such as "dozen" just outside the box, unless the question counts in it too."""
    word = scale_after(re.sub(r"^(?:[ $*]|\\[)\], ]|\\text\{)*", " ", after[:80]))
    return rf"{text} \text{{ {word}}}" if word and word.lower().removesuffix("s") not in question.lower() else text


def _is_denied(reply: str, mark: TextSpan, question: str) -> bool:
    after = reply[mark.end : mark.end + prose.WINDOW]
    remarks = re.split(r"\d", after, maxsplit=1)[0]  # what follows a further number may be about that
    return is_qualified(reply[: mark.start], mark.text, after, question) or disowns(remarks)


def _is_tentative(reply: str, mark: TextSpan) -> bool:
    remarks = without_courtesies(reply[mark.end :])
    return bool(_GUESSES.search(_last_sentence(reply[: mark.start])) or _DOUBTS.search(remarks))


def _last_sentence(text: str) -> str:
    return re.split(r"[.!?]\s|\n", text[-200:])[-1]
