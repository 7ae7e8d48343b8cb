"""Numbers and tables in plain words."""

import re
import textwrap
from collections.abc import Iterable, Sequence

from async_rlhf.tracking.text import printable

WIDTH = 100
_GLUE = "\N{NO-BREAK SPACE}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def every(steps: int) -> str:
    return "every step" if steps == 1 else f"every {steps:,} steps"


def gibibytes(size: float) -> str:
    gib = size / (1 << 30)
    return f"{gib:.1f} GiB" if gib < 10 else f"{gib:,.0f} GiB"


def parameters(number: int) -> str:
    for unit, letter in ((1e9, "B"), (1e6, "M"), (1e3, "K")):
        if number >= unit:
            return f"{number / unit:.{1 if number < 10 * unit else 0}f}{letter}"
    return str(number)


def listing(items: Iterable[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def paragraph(text: str, first: str = "  ") -> str:
    """Wrap text, with later lines under the text of the first. Paths stay whole, and so do `3 GiB` and `--flag 3`."""
    glued = re.sub(r"(\d(?= \w)|--\S+(?= \d)) ", r"\1" + _GLUE, printable(text))
    wrapper = textwrap.TextWrapper(WIDTH, first, " " * len(first), break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(glued).replace(_GLUE, " ")


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligned columns, of which the last is wrapped."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        paragraph(row[-1], "  " + "".join(f"{cell:{width}}   " for cell, width in zip(row[:-1], widths, strict=False)))
        for row in rows
    ]
