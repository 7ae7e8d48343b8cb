"""What a row means: which of its columns hold the prompt, the label, the source and the id."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from async_rlhf.errors import DataError

MAX_ROW_CHARS = 16_000_000  # about four million tokens
MAX_DEPTH = 100
TOO_LARGE = f"the row has more than {MAX_ROW_CHARS:,} characters, which is the limit"

DEFAULT_INPUT_KEY = "input"
VERL_LABEL = "reward_model.ground_truth"
_USUAL_PROMPTS = ("prompt", "question", "problem", "instruction", "query", "messages", "context_messages", "text")
_USUAL_LABELS = ("answer", "label", "ground_truth", "solution", "target", "output", "response")
MISSING: Any = object()

Messages = list[dict[str, Any]]


class BadRow(DataError):
    """A row cannot be used. Unlike `detail`, `cause` never quotes it, so it may be logged for live traffic."""

    def __init__(self, cause: str, detail: str = "") -> None:
        super().__init__(f"{cause}. {detail}" if detail else cause)
        self.cause = cause


@dataclass(frozen=True, slots=True)
class Row:
    prompt: str | Messages
    label: Any
    columns: dict[str, Any]
    source: str
    id: str | int | None

    @property
    def empty(self) -> bool:
        if isinstance(self.prompt, str):
            return is_blank(self.prompt)
        return all(is_blank(message["content"]) for message in self.prompt)


class Columns:
    """Finds columns by name. An exact match wins; otherwise case, spaces and hyphens do not matter."""

    def __init__(self, input_key: str, label_key: str | None) -> None:
        self.input_key = input_key
        self.label_key = label_key
        self._input_keys = (input_key, "prompt") if input_key == DEFAULT_INPUT_KEY else (input_key,)
        self._last: tuple[tuple[Any, ...], dict[str, list[str]]] = ((), {})

    def read(self, value: Any, *, need_label: bool = True) -> Row:
        """Make sense of a string, a list of chat messages or a mapping."""
        columns = dict(value) if isinstance(value, Mapping) else {self.input_key: value}
        prompt = self.prompt_of(columns)
        if prompt is MISSING:
            raise self.missing_prompt(columns)
        label = self._get(columns, self.label_key or VERL_LABEL)
        if label is MISSING and self.label_key and need_label:
            raise _missing(self.label_key, "--data.label_key", _USUAL_LABELS, columns)
        source = _given(self._get(columns, "datasource")) or _given(self._get(columns, "data_source"))
        return Row(
            prompt=_as_prompt(prompt),
            label=_given(label),
            columns=columns,
            source=str(source or "").strip() or "default",
            id=_as_id(_given(self._get(columns, "id"))),
        )

    def prompt_of(self, columns: Mapping[Any, Any]) -> Any:
        """The value of the prompt's column, or MISSING."""
        for key in self._input_keys:
            if (value := self._get(columns, key)) is not MISSING:
                return value
        return MISSING

    def missing_prompt(self, names: Iterable[Any]) -> BadRow:
        return _missing(self.input_key, "--data.input_key", _USUAL_PROMPTS, names)

    def _get(self, columns: Mapping[Any, Any], key: str) -> Any:
        """A dotted key that is not itself a column reaches into nested mappings."""
        if key in columns:
            return columns[key]
        if names := self._spellings(columns).get(_fold(key)):
            if len(names) > 1:
                raise BadRow(f"several columns could be {key!r}", f"Rename one of {listed(names)}")
            return columns[names[0]]
        outer, dot, inner = key.partition(".")
        if dot and isinstance(nested := self._get(columns, outer), Mapping):
            return self._get(nested, inner)
        return MISSING

    def _spellings(self, columns: Mapping[Any, Any]) -> dict[str, list[str]]:
        names, spellings = self._last  # nearly every row has the columns of the one before
        if tuple(columns) != names:
            spellings = {}
            for name in columns:
                spellings.setdefault(_fold(str(name)), []).append(name)
            self._last = tuple(columns), spellings
        return spellings


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip().strip("\ufeff\u200b\0"))


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value and ("content" in value or "tool_calls" in value)


def quoted(text: Any, limit: int = 60) -> str:
    """A user's text for a message: short, and with control characters escaped."""
    text = str(text)
    return repr(text if len(text) <= limit else text[:limit] + "...")


def listed(names: Iterable[Any], limit: int = 20) -> str:
    names = list(names)
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(quoted, names[:limit])) + more


def _fold(name: str) -> str:
    name = name.lower() if name.isascii() else unicodedata.normalize("NFKC", name).replace("\ufeff", "").casefold()
    return name if name.isidentifier() else re.sub(r"[\s_-]+", "_", name.strip())


def _given(value: Any) -> Any:
    return None if value is MISSING else value


def _missing(key: str, flag: str, usual: Iterable[str], columns: Iterable[Any]) -> BadRow:
    names = [str(name) for name in columns]
    folded = {_fold(name): name for name in names[:1000] if len(name) < 100}
    close = difflib.get_close_matches(_fold(key), folded, n=1, cutoff=0.7) or [n for n in usual if n in folded]
    advice = f"Did you mean {flag} {quoted(folded[close[0]])}?" if close else f"Choose one with {flag}."
    return BadRow(f"there is no column {key!r}", f"The columns are {listed(names) or 'none'}. {advice}")


def _as_id(value: Any) -> str | int | None:
    if isinstance(value, Integral):
        return int(value)
    return None if is_blank(value) else str(value)


def _as_prompt(value: Any) -> str | Messages:
    if isinstance(value, str):
        _check_size(len(value))
        return value
    if value is None or (isinstance(value, float) and value != value):  # pandas writes NaN for an empty cell
        return ""
    if hasattr(value, "tolist"):  # and reads a list as an array
        value = value.tolist()
    if not isinstance(value, list | tuple):
        raise BadRow(f"the prompt is of type {type(value).__name__}, not text or a list of chat messages")
    messages = [_as_message(message) for message in value]
    _check_size(sum(len(message["content"]) for message in messages))
    return messages


def _as_message(message: Any) -> dict[str, Any]:
    if not is_message(message) or not isinstance(message["role"], str):
        raise BadRow("the prompt is a list, but not of chat messages, which each have a 'role' and a 'content'")
    content = message.get("content")
    if isinstance(content, list | tuple):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise BadRow("a message has a part that is not text, and images and audio are not supported")
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str | None):
        raise BadRow(f"a message's content is of type {type(content).__name__}, not text")
    # Parquet gives each message the fields of all, and templates take `tool_calls: None` for a tool call.
    fields = {key: value for key, value in message.items() if value is not None}
    return {**fields, "content": content or ""}


def _check_size(characters: int) -> None:
    if characters > MAX_ROW_CHARS:
        raise BadRow(TOO_LARGE)
