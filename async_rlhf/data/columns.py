"""What a row means: which of its columns hold the prompt, the label, the source and the id."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np

from async_rlhf.config import Config
from async_rlhf.data.chats import IMAGES_OFF, is_absent, object_in, parse_cell, read_chat
from async_rlhf.data.image_reader import source_of
from async_rlhf.data.rows import (
    MAX_DEPTH,
    MAX_ROW_CHARS,
    MISSING,
    TOO_LARGE,
    BadRow,
    Row,
    StoredRow,
    is_blank,
    is_message,
    is_turn,
    listed,
    quoted,
)
from async_rlhf.models.chat_template import text_of
from async_rlhf.types import Chat, Messages

DEFAULT_INPUT_KEY = "input"
DEFAULT_IMAGE_KEY = "images"
VERL_LABEL = "reward_model.ground_truth"
SHAREGPT_KEY = "conversations"
TEMPLATE_KEYS = ("tools", "chat_template_kwargs")
USUAL_PROMPTS = ("prompt", "question", "problem", "instruction", "query", "messages", "context_messages", "text")
USUAL_LABELS = ("answer", "label", "ground_truth", "solution", "target", "output", "response")
_NO_TEMPLATE = (
    "the prompt is plain text, so its tools and chat_template_kwargs are not used. Set --data.apply_chat_template."
)
_UNSEEN_IMAGES = f"the row has images, which the model never sees. {IMAGES_OFF}"
_LIST_OR_OBJECT = re.compile(r"""\s*(\{\s*["']|\[\s*(["'{\]]|null|None))""")
_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["'](\w+)["']\s*:""")


class Columns:
    """Finds columns by name. An exact match wins; otherwise case, spaces and hyphens do not matter."""

    def __init__(self, config: Config, input_key: str | None = None) -> None:
        """With an `input_key` of its own, rows have no label."""
        data = config.data
        self.label_key = None if input_key else data.label_key
        self.input_key = input_key = input_key or data.input_key
        self.takes_images = data.max_images_per_prompt > 0
        self._always_chat = data.apply_chat_template
        self._image_keys = (data.image_key, "image") if data.image_key == DEFAULT_IMAGE_KEY else (data.image_key,)
        self._input_keys: Sequence[str] = (input_key, "prompt") if input_key == DEFAULT_INPUT_KEY else (input_key,)
        self._chat_keys: Sequence[str] = self._input_keys
        self._last: tuple[tuple[Any, ...], dict[str, list[str]]] = ((), {})

    def read(self, value: Any, *, need_label: bool = True) -> Row:
        """Make sense of a string, a list of chat messages or a mapping."""
        if isinstance(value, StoredRow):
            columns, written = value.columns, value.as_written
        else:
            columns = written = dict(value) if isinstance(value, Mapping) else {self.input_key: value}
        prompt = self.prompt_of(written)
        if prompt is MISSING:
            raise self.missing_prompt(columns)
        label = self._get(columns, self.label_key or VERL_LABEL)
        if label is MISSING and self.label_key and "." in self.label_key:
            label = self._get({name: object_in(cell) for name, cell in columns.items()}, self.label_key)
        if label is MISSING and self.label_key and need_label:
            raise missing_column(self.label_key, "--data.label_key", USUAL_LABELS, columns)
        source = _given(self._get(columns, "datasource")) or _given(self._get(columns, "data_source"))
        prompt, chat, remarks = self._read_prompt(prompt, written)
        images, unseen = self._read_images(columns)
        return Row(
            prompt=prompt,
            label=_given(label),
            columns=columns,
            source=str(source or "").strip() or "default",
            id=_as_id(_given(self._get(columns, "id"))),
            chat=chat,
            remarks=(*remarks, *self._doubts(prompt, written), *unseen),
            images=images,
        )

    def prompt_of(self, columns: Mapping[Any, Any], *, sharegpt: bool = True) -> Any:
        """The value of the prompt's column, or MISSING. ShareGPT's column is the default key's last resort."""
        for key in self._input_keys:
            if (value := self._get(columns, key)) is not MISSING:
                return value
        if not sharegpt or self.input_key != DEFAULT_INPUT_KEY:
            return MISSING
        value = self._get(columns, SHAREGPT_KEY)
        first = value[0] if isinstance(value, list) and value else None
        wraps_rows = isinstance(first, dict) and not (is_turn(first) or is_message(first))
        return MISSING if wraps_rows else value

    def holds_chat(self, place: Sequence[str]) -> bool:
        """Whether the chat template may read a column, or the field of one that `place` leads to."""
        return _fold(".".join(place)) in map(_folded_key, (*self._chat_keys, SHAREGPT_KEY, *TEMPLATE_KEYS))

    def missing_prompt(self, names: Iterable[Any]) -> BadRow:
        return missing_column(self.input_key, "--data.input_key", USUAL_PROMPTS, names)

    def _read_prompt(self, value: Any, columns: Mapping[Any, Any]) -> tuple[str | Messages, Chat | None, Sequence[str]]:
        tools, arguments = (_given(self._get(columns, key)) for key in TEMPLATE_KEYS)
        sharegpt = self.prompt_of(columns, sharegpt=False) is MISSING
        prompt = "" if is_absent(value) else value
        if isinstance(prompt, str):
            self._check_size(len(prompt))
            if sharegpt or self.input_key == SHAREGPT_KEY:  # text in any other column may be about chats
                prompt = chat_in(prompt, sure=("role", "content", "from", "value"))
        is_text = isinstance(prompt, str)
        if is_text and not self._always_chat:
            return prompt, None, () if _is_empty(tools) and _is_empty(arguments) else (_NO_TEMPLATE,)
        messages = [{"role": "user", "content": prompt}] if is_text else prompt
        try:
            system = _given(self._get(columns, "system"))
            chat, remarks = read_chat(messages, tools, arguments, system, sharegpt, self.takes_images)
        except RecursionError:
            raise BadRow(f"the chat is nested more than {MAX_DEPTH} levels deep, which is the limit") from None
        self._check_size(sum(len(text_of(message.get("content"))) for message in chat.messages))
        return prompt if is_text else chat.messages, chat, remarks

    def _read_images(self, columns: Mapping[Any, Any]) -> tuple[Sequence[Any], Sequence[str]]:
        """The sources in the row's column of images, and remarks."""
        try:
            cells = next(filter(None, (_image_cells(self._get(columns, key)) for key in self._image_keys)), [])
        except BadRow:
            if self.takes_images:
                raise
            return (), (_UNSEEN_IMAGES,)
        if not self.takes_images:
            return (), (_UNSEEN_IMAGES,) if cells else ()
        sources = list(map(source_of, cells))
        for cell, source in zip(cells, sources, strict=True):
            if source is None and isinstance(cell, Mapping) and not all(map(_is_empty, cell.values())):
                raise BadRow("an image is an object without 'bytes', 'path' or 'url'")
        return [source for source in sources if source is not None], ()

    def _doubts(self, prompt: str | Messages, columns: Mapping[Any, Any]) -> Iterator[str]:
        """Signs that the policy is about to read something else than the row's author meant."""
        if isinstance(prompt, str) and not isinstance(chat_in(prompt, sure=()), str):
            yield "the prompt is text that holds chat messages, and is read as text. For a chat, store it as a list."
        if self.input_key == DEFAULT_INPUT_KEY and self._get(columns, DEFAULT_INPUT_KEY) is not MISSING:
            for name in ("instruction", "prompt"):
                if not _is_empty(_given(self._get(columns, name))):
                    yield f"the prompt is the column 'input', so the policy never sees {name!r}. See --data.input_key."

    @staticmethod
    def _check_size(characters: int) -> None:
        if characters > MAX_ROW_CHARS:
            raise BadRow(TOO_LARGE)

    def _get(self, columns: Mapping[Any, Any], key: str) -> Any:
        """A dotted key that is not itself a column reaches into nested mappings."""
        if key in columns:
            return columns[key]
        if names := self._spellings(columns).get(_folded_key(key)):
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


def _image_cells(cell: Any) -> list[Any]:
    """One image or a list of them, which a table holds as text. Rows of text alone often have a list of one null."""
    if cell is MISSING:
        return []
    if isinstance(cell, str) and _LIST_OR_OBJECT.match(cell):
        cell = parse_cell(re.sub(r"'\s+'", "', '", cell), "the list of images")  # NumPy prints no commas
    is_list = isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim in (1, 4))
    return [each for each in (cell if is_list else [cell]) if not (is_absent(each) or is_blank(each))]


def chat_in(text: str, sure: Sequence[str]) -> Any:
    """The messages in a text cell, or else the text. If its first key is one of `sure`, it must be valid."""
    if not (start := _OBJECTS.match(text)):
        return text
    if start[1] in sure:
        return parse_cell(text, "the prompt begins like a list of chat messages, but")
    with suppress(BadRow):
        items = parse_cell(text, "the prompt")
        if all(is_message(item) or is_turn(item) for item in items):
            return items
    return text


@functools.lru_cache(maxsize=64)
def _folded_key(key: str) -> str:
    return _fold(key)


def _fold(name: str) -> str:
    name = name.lower() if name.isascii() else unicodedata.normalize("NFKC", name).replace("\ufeff", "").casefold()
    return name if name.isidentifier() else re.sub(r"[\s_-]+", "_", name.strip())


def _given(value: Any) -> Any:
    return None if value is MISSING else value


def missing_column(key: str, flag: str, usual: Iterable[str], columns: Iterable[Any]) -> BadRow:
    names = [str(name) for name in columns]
    folded = {_fold(name): name for name in names[:1000] if len(name) < 100}
    close = difflib.get_close_matches(_fold(key), folded, n=1, cutoff=0.7) or [n for n in usual if n in folded]
    advice = f"Did you mean {flag} {quoted(folded[close[0]])}?" if close else f"Choose one with {flag}."
    return BadRow(f"there is no column {key!r}", f"The columns are {listed(names) or 'none'}. {advice}")


def _as_id(value: Any) -> str | int | None:
    if isinstance(value, Integral):
        return int(value)
    return None if is_blank(value) else str(value)


def _is_empty(value: Any) -> bool:
    return (
        is_absent(value) or is_blank(value) or (isinstance(value, str | list | dict) and value in ([], {}, "[]", "{}"))
    )
