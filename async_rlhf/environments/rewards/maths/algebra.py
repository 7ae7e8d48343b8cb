"""Compares expressions with math-verify, which would also do the policy's work for it and round small numbers to 0."""

import functools
import re
import threading
from collections import Counter
from fractions import Fraction
from typing import Any

from async_rlhf.environments.rewards.maths import prose
from async_rlhf.environments.rewards.maths.notation import Quantity, as_number, tidy

MOST_ASKED = 12  # expressions of a question that are looked at

# Operations that ask for a result. The parser carries some of them out unseen.
_TASK = re.compile(
    r"binom|choose|gcd|lcm|det|vmatrix|sum|prod|\\int|lim|mod|max|min|floor|ceil|!|\\frac\{(?:d|\\partial)|'"
    r"|\d[ )}]*[ (] *\d|\d\{+\d"  # it reads "37 23" and "37(23)" as a sum
)
INEQUALITY = re.compile(r"[<>]|\\(?:[lg][et]|ne)\b")
_SIGNS = re.compile(r"\d+(?:\.\d+)?|\\(?!cdot|times|frac)[A-Za-z]+|(?<![\\A-Za-z])[A-Za-z]+|[+^-]")


def equal(label: str, answer: str, question: str) -> bool:
    """Whether two expressions are equal. Both texts have been through `tidy`."""
    if Counter(map(_task_name, _TASK.findall(answer))) - Counter(map(_task_name, _TASK.findall(label))):
        return False
    if _letters(label) != _letters(answer) and _letters(label.lower()) == _letters(answer.lower()):
        return False  # the parser ignores case
    if INEQUALITY.search(answer) and _is_solved(label) and not _is_solved(answer, _has_numbers_only(label)):
        return False
    wanted, given = _parse(label), _parse(answer)
    if wanted is None or given is None or _sums_left(given) > _sums_left(wanted) or not _equivalent(wanted, given):
        return False
    return _form(label) == _form(answer) or not _asks_to_rewrite(question, label)


def rounds_to(difference: Any, size: Any) -> bool:
    """Whether a decimal is right to six places and to five significant digits."""
    return bool(difference <= Fraction(1, 2 * 10**6) and difference <= size / 10**5)


def _asks_to_rewrite(question: str, label: str) -> bool:
    """Whether the question holds the label's value in another form, as "Expand (x+1)^2" does. Then form is the task."""
    texts = [tidy(text) for text in prose.expressions(question)]
    if "=" not in label:
        texts = [side for text in texts for side in text.split("=")]
    asked = [text for text in dict.fromkeys(texts) if len(_SIGNS.findall(text)) > 1 and _form(text) != _form(label)]
    return any(_equivalent(_parse(label), _parse(text)) for text in asked[-MOST_ASKED:] if _parse(text) is not None)


def _form(text: str) -> Counter[str]:
    """What an expression is made of, in any order."""
    signs = [part for sign in _SIGNS.findall(text) for part in (sign if sign.isalpha() else [sign])]
    return Counter(sign for sign in signs if sign not in "+-")


def _task_name(found: str) -> str:
    return "" if found[0].isdigit() else found


def _letters(text: str) -> set[str]:
    return set(re.findall("[A-Za-z]", re.sub(r"\\[A-Za-z]+", "", text)))


def _bounds(text: str) -> list[str]:
    parts = re.split(rf"{INEQUALITY.pattern}|,|\bor\b|\\cup", text)
    return [part.strip().lstrip("([").rstrip(")]").strip() for part in parts if part.strip()]


def _is_solved(text: str, numbers_only: bool = False) -> bool:
    """Whether an inequality's variable stands alone. math-verify would solve one that does not."""
    stands_alone = all(len(part) == 1 or not _letters(part) for part in _bounds(text))
    return stands_alone and (not numbers_only or _has_numbers_only(text))


def _has_numbers_only(text: str) -> bool:
    return all(
        len(part) == 1 or part.endswith(r"\infty") or as_number(Quantity(part, frozenset())) for part in _bounds(text)
    )


def _sums_left(expression: Any) -> int:
    """How many sums, products and powers of plain numbers an expression leaves undone."""
    import sympy

    def is_plain(term: Any) -> bool:
        return term.is_Number or ((term.is_Add or term.is_Mul) and all(map(is_plain, term.args)))

    count = 0
    for node in sympy.preorder_traversal(expression):
        if isinstance(node, sympy.Add):
            count += sum(map(is_plain, node.args)) > 1
        elif isinstance(node, sympy.Mul):
            count += sum(term.is_Integer and abs(term) != 1 for term in node.args) > 1
        elif isinstance(node, sympy.Pow):
            count += bool(node.base.is_Number and node.exp.is_Integer and node.exp > 1)
    return count


def _equivalent(wanted: Any, given: Any) -> bool:
    from math_verify import verify

    found_equal = verify(wanted, given, allow_set_relation_comp=True, timeout_seconds=_time_limit())
    return found_equal and not _differ_in_value(wanted, given)


def _differ_in_value(wanted: Any, given: Any) -> bool:
    """Whether they differ, by a relative tolerance, at one arbitrary point. math-verify's tolerance is absolute."""
    import sympy

    if not isinstance(wanted, sympy.Expr) or not isinstance(given, sympy.Expr) or wanted.is_Matrix or given.is_Matrix:
        return False
    symbols = wanted.free_symbols | given.free_symbols
    names = sorted({str(symbol) for symbol in symbols})
    point = {symbol: sympy.Rational(37 + 11 * names.index(str(symbol)), 29) for symbol in symbols}
    one, other = (expression.evalf(40, subs=point) for expression in (wanted, given))
    difference, size = abs(one - other).evalf(), abs(one).evalf()
    if not (difference.is_Number and size.is_Number and difference.is_finite):
        return False
    return bool(difference > size / (10**5 if wanted.has(sympy.Float) or given.has(sympy.Float) else 10**25))


@functools.lru_cache(maxsize=1024)  # a group of samples shares its label
def _parse(text: str) -> Any:
    """The expression, or None. Units are gone by now, and math-verify's own rule would take the t of 3t for one."""
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse

    rules = LatexNormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="last", equations=False)
    config = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=rules)]
    boxed = "\\boxed{" + text.replace("%", r"\%") + "}"
    found = parse(boxed, config, "no_fallback", "first_match", parsing_timeout=_time_limit())
    return found[0] if found else None


def _time_limit() -> int:
    """The time limit for math-verify, or 0 for none. It keeps time with a signal, which needs the main thread."""
    return 5 if threading.current_thread() is threading.main_thread() else 0
