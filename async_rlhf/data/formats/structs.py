"""Gives the nested values of a column store back as they were written.

Arrow has one type for a column. So every object in it gets the keys of all the others, with nulls, and a whole number
becomes a float if another row has a fraction in that field. A chat template would print both, so both are undone for
the columns that it reads. Values that are stored as JSON are exact.
"""

import json
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import Any

from async_rlhf.data.columns import Columns
from async_rlhf.data.rows import StoredRow

FieldPath = tuple[str, ...]  # a column's name, and those of the fields within it
Convert = Callable[[Any], Any]


def json_parser(kind: Any) -> Convert | None:
    """A function that parses the JSON within a value of this type, or None if it has none."""
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return partial(json.loads, strict=False)
    if types.is_struct(kind):
        parsers = {field.name: json_parser(field.type) for field in kind}
        return partial(_convert_fields, parsers, None) if any(parsers.values()) else None
    each = json_parser(kind.value_type) if _is_list(kind) else None
    return each and partial(_convert_items, each)


class Restorer:
    """Restores the rows of one schema. `rows` reads them all from the start, in case their floats must be compared."""

    def __init__(self, schema: Any, columns: Columns, rows: Callable[[], Iterable[Any]]) -> None:
        self._columns = columns
        self._float_columns: set[str] = set()
        self._fractional: set[FieldPath] = set()
        self._search = self._find_fractions(rows)
        self._convert = self._for_fields(schema, (), chat=False)

    def restore(self, row: Any) -> Any:
        return StoredRow(row, self._convert(row)) if self._convert and isinstance(row, dict) else row

    def close(self) -> None:
        self._search.close()

    def _for_type(self, kind: Any, path: FieldPath, chat: bool) -> Convert | None:
        """The conversion of a value of this type, or None if it needs none."""
        from pyarrow import types

        if types.is_struct(kind):
            return self._for_fields(kind, path, chat)
        if types.is_map(kind) and chat:
            inner = self._for_type(kind.item_type, path, chat)
            return lambda pairs: {key: _apply(inner, item) for key, item in dict(pairs).items()}
        if types.is_floating(kind) and chat:
            self._float_columns.add(path[0])
            return lambda number: int(number) if self._was_widened(number, path) else number
        each = self._for_type(kind.value_type, path, chat) if _is_list(kind) else None
        return each and partial(_convert_items, each)

    def _for_fields(self, fields: Any, path: FieldPath, chat: bool) -> Convert | None:
        conversions = {}
        for field in fields:
            inner = (*path, field.name)
            conversions[field.name] = self._for_type(field.type, inner, chat or self._columns.holds_chat(inner))
        if not chat:
            return partial(_convert_fields, conversions, None) if any(conversions.values()) else None
        is_message = self._columns.holds_chat(path) and ("role" in conversions or "from" in conversions)
        return partial(_convert_fields, conversions, ("content", "value") if is_message else ())  # it is known by these

    def _was_widened(self, number: Any, path: FieldPath) -> bool:
        """Whether Arrow made this float of a whole number, which it does if another row has a fraction in the field."""
        if not (isinstance(number, float) and number.is_integer() and abs(number) <= 2**53):
            return False
        while path not in self._fractional and (found := next(self._search, None)):
            self._fractional.add(found)
        return path in self._fractional

    def _find_fractions(self, rows: Callable[[], Iterable[Any]]) -> Generator[FieldPath, None, None]:
        for row in rows():
            for name in self._float_columns:
                yield from _fractions(row.get(name), (name,))


def _is_list(kind: Any) -> bool:
    from pyarrow import types

    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def _apply(convert: Convert | None, value: Any) -> Any:
    return value if convert is None or value is None else convert(value)


# A data set's transform may have given a value another type than the schema's.
def _convert_items(convert: Convert, value: Any) -> Any:
    return [_apply(convert, item) for item in value] if isinstance(value, list) else value


def _convert_fields(conversions: dict[str, Convert | None], nullable: tuple[str, ...] | None, value: Any) -> Any:
    """Nulls are left out, except under the keys `nullable`. If that is None, they all stay."""
    if not isinstance(value, dict):
        return value
    return {
        key: _apply(conversions.get(key), item)
        for key, item in value.items()
        if item is not None or nullable is None or key in nullable
    }


def _fractions(value: Any, path: FieldPath) -> Iterator[FieldPath]:
    if isinstance(value, float) and not value.is_integer():
        yield path
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _fractions(item, (*path, key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _fractions(item, path)
