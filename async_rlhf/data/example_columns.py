"""What a row of SFT, a reward model or DPO means: which columns hold its prompt and its responses."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from numbers import Real
from typing import Any

from async_rlhf.config import Config
from async_rlhf.data.chats import is_absent, read_whole_chat
from async_rlhf.data.columns import (
    DEFAULT_INPUT_KEY,
    SHAREGPT_KEY,
    TEMPLATE_KEYS,
    USUAL_LABELS,
    USUAL_PROMPTS,
    Columns,
    chat_in,
    missing_column,
)
from async_rlhf.data.rows import MAX_DEPTH, MISSING, BadRow, StoredRow, is_blank, is_message, is_turn, quoted
from async_rlhf.models.chat_template import IMAGE_MARK, images_in, text_of
from async_rlhf.types import Chat

_CHAT_KEYS = ("messages", SHAREGPT_KEY)
_OUTPUT_KEYS = ("completion", "output")
_BESIDE_A_PROMPT = ("system", "system_prompt", "instruction", "input", "context", "prompt")
_PROMPT_LIKE = (*USUAL_PROMPTS, "input", SHAREGPT_KEY)
SHORTEST_PROMPT = 20  # characters; texts that share fewer may do so by chance


@dataclass(frozen=True, slots=True)
class ExampleRow:
    """One response or a pair's two: either as texts, or as whole chats."""

    prompt: str | None = None  # that the texts follow; without one, they are whole
    texts: tuple[str, ...] = ()
    chats: tuple[Chat, ...] = ()
    start: int = 0  # the chats' first message that may be trained
    margin: float = 0.0
    remarks: Sequence[str] = ()
    images: Sequence[
        Any
    ] = ()  # the sources in its column; after `ExampleEncoder.with_images`, each `Image` of its texts

    @property
    def shares_a_prompt(self) -> bool:
        """Whether a pair's own texts or chats begin with one."""
        if self.chats:
            return any(message["role"] == "user" for message in self.chats[0].messages)
        return len({text[:SHORTEST_PROMPT] for text in self.texts}) == 1


class ExampleColumns(Columns):
    """File readers find a table's header, and a document's rows, by the column that `prompt_of` gives."""

    def __init__(self, config: Config) -> None:
        self._data, self._model, self._paired = config.data, config.model, config.paired
        super().__init__(config, self._data.chosen_key if self._paired else self._data.input_key)
        if not self._paired and self.input_key == DEFAULT_INPUT_KEY:
            self._input_keys = (self.input_key, "prompt", "messages", "instruction", "text")
        own = self._data.prompt_key or "prompt", self._data.rejected_key, self._data.output_key or "completion"
        self._chat_keys = (*self._input_keys, *own, "output")

    def missing_prompt(self, names: Iterable[Any]) -> BadRow:
        if self._paired:
            return missing_column(self.input_key, "--data.chosen_key", ("response_a", "preferred"), names)
        return super().missing_prompt(names)

    def read_example(self, value: Any) -> ExampleRow | None:
        """None if the prompt or a response is empty."""
        if isinstance(value, StoredRow):
            value = value.as_written
        columns = value if isinstance(value, Mapping) else {"text" if isinstance(value, str) else "messages": value}
        if not columns:
            return None
        if not isinstance(value, Mapping) and self._paired:
            raise BadRow("the row has no columns, and a pair needs 'chosen' and 'rejected'")
        given = self._pair_cells(columns) if self._paired else self._demonstration_cells(columns)
        cells = [_text_or_messages(cell) for cell in given if cell is not MISSING]
        images, unseen = self._read_images(columns)
        if images and given[0] is not MISSING and is_blank(cells[0]):  # an image is prompt enough
            cells[0] = IMAGE_MARK * len(images)
        if any(isinstance(cell, str | list) and (is_blank(cell) or not cell) for cell in cells):
            return None
        self._check_size(sum(len(cell) for cell in cells if isinstance(cell, str)))
        if not all(isinstance(cell, str) for cell in cells):  # a table holds chats as text
            cells = [chat_in(cell, sure=()) if isinstance(cell, str) else cell for cell in cells]
        prompt, responses = (None, cells) if given[0] is MISSING else (cells[0], cells[1:])
        row: ExampleRow | None
        try:
            if all(isinstance(cell, str) for cell in cells) and not (self._data.apply_chat_template and prompt):
                row = self._texts(prompt, responses, columns)
            elif not (row := self._chats(prompt, responses, columns)):
                return None
        except RecursionError:
            raise BadRow(f"the chat is nested more than {MAX_DEPTH} levels deep, which is the limit") from None
        if self._paired and prompt is None and not row.shares_a_prompt:
            if self._get(columns, "prompt") is not MISSING:  # it is null
                return None
            for name in self._unread(row, columns, _PROMPT_LIKE):
                raise BadRow("the pair has no prompt", f"Did you mean --data.prompt_key {name!r}?")
        watched = _BESIDE_A_PROMPT + (USUAL_LABELS if row.texts and prompt is None and not self._paired else ())
        unread = [f"the model never sees the column {name!r}." for name in self._unread(row, columns, watched)]
        margin = self._margin(columns) if self._model.margin_loss_enable else 0.0
        return replace(row, margin=margin, remarks=[*row.remarks, *unread, *unseen], images=images)

    def _pair_cells(self, columns: Mapping[Any, Any]) -> tuple[Any, Any, Any]:
        data = self._data
        if (chosen := self._get(columns, data.chosen_key)) is MISSING:
            raise self.missing_prompt(columns)
        if (rejected := self._get(columns, data.rejected_key)) is MISSING:
            raise missing_column(data.rejected_key, "--data.rejected_key", ("response_b",), columns)
        prompt = self._get(columns, data.prompt_key or "prompt")
        if prompt is MISSING and data.prompt_key:
            raise missing_column(data.prompt_key, "--data.prompt_key", USUAL_PROMPTS, columns)
        return MISSING if is_absent(prompt) and not data.prompt_key else prompt, chosen, rejected

    def _demonstration_cells(self, columns: Mapping[Any, Any]) -> tuple[Any, Any]:
        """Without a response, the prompt's column holds all of the text or the chat."""
        key, named = self._data.output_key, self.input_key != DEFAULT_INPUT_KEY
        bare = len(columns) == 1 and next(iter(columns)) in ("text", "messages")
        prompt = self._first(columns, ("text", "messages")) if bare else self.prompt_of(columns)
        if prompt is MISSING:
            raise self.missing_prompt(columns)
        if key:
            if (response := self._get(columns, key)) is MISSING:
                raise missing_column(key, "--data.output_key", USUAL_LABELS, columns)
            return prompt, response

        chat = prompt if named else self._first(columns, _CHAT_KEYS)
        chat = chat_in(chat, sure=()) if isinstance(chat, str) else chat
        if _ends_with_a_reply(chat):
            return MISSING, chat
        instruction, more = self._get(columns, "instruction"), self._get(columns, DEFAULT_INPUT_KEY)
        if not named and isinstance(instruction, str) and prompt is more:  # Alpaca's two parts
            prompt = instruction if is_absent(more) or is_blank(more) else f"{instruction}\n\n{more}"
        in_text = self.input_key == "text" if named else self._first(columns, self._input_keys[:-1]) is MISSING
        is_whole = isinstance(prompt, str) and (in_text or (named and self._model.pretrain_mode_enable))
        if not is_whole and (response := self._first(columns, _OUTPUT_KEYS)) is not MISSING:
            return prompt, response
        if isinstance(chat, list):
            return MISSING, chat
        if is_whole or self._model.pretrain_mode_enable or is_blank(prompt) or not isinstance(prompt, str):
            return MISSING, prompt
        error = missing_column("completion", "--data.output_key", USUAL_LABELS, columns)
        raise BadRow(error.cause, f"{error.detail} Plain text needs --model.pretrain_mode_enable.")

    def _first(self, columns: Mapping[Any, Any], keys: Iterable[str]) -> Any:
        return next((cell for key in keys if (cell := self._get(columns, key)) is not MISSING), MISSING)

    def _unread(self, row: ExampleRow, columns: Mapping[Any, Any], names: Iterable[str]) -> Iterator[str]:
        """Those of these columns whose content is in none of the row's texts."""
        messages = [text_of(message.get("content")) for chat in row.chats for message in chat.messages]
        for name in names:
            cell = self._get(columns, name)
            if isinstance(cell, list) and cell and isinstance(cell[0], Mapping):  # a chat goes by its first message
                cell = cell[0].get("content", cell[0].get("value"))
            if isinstance(cell, str) and not any(cell.strip() in t for t in (row.prompt or "", *row.texts, *messages)):
                yield name

    def _texts(self, prompt: str | None, texts: Sequence[str], columns: Mapping[Any, Any]) -> ExampleRow:
        remarks = list(self._text_doubts(prompt, texts, columns))
        if self._model.pretrain_mode_enable:
            return ExampleRow(None, ((prompt or "") + texts[0],), remarks=remarks)
        return ExampleRow(prompt, tuple(texts), remarks=remarks)

    def _text_doubts(self, prompt: str | None, texts: Sequence[str], columns: Mapping[Any, Any]) -> Iterator[str]:
        if not isinstance(chat_in(prompt or texts[0], sure=()), str):
            yield "the text holds chat messages, and is read as text. For a chat, store it as a list."
        if not all(is_absent(cell) or cell is MISSING or is_blank(cell) for cell in self._template_cells(columns)):
            yield "the row is plain text, so its tools and chat_template_kwargs are not used."
        if prompt is None and self._data.apply_chat_template:
            yield "the row is a whole text without a prompt, so --data.apply_chat_template is not used."
        if prompt is not None and len(prompt) > SHORTEST_PROMPT and all(text.startswith(prompt) for text in texts):
            yield "the response begins with its prompt, which the model therefore reads twice."

    def _template_cells(self, columns: Mapping[Any, Any]) -> list[Any]:
        return [self._get(columns, key) for key in TEMPLATE_KEYS]

    def _chats(self, prompt: Any, responses: Sequence[Any], columns: Mapping[Any, Any]) -> ExampleRow | None:
        if self._model.pretrain_mode_enable:
            raise BadRow("the row is a chat, and --model.pretrain_mode_enable is for plain text", "Leave that out.")
        tools, arguments, system = (
            None if cell is MISSING else cell for cell in (*self._template_cells(columns), self._get(columns, "system"))
        )
        remarks: dict[str, None] = {}

        def read(cell: Any, role: str, system: Any = None) -> Chat:
            messages = [{"role": role, "content": cell}] if isinstance(cell, str) else cell
            chat, said = read_whole_chat(messages, tools, arguments, system, self.takes_images)
            remarks.update(dict.fromkeys(said))
            return chat

        asked = [] if prompt is None else read(prompt, "user").messages
        chats, start = [], 0
        for response in responses:
            if isinstance(response, str) and prompt is None:
                raise BadRow("one of the pair is a chat, and the other is text")
            own = read(response, "assistant")
            answer = own.messages
            # UltraFeedback's chats are whole, and have their prompt in a column of text beside them.
            has_prompt = isinstance(prompt, str) and any(message["role"] == "user" for message in answer[:2])
            before = [] if has_prompt or answer[: len(asked)] == asked else asked
            if before and before[-1]["role"] == "assistant":
                remarks["the prompt ends with the assistant's reply, so the model sees that answer."] = None
            chat = replace(read(before + answer, "user", system), tools=own.tools)
            self._check_size(sum(len(text_of(message.get("content"))) for message in chat.messages))
            if not chat.messages or (self._paired and is_empty_message(chat.messages[-1])):
                return None
            start = len(chat.messages) - (len(answer) if before else 1)
            chats.append(chat)
        if self._paired:
            together = zip(*(chat.messages for chat in chats), strict=False)
            start = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], together))
        elif self._data.multiturn:
            start = 0
        elif prompt is None and any(message["role"] == "assistant" for message in chats[0].messages[:start]):
            remarks["only the assistant's last turn is trained. --data.multiturn trains them all."] = None
        return ExampleRow(chats=tuple(chats), start=start, remarks=list(remarks))

    def _margin(self, columns: Mapping[Any, Any]) -> float:
        if (cell := self._get(columns, "margin")) is MISSING:
            raise BadRow("there is no column 'margin'", "Add one, or leave out --model.margin_loss_enable.")
        try:
            if math.isfinite(margin := 0.0 if is_absent(cell) or is_blank(cell) else float(cell)):
                return margin
        except (TypeError, ValueError, OverflowError):
            pass
        raise BadRow("the margin is not a finite number", f"It is {quoted(cell)}. Write it like 0.5.")


def is_empty_message(message: Mapping[str, Any]) -> bool:
    return is_blank(text_of(message.get("content"))) and not (message.get("tool_calls") or images_in([dict(message)]))


def _ends_with_a_reply(cell: Any) -> bool:
    last = cell[-1] if isinstance(cell, list) and cell else None
    return isinstance(last, Mapping) and last.get("role", last.get("from")) in ("assistant", "gpt")


def _text_or_messages(cell: Any) -> Any:
    if is_absent(cell):
        return ""
    if isinstance(cell, Real) and not isinstance(cell, bool):  # an answer such as 42
        return str(cell)
    is_one_message = (is_message(cell) and isinstance(cell["role"], str)) or (
        is_turn(cell) and isinstance(cell["from"], str)
    )
    return [cell] if is_one_message else cell
