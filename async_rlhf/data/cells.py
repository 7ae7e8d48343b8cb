"""Reads the value in a row's cell, which is a Python object or the text that a table holds it as."""

import ast
import datetime
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

from async_rlhf.data.rows import MISSING, BadRow, is_blank


def is_absent(value: Any) -> bool:
    """Whether a value is null. pandas writes NaN for an empty cell."""
    return value is None or (isinstance(value, float) and value != value)


def is_empty(value: Any) -> bool:
    """Whether a cell is missing, or holds nothing in any of the ways that files write that."""
    if isinstance(value, str):
        return is_blank(value) or value.strip() in ("[]", "{}")
    if isinstance(value, list | tuple | dict):
        return not value
    return value is MISSING or is_absent(value) or getattr(value, "shape", None) == (0,)


def text_if_number(value: Any) -> Any:
    """A number as text, as a table would hold it. Any other value stays as it is."""
    return str(value) if isinstance(value, Real) and not isinstance(value, bool) else value


def parse_cell(text: str, what: str) -> Any:
    """The object in a text cell, which is JSON, or Python's notation if pandas wrote it."""
    for parse in (lambda text: json.loads(text, strict=False), _python_literal):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise BadRow(f"{what} is not valid JSON")


def object_in(value: Any, opening: str = "{") -> Any:
    """The object that a table's cell holds as text, or with "[" the list. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(opening):
        with suppress(BadRow):
            return parse_cell(value, "the cell")
    return value


def objects_in(value: Any, what: str) -> list[dict[str, Any]]:
    """One object or a list of them. The whole, or each, may be JSON text."""
    value = parse_cell(value, f"the text of {what}") if isinstance(value, str) else value
    items = [] if value is None else value if isinstance(value, list) else [value]
    objects = [parse_cell(item, f"one of {what}") if isinstance(item, str) else item for item in items]
    if not all(isinstance(item, dict) for item in objects):
        raise BadRow(f"{what} are not JSON objects")
    return objects


def plain(value: Any) -> Any:
    """A copy in JSON's types."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, datetime.date):  # Arrow takes text that looks like a date for one
        return value.isoformat().removesuffix("T00:00:00")
    if hasattr(value, "model_dump"):  # from OpenAI's client
        return plain(value.model_dump(exclude_unset=True))
    return plain(value.tolist()) if hasattr(value, "tolist") else value


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _python_literal(text: str) -> Any:
    return ast.literal_eval(re.sub(r"\}\r?\n \{", "}, {", text))  # NumPy prints an array without commas
