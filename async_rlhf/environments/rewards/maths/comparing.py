"""Whether an answer equals a label. Lists are compared entry by entry, numbers exactly, and the rest as algebra."""

import math
import re
from fractions import Fraction
from typing import NamedTuple

from async_rlhf.environments.rewards.maths import algebra, prose
from async_rlhf.environments.rewards.maths.notation import (
    LIST_COMMA,
    Number,
    as_choice,
    as_number,
    as_quantity,
    as_words,
    kind_of,
    split_outside_brackets,
    tidy,
    unwrapped,
)
from async_rlhf.environments.rewards.maths.units import SCALES, conflict, counted_in

LONGEST = 2000  # characters of an answer that is read

_DEEP = re.compile(r"(?:[(\[{][\\ ]*){20}")
_CLOCK = re.compile(r"([01]?\d|2[0-4]):([0-5]\d)")
_BRACKETED = re.compile(r"(\\?\{|\\langle|[(\[])(.*?)(\\?\}|\\rangle|[)\]])")
_MATRIX = re.compile(r"\\begin\{[pb]?matrix\}((?:(?!\\begin).)*)\\end\{[pb]?matrix\}")
_NAME = re.compile(r"(?!\d)[^-+^]+")  # such as x, f(x), |AB| or (x, y), unlike 2x or x + y
_ASKS_FOR_FORM = re.compile(
    r"\b(?:convert|express|(?:re)?write|simplify|reduce|fraction|decimal|percent(?:age)?|mixed number|notation|form)\b",
    re.IGNORECASE,
)


class _List(NamedTuple):
    """An answer with several entries, such as a tuple, an interval or a set."""

    brackets: str  # empty for a bare list or a set, whose order does not matter
    entries: list[str]


def equal(label: str, answer: str, question: str = "") -> bool:
    """Whether the answer equals the label. With `question`, a mere rewriting of the question does not count."""
    if not answer.strip() or len(answer) > max(LONGEST, 2 * len(label)) or _DEEP.search(answer):
        return answer.strip() == label.strip()
    if kind_of(label) == "choice":
        return as_choice(answer) == as_choice(label)
    return _equal(tidy(label), tidy(answer), question)


def _equal(label: str, answer: str, question: str) -> bool:
    label, answer = label.strip(), answer.strip()
    if _spelling(label) == _spelling(answer):
        return True
    if (words := as_words(label)) and (other := as_words(answer)):
        return words == other
    if not answer:
        return False
    wanted, given = _as_list(label), _as_list(answer)
    if wanted and given:
        return _equal_lists(wanted, given, question)
    if given and not given.brackets and len(given.entries) == 1:  # a set of one
        return _equal(label, given.entries[0], question)
    if wanted and not wanted.brackets and len(wanted.entries) == 1:
        return _equal(wanted.entries[0], answer, question)
    sides, stated = _sides(label), _sides(answer)
    if (len(sides) > 1 or len(stated) > 1) and not (given and not given.brackets):
        return _equal_equations(sides, stated, question)
    if wanted or given:  # an interval may still be written as an inequality
        return bool(algebra.INEQUALITY.search(answer if wanted else label)) and algebra.equal(label, answer, question)
    return _equal_quantities(label, answer, question)


def _equal_lists(wanted: _List, given: _List, question: str) -> bool:
    if len(wanted.entries) != len(given.entries):
        return False
    if wanted.brackets != given.brackets and {wanted.brackets, given.brackets} - {"", "()", "vector"}:
        return False
    if wanted.brackets not in ("", "union") or given.brackets not in ("", "union"):
        return all(_equal(*pair, question) for pair in zip(wanted.entries, given.entries, strict=True))
    left = list(given.entries)
    for entry in wanted.entries:
        if (match := next((other for other in left if _equal(entry, other, question)), None)) is None:
            return False
        left.remove(match)
    return True


def _equal_equations(sides: list[str], stated: list[str], question: str) -> bool:
    """Compares answers that may be equations. In "37 + 23 = 60" and "x = 60", the answer is the last side."""
    if len(stated) > 1 and re.fullmatch("[A-Za-z]", stated[-1]) and not re.search("[A-Za-z]", stated[-2]):
        stated = stated[:-3:-1]  # 60 = x
    if len(sides) == 1:
        return not algebra.INEQUALITY.search("".join(stated[:-1])) and _equal(sides[0], stated[-1], question)
    names_value = _NAME.fullmatch(sides[0]) or not re.search(r"(?<![\\A-Za-z])[A-Za-z]", "".join(sides))
    if names_value and (len(stated) == 1 or _spelling(stated[0]) == _spelling(sides[0])):
        return _equal(sides[-1], stated[-1], question)
    if len(stated) == 1 or (names_value and as_number(as_quantity(sides[-1]))):
        return False
    return algebra.equal("=".join(sides), "=".join(stated), question)


def _equal_quantities(label: str, answer: str, question: str) -> bool:
    wanted, given = as_quantity(label), as_quantity(answer)
    if (wanted.unit | given.unit) & SCALES.keys():
        wanted, given = (each._replace(unit=each.unit - counted_in(question)) for each in (wanted, given))
    if conflict(wanted.unit - SCALES.keys(), given.unit - SCALES.keys()):
        return False
    if clock := _CLOCK.fullmatch(wanted.text):  # as a ratio, 6:15 would equal 12:30
        other = _CLOCK.fullmatch(given.text)
        return other is not None and (int(other[1]), other[2]) == (int(clock[1]), clock[2])
    if number := as_number(wanted):
        stated = as_number(given)
        return stated is not None and _equal_numbers(number, stated) and not _is_asked(stated, number, question)
    if (wanted.unit ^ given.unit) & SCALES.keys():
        return False
    return _spelling(wanted.text) == _spelling(given.text) or algebra.equal(wanted.text, given.text, question)


def _equal_numbers(wanted: Number, given: Number) -> bool:
    """Compares two numbers. 50% equals both 50 and 0.5, since labels use either."""
    one, other = wanted.value, given.value
    pairs = [(one, other)]
    if wanted.is_percentage != given.is_percentage:
        pairs.append((one / 100, other) if wanted.is_percentage else (one, other / 100))
    if wanted.is_decimal or given.is_decimal:
        return any(algebra.rounds_to(abs(a - b), max(abs(a), abs(b))) for a, b in pairs)
    return any(a == b for a, b in pairs)


def _is_asked(given: Number, wanted: Number, question: str) -> bool:
    """Whether a number is the very one that the question asks to convert, to simplify or to work out."""
    if (given.value, given.terms, given.notation) == (wanted.value, wanted.terms, wanted.notation):
        return False
    to_convert = prose.expressions(question) if _ASKS_FOR_FORM.search(question) else []
    if any(as_number(as_quantity(tidy(value))) == given for value in to_convert):
        return True
    if given.terms is None or given.terms == wanted.terms or abs(Fraction(*given.terms)) != abs(given.value):
        return False
    above, below = map(abs, given.terms)
    text = tidy(question)
    written = rf"(?<![\d.]){above} ?(?:/|\}} ?\{{|\\div|(?:divided )?by|over) ?{below}(?!\d)"
    return bool(re.search(written, text)) and (math.gcd(above, below) > 1 or len(re.findall(r"\d+", text)) == 2)


def _as_list(text: str) -> _List | None:
    entries = split_outside_brackets(text, rf",? ?\b(?:and|or)\b|;|{LIST_COMMA}")
    if len(entries) > 1:
        return _List("", _both_signs(entries))
    if len(_sides(text)) > 1:
        return _List("", _both_signs(entries)) if text.count(r"\pm") == 1 else None
    if len(entries := split_outside_brackets(text, r"\\cup\b")) > 1:
        return _List("union", entries)
    if matrix := _MATRIX.fullmatch(text):
        rows = [row.split("&") for row in matrix[1].split("\\\\") if row.strip()]
        widths = [len(row) for row in rows]
        return _List("vector" if set(widths) == {1} else f"matrix {widths}", [cell for row in rows for cell in row])
    if (inside := _BRACKETED.fullmatch(text)) and _is_balanced(inside[2]):
        entries = split_outside_brackets(inside[2], "[,;]")
        if inside[1].endswith("{") and not re.search(r"[|:]|\\mid", inside[2]):
            return _List("", _both_signs(entries))
        if len(entries) > 1:
            return _List("vector" if inside[1] == r"\langle" else inside[1] + inside[3], entries)
    return _List("", _both_signs([text])) if text.count(r"\pm") == 1 else None


def _both_signs(entries: list[str]) -> list[str]:
    signs = [("+", "-") if entry.count(r"\pm") == 1 else (r"\pm",) for entry in entries]
    return [entry.replace(r"\pm", sign) for entry, both in zip(entries, signs, strict=True) for sign in both]


def _is_balanced(text: str) -> bool:
    depth = 0
    for bracket in re.findall(r"[()\[\]{}]", text):
        depth += 1 if bracket in "([{" else -1
        if depth < 0:
            return False
    return depth == 0


def _sides(text: str) -> list[str]:
    """An equation's sides. After an exact value, a rounded one adds nothing."""
    exact, _, rounded = text.partition(r"\approx")
    sides = [side.strip() for side in split_outside_brackets(exact, r"(?<![!<>])=|\\in\b")]
    if not rounded:
        return sides
    is_exact = r"\sqrt" in sides[-1] or r"\pi" in sides[-1] or r"\frac" in sides[-1]
    return ["", *sides] if is_exact else [*sides, rounded.strip()]


def _spelling(text: str) -> str:
    """The text in a form for comparing, in which spaces matter only between digits."""
    return re.sub(r"(?<!\d) | (?!\d)", "", unwrapped(text))
