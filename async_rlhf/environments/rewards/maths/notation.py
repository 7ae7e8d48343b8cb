"""Reads the many ways to write one answer: LaTeX's variants, Unicode, units, and numbers that need no working out."""

import re
from fractions import Fraction
from typing import Literal, NamedTuple

from async_rlhf.environments.rewards.maths.units import SCALES, as_unit, measure_of

Kind = Literal["maths", "choice", "words"]
Notation = Literal["plain", "scientific", "repeating"]
LIST_COMMA = r"(?<!\d),|(?<=\d{4}),|,(?!\d{3}(?!\d))"  # one that does not part thousands

_SYMBOLS = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u00d7": r"\times ", "·": r"\cdot ", "÷": "/", "±": r"\pm ", "π": r"\pi "}
    | {"∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "\u222a": r"\cup "}
    | {"²": "^2", "³": "^3", "°": r"^\circ ", "√": "sqrt", "~": " "}
    | {"¼": r"\frac{1}{4}", "½": r"\frac{1}{2}", "¾": r"\frac{3}{4}"}
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\d)(?:,\\! ?|\{,\}|\\,)(?=\d{3}(?!\d))", ""),
        (r"(\\\\)|\\[,;:! ]|\\q?quad\b", r"\1 "),
        (r"\\(?:left|right|displaystyle|[bB]igg?[lr]?)(?![A-Za-z])\.?|(?<!\\)\\[()\[\]]|^\*\*|\*\*\.?$", ""),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac ?(\d|\{[^{}]*\}) ?(\d)", r"\\frac\1{\2}"),
        (r"\\frac ?(\d)", r"\\frac{\1}"),
        (r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox)\s*\{", r"\\text{"),
        (r"\\text\{\s*([^A-Za-z{}]*|[ie])\}", r"\1"),
        (r"(?<![\\A-Za-z])pi\b", r"\\pi"),
        (r"(?<![\\A-Za-z])sqrt ?(?:\(([^()]*)\)|(\d+))", r"\\sqrt{\1\2}"),
        (r"\\(sqrt|overline) ?(\d)", r"\\\1{\2}"),
        (r"\^\{(\d|\\circ)\s*\}|\^(\\circ)\b", r"^\1\2"),
        (r"\\([lg]e|ne)q(?:slant)?\b|\\?([lg]e)(?<=\\..)\b", r"\\\1\2"),
        (r"\[\s*\\begin\{array\}\{\w+\}([^\[\]]*)\\end\{array\}\s*\]", r"\\begin{bmatrix}\1\\end{bmatrix}"),
        (r"(?<=[A-Za-z ])!=", r"\\ne "),
        (r"<=", r"\\le "),
        (r">=", r"\\ge "),
        (r"\\%|\\text\{\s*per ?cent\s*\}|\bper ?cent\b", "%"),
        (r"\\text\{\s*(and|or)\s*\}", r" \1 "),
        (r"\s+", " "),
    )
]
_CURRENCIES = {"$": "dollar", "€": "euro", "£": "pound", "¥": "yen"}
_UNIT = re.compile(
    r"(?P<degree>\^\\circ ?|\\degree ?)?(?:(?:\\text\{[^{}]*\}(?:\^[23])?[ /]?)+"
    r"|(?<![\\A-Za-z])[A-Za-z][A-Za-z./ ]*(?:\^[23])?)?$"
)
_INTEGER = r"(?:\d{1,3}(?:,\d{3})+|\d{1,3}(?: \d{3})+|\d+)"
_DECIMAL = re.compile(
    rf"(?P<digits>{_INTEGER}(?:\.\d*)?|\.\d+)(?:\\overline\{{(?P<period>\d+)\}}"
    r"|(?:[eE]| ?(?:\\times|\\cdot|\*|x) ?10\^\{?)(?P<exponent>[-+]?\d{1,3})\}?)?"
)
_FRACTION = re.compile(
    rf"(?:(?P<whole>\d+)(?: |(?=\\)))??"
    rf"(?:\\frac\{{ ?(-?{_INTEGER}) ?\}} ?\{{ ?(-?{_INTEGER}) ?\}}|(\d+) ?[/:] ?(-?\d+))"
)
_CHOICE = re.compile(r"(?:(?:option|choice) )?(?:\(?([A-J])\)?|\(([A-J])\).*|([A-J])[).:] .*)", re.IGNORECASE)


class Quantity(NamedTuple):
    """A value as it was written, and the words of its unit."""

    text: str
    unit: frozenset[str]


class Number(NamedTuple):
    """A number that needs no working out, and the form in which it was written."""

    value: Fraction
    is_decimal: bool = False
    is_percentage: bool = False
    terms: tuple[int, int] | None = None  # of a fraction, as they were written
    notation: Notation = "plain"


def tidy(text: str) -> str:
    """One spelling for what LaTeX and Unicode can spell in several."""
    text = text.translate(_SYMBOLS).strip()
    if "matrix" not in text and "array" not in text:
        text = re.sub(r"\\\\(?=[A-Za-z]{2})", r"\\", text)  # escaped once too often
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = re.sub(r"(?<!\\)\$\$?([^$]*[^$\\])\$\$?(?!\d)", r"\1", text).replace("\\$", "$")
    return text.strip().removesuffix(".").strip()


def unwrapped(text: str) -> str:
    return " ".join(re.sub(r"\\text\{([^{}]*)\}", r" \1 ", text).split())


def kind_of(label: str) -> Kind:
    if re.fullmatch(r"\(?[A-J]\)?", unwrapped(tidy(label))):
        return "choice"
    return "words" if as_words(tidy(label)) else "maths"


def as_choice(text: str) -> str | None:
    """The letter of "B", "(B)" or "(B) 12", unless other letters follow."""
    plain = unwrapped(tidy(text))
    choice = _CHOICE.fullmatch(plain)
    if not choice or re.search(r"\b[A-J][).]|\b(?:or|and) \(?[A-J]\b", plain[choice.end(choice.lastindex or 0) :]):
        return None
    return choice[choice.lastindex or 0].upper()


def as_words(tidied: str) -> str | None:
    """The letters of an answer that is only words, without case and spaces. As algebra, "salt" would be "last"."""
    plain = unwrapped(tidied).strip("\"'. ")
    return "".join(plain.casefold().split()) if re.fullmatch(r"[^\W\d_]{2}(?:[^\W\d_]|[ '])*", plain) else None


def as_quantity(tidied: str) -> Quantity:
    """Splits a text into its value and its unit. A letter that touches a number is a variable."""
    text = re.sub(r"^\\text\{([^{}]*\d[^{}]*)\}$", r"\1", tidied).strip()
    words = " ".join(name for sign, name in _CURRENCIES.items() if sign in text)
    text = re.sub(r"[$€£¥] ?", "", text).strip()
    if base := re.fullmatch(r"([\dA-F.]*\d[\dA-F]*)_\{?(\d+)\}?", text):
        return Quantity(base[1], frozenset({f"base {base[2]}"}))
    suffix = _UNIT.search(text)
    assert suffix
    value, written = text[: suffix.start()], suffix[0]
    first = re.match(r"[A-Za-z]*", written.replace("a.m", "am").replace("p.m", "pm"))
    assert first
    spaced = value.endswith(" ")
    is_unit = not first[0] or (measure_of(first[0]) and (spaced or len(first[0]) > 1)) or (spaced and len(first[0]) > 2)
    if suffix["degree"]:
        written = "degree " + written.removeprefix(suffix["degree"])
    unit = as_unit(unwrapped(written))
    if is_unit and unit is not None and re.search(r"(?:[\d})\]%]|\\pi) ?$", value):
        return Quantity(value.strip(), unit | set(words.split()))
    return Quantity(text, frozenset(words.split()))


def as_number(quantity: Quantity) -> Number | None:
    """The number that the text is, or None. 120/2 gives None, since the division is still to be done."""
    text = re.sub(r"^\((.*)\)$|^\{(.*)\}$", r"\1\2", quantity.text)
    is_percentage = text.endswith("%")
    text = text.removesuffix("%").strip()
    factor = Fraction(-1 if text.startswith("-") else 1)
    for word in quantity.unit & SCALES.keys():
        factor *= SCALES[word]
    text = re.sub(r"^[-+] ?", "", text)
    if decimal := _DECIMAL.fullmatch(text):
        digits = re.sub("[, ]", "", decimal["digits"])
        value = Fraction(digits) * Fraction(10) ** int(decimal["exponent"] or 0)
        if period := decimal["period"]:
            value += Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(digits.partition(".")[2]))
        notation: Notation = "repeating" if period else "scientific" if decimal["exponent"] else "plain"
        return Number(factor * value, "." in digits and not period, is_percentage, None, notation)
    if fraction := _FRACTION.fullmatch(text):
        above, below = (int(re.sub("[, ]", "", term)) for term in fraction.groups()[1:] if term)
        if below and above % below and (not fraction["whole"] or 0 < above < below):
            value = int(fraction["whole"] or 0) + Fraction(above, below)
            return Number(factor * value, False, is_percentage, (above, below))
    return None


def split_outside_brackets(text: str, separator: str) -> list[str]:
    parts, start, depth = [], 0, 0
    for found in re.finditer(rf"(?P<separator>{separator})|(?P<opens>[(\[{{]|\\langle)|[)\]}}]|\\rangle", text):
        if found["separator"] is None:
            depth = depth + 1 if found["opens"] else max(0, depth - 1)
        elif depth == 0:
            parts.append(text[start : found.start()])
            start = found.end()
    return [*parts, text[start:]]
