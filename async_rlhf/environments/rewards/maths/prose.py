"""Reads the answer out of plain sentences, for a reply that marks none."""

import bisect
import re
from collections.abc import Iterator

from async_rlhf.environments.rewards.maths.marks import TextSpan
from async_rlhf.environments.rewards.maths.notation import (
    LIST_COMMA,
    Kind,
    as_number,
    as_quantity,
    split_outside_brackets,
    tidy,
)
from async_rlhf.environments.rewards.maths.qualifiers import REACH, is_qualified
from async_rlhf.environments.rewards.maths.remarks import takes_back, without_courtesies
from async_rlhf.environments.rewards.maths.units import measure_of, unit_after

WINDOW = 4000  # characters. A final answer stands near the end.

_DELIMITED = (
    r"\$\$[^$]{1,400}\$\$|\\\[.{1,400}?\\\]|\\\(.{1,400}?\\\)|(?<![\\\d])\$(?!\s)[^$\n]{1,400}(?<![\s\\])\$(?!\d)"
)
_PIECE = rf"""(?:{_DELIMITED}
    | \d+(?:\.\d+)?(?:[eE][-+]?\d+|[a-z]{{2}}(?=[-+^]))? | (?<![\w.])\.\d+ | (?<=\d):(?=\d) | \.{{2,}}(?=[ ]?\d)
    | \\(?:text|mathrm|mbox|begin|end)\w*\{{[^{{}}]*\}} | \\[A-Za-z]+ | \\.
    | (?<![A-Za-z])(?:sqrt|pi|sin|cos|tan|log|ln|exp|mod|gcd|lcm|max|min|abs)(?=[ ]?[(\d]|(?<=pi)\b)
    | (?<![A-Za-z'\u2019.])(?![aAI][ ][A-Za-z\d$]|[ap]\.m)[A-Za-z](?![A-Za-z'\u2019]|-[a-z]{{2}})
    | (?<=\d[ ])(?:plus|minus|times|over|(?:divided|multiplied)[ ]by)(?=[ ]\W?\d)
    | (?<![A-Za-z]{{2}})[-/](?![A-Za-z]{{2}}) | !(?=[ ]?[-+*/=)])
    | [+*^=<>()\[\]{{}}|_,%$&~€£¥°±·÷√π∞≈≠≤≥²³¼½¾\u00d7\u2212\u2013\u222a])"""
_RUN = re.compile(rf"{_PIECE}(?:[ \t]*{_PIECE})*", re.VERBOSE | re.DOTALL)
_HAS_VALUE = re.compile(r"[\dπ∞¼½¾]|\\[A-Za-z]{2}|\bpi\b|[A-Za-z] ?[-+*/^=] ?[A-Za-z]|(?:\$|\\\() ?[A-Za-z]")
_LETTER = re.compile(
    r"(?<![\w'\u2019\\])(?:(?!A [a-z]{2}(?<! or)(?<! is)(?<! an)|I\b(?!\)))[A-J]|(?<=\()[a-j](?=\)))(?![\w'\u2019])"
)
_SENTENCE_END = re.compile(r"[.!?。]+(?=\s|$)|\n")

_STATES = re.compile(
    r"\banswer(?: to [^.\n]{1,60}?)?(?: (?:is|would be|will be|must be)\b:?| ?[:=])\s*|答案[是为:\uff1a]+\s*",
    re.IGNORECASE,
)
_GIVES_REASON = re.compile(r"\b(?:because|since)\b", re.IGNORECASE)
_LEADS_TO_RESULT = re.compile(
    r"(?:\b(?:is|are|was|be|equals?|equal to|gets?|gives|total of|(?:up|down) to)|:) *$", re.IGNORECASE
)
_HEDGE = r"(?:or|maybe|perhaps|possibly|probably|alternatively|otherwise|(?:could|might|may)(?: also)? be)"
_FILLER = rf"(?:{_HEDGE}|it|is|the|answer|else|even|about|around|just|option|rather)"
_EITHER = re.compile(rf"(?: ?[a-z]+){{0,2}}?\W*\b{_HEDGE}\b(?:\W+{_FILLER}\b)*\W*", re.IGNORECASE)
_LISTS = re.compile(r"[\s$()]*(?:[,;/]|,? ?(?:and|to|through|until))[\s$()]*", re.IGNORECASE)


def answers(reply: str, kind: Kind, question: str) -> list[str]:
    """The value that the reply ends on, and the candidates that stand beside it."""
    text = without_courtesies(_cleaned(reply[-WINDOW:]))
    if kind == "words":
        return _words(text)
    page = _Page(text, kind, question)
    chosen = page.stated()
    if chosen is None:
        if kind == "choice":  # with nothing to single one out, every letter is a candidate
            return list(dict.fromkeys("" if page.is_qualified(i) else v.text for i, v in enumerate(page.values)))
        chosen = page.concluded()
    if chosen is None or page.is_qualified(chosen):
        return []
    return list(dict.fromkeys(page.with_unit(index) for index in page.listed_with(chosen)))


def alternatives(reply: str, start: int, end: int, kind: Kind) -> list[str]:
    """The values that an "or" joins to the marked answer at reply[start:end]."""
    before, after = reply[max(0, start - 200) : start], reply[end : end + 200]
    earlier = [
        value.text
        for value in list(_values(before, kind))[-1:]
        if _EITHER.fullmatch(gap := before[value.end :]) and not _is_converted(gap, reply[start : end + 40])
    ]
    return earlier + [v.text for v in list(_values(after, kind))[:1] if _EITHER.fullmatch(after[: v.start])]


def expressions(text: str) -> list[str]:
    return [value.text for value in _values(text[-WINDOW:], "maths")]


class _Page:
    """A text's values and sentences. Methods name a value by its index."""

    def __init__(self, text: str, kind: Kind, question: str) -> None:
        self._text = text
        self._kind = kind
        self._question = question
        self._squeezed_question = _squeezed(question)
        self._asked = set(re.findall(r"\d+(?:[.,]\d+)*", question))
        values = list(_values(text, kind))
        masked = list(text)
        for value in values:
            masked[value.start : value.end] = "#" * (value.end - value.start)
            if re.search(r"\.\s*(?:\$|\\[])])+$", value.text):  # the full stop stands inside the formula
                masked[value.end - 1] = "\n"
        self._ends = [*(end.end() for end in _SENTENCE_END.finditer("".join(masked))), len(text) + 1]
        self.values = values

    def stated(self) -> int | None:
        """The value after the last "the answer is", unless the reply takes it back."""
        for statement in reversed(list(_STATES.finditer(self._text))):
            sentence = bisect.bisect_right(self._ends, statement.end())
            after = [i for i in self._in_sentence(sentence) if self.values[i].end > statement.end()]
            if not after or self._text[slice(*self._bounds(sentence))].rstrip().endswith("?"):
                continue
            first = self.values[after[0]]
            if takes_back(self._text[first.end :]):
                return None
            is_direct = not re.search(r"[A-Za-z]", self._text[statement.end() : first.start])
            is_working = re.search(r"\d ?[-+*/] ?\d", first.text) and "=" not in first.text
            return after[0] if self._kind == "choice" or (is_direct and not is_working) else self._result(after)
        return None

    def concluded(self) -> int | None:
        """The result of the last sentence that has one. A question has none, nor has a copy of the prompt."""
        for sentence in reversed(range(len(self._ends))):
            if not (indices := self._in_sentence(sentence)):
                continue
            words = self._text[slice(*self._bounds(sentence))].strip()
            # A short sentence may be in the prompt by chance, unless its neighbours are there too.
            with_neighbours = self._text[self._bounds(max(0, sentence - 1))[0] : self._bounds(sentence)[1]]
            is_copy = any(
                len(t.split()) >= 5 and _squeezed(t) in self._squeezed_question for t in (words, with_neighbours)
            )
            if not is_copy and not words.endswith("?"):
                chosen = self._result(indices)
                return None if takes_back(self._text[self.values[chosen].end :]) else chosen
        return None

    def listed_with(self, chosen: int) -> list[int]:
        first = last = chosen
        while first and self._joined(first - 1):
            first -= 1
        while last + 1 < len(self.values) and self._joined(last):
            last += 1
        frame = self._frame(chosen)
        twins = [i for i in range(len(self.values)) if self._frame(i) == frame and self._is_finished(i)]
        return sorted({*range(first, last + 1), *twins})

    def before(self, index: int) -> str:
        return self._text[max(0, self.values[index].start - 40) : self.values[index].start]

    def is_qualified(self, index: int) -> bool:
        start, end, value = self.values[index]
        before, after = self._text[max(0, start - REACH) : start], self._text[end : end + REACH]
        return is_qualified(before, value, "%" * value.endswith("%") + after, self._question)

    def with_unit(self, index: int) -> str:
        value = self.values[index]
        unit = unit_after(self._text[value.end : value.end + 60]) if self._kind == "maths" else ""
        return f"{value.text} \\text{{{unit}}}" if unit else value.text

    def _result(self, indices: list[int]) -> int:
        """Which of a sentence's values it arrives at."""
        if reason := _GIVES_REASON.search(self._text, self.values[indices[0]].end, self.values[indices[-1]].start):
            claims = [i for i in indices if self.values[i].end <= reason.start()]
            indices = claims if self._text[self.values[claims[-1]].end : reason.start()].count(" ") < 4 else indices
        equations = [i for i in indices if "=" in self.values[i].text]
        led_to = [i for i in indices if _LEADS_TO_RESULT.search(self.before(i))]
        new = [i for i in indices if not set(re.findall(r"\d+(?:[.,]\d+)*", self.values[i].text)) <= self._asked]
        return max([*equations, *(i for i in led_to if i in new)] or new or led_to or indices)

    def _joined(self, index: int) -> bool:
        """Whether a value and the next are entries of one list, or the ends of a range."""
        left, right = self.values[index : index + 2]
        gap = self._text[left.end : right.start]
        if _EITHER.fullmatch(gap) and ("=" not in right.text or not re.search(r"\d.*=", right.text)):
            return True
        if re.search(r"\d.*=", right.text):  # a further step of the working, unless it is the same step again
            return left.text.partition("=")[0].strip() == right.text.partition("=")[0].strip() != ""
        unit = unit_after(gap)
        if unit and unit == unit_after(self._text[right.end : right.end + 60]):
            gap = gap.replace(unit, "", 1)
        return bool(_LISTS.fullmatch(gap))

    def _frame(self, index: int) -> tuple[str, str]:
        """A value's sentence without the value. Two that share one are two tries at the same answer."""
        value = self.values[index]
        start, end = self._bounds(bisect.bisect_right(self._ends, value.start))
        return _squeezed(self._text[start : value.start + value.text.rfind("=") + 1]), _squeezed(
            self._text[value.end : end]
        )

    def _is_finished(self, index: int) -> bool:
        """Whether a value is a result. "x = 37 + 23" is working, and so no rival of "x = 60"."""
        result = self.values[index].text.rpartition("=")[2]
        return self._kind == "choice" or as_number(as_quantity(tidy(result.strip("$ ")))) is not None

    def _bounds(self, sentence: int) -> tuple[int, int]:
        return self._ends[sentence - 1] if sentence else 0, self._ends[sentence]

    def _in_sentence(self, sentence: int) -> list[int]:
        first, last = (bisect.bisect_left(self.values, (bound,)) for bound in self._bounds(sentence))
        return list(range(first, last))


def _is_converted(gap: str, marked: str) -> bool:
    """Whether two values are one answer in two measures, as in "2 hours, or 120 minutes"."""
    one, other = ({measure_of(word) for word in re.findall(r"[A-Za-z]{2,}", text)} - {None} for text in (gap, marked))
    return bool(one and other) and not one & other


def _values(text: str, kind: Kind) -> Iterator[TextSpan]:
    """Each stretch of mathematics, or for a multiple choice each letter."""
    if kind == "choice":
        yield from (TextSpan(*letter.span(), letter[0].upper()) for letter in _LETTER.finditer(text))
        return
    for run in _RUN.finditer(text):
        start = run.start()
        for part in split_outside_brackets(run[0], rf"{LIST_COMMA}|(?<=\d) (?=\([^=]*$)"):
            value = _trimmed(part)
            if _HAS_VALUE.search(value):
                start = text.index(value, start)
                yield TextSpan(start, start + len(value), value)
                start += len(value)


def _trimmed(part: str) -> str:
    """A value without the brackets and dashes that belong to the sentence."""
    part = part.strip(" \t,|_")
    while (surplus := sum(map(part.count, "([")) - sum(map(part.count, ")]"))) and part:
        if part[-1] in "([" or (surplus < 0 and part[-1] in ")]"):
            part = part[:-1].strip(" ,")
        elif part[0] in ")]" or (surplus > 0 and part[0] in "(["):
            part = part[1:].strip(" ,")
        else:
            break
    return part.removesuffix(" -")


def _words(text: str) -> list[str]:
    """The answer in words: the whole text, or what follows the last "is"."""
    statements = list(_STATES.finditer(text))
    sentences = [s for s in _SENTENCE_END.split(text[statements[-1].end() :] if statements else text) if s.strip()]
    if statements:
        earlier = [_SENTENCE_END.split(text[statement.end() :])[0] for statement in statements[:-1]]
        return earlier + sentences[:1]
    if not sentences or text.rstrip().endswith("?"):
        return []
    verdicts = re.findall(r"(?:^\W*|[.!?,] |\bor |\n)(yes|no|true|false)(?=[,.!]|$| or )", text, re.IGNORECASE)
    if verdicts and re.match(rf"\W*{verdicts[0]},", text):  # "No, 91 is not prime."
        return verdicts
    subject, verb, _ = sentences[-1].rpartition(" is ")
    return [sentence.removeprefix(subject + verb) for sentence in sentences if sentence.startswith(subject + verb)]


def _cleaned(text: str) -> str:
    """The text without Markdown, and without GSM8K's notes for a calculator."""
    text = re.sub(r"<<[^<>\n]*>>|</?answer>|(?<![\d)])\*\*|\*\*(?![\d(])|`|\\boxed\s*\{\s*\}", "", text)
    text = re.sub(r"(?m)^ *[-_]{3,} *\n *(?=\d)", "= ", text)  # the line under a column of numbers
    text = re.sub(r"(?m)^[ \t]*(?:[-*•#]+ +|Step \d+[:.])", "", text)
    text = re.sub(r"(?<=\d) (?:equals|is equal to) (?=\W?\d)", " = ", text)
    text = re.sub(r"\b[Nn]egative (?=\d)", "-", text)
    text = re.sub(r"(?im)(^|\b(?:is|be) |[=:] )minus (?=\d)", r"\1-", text)
    numbering = re.compile(r"(?m)^[ \t]*\d{1,2}[.)] +(?=\S)")
    return numbering.sub("", text) if len(numbering.findall(text)) > 1 else text


def _squeezed(text: str) -> str:
    return re.sub(r"[\s.,!?$]", "", text.casefold())
