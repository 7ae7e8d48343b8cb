"""What a row of SFT, a reward model or DPO means: which columns hold its prompt and its responses."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from numbers import Real
from typing import Any

from async_rlhf.config import Config
from async_rlhf.data.chats import is_absent, read_chat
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
from async_rlhf.models.chat_template import text_of
from async_rlhf.types import Chat

_CHAT_KEYS = ("messages", SHAREGPT_KEY)
_OUTPUT_KEYS = ("completion", "output")


@dataclass(frozen=True, slots=True)
class ExampleRow:
    """One response or a pair's two: either as texts, or as whole chats."""

    prompt: str | None = None  # that the texts follow; without one, they are whole
    texts: tuple[str, ...] = ()
    chats: tuple[Chat, ...] = ()
    start: int = 0  # the chats' first message that may be trained
    margin: float = 0.0
    remarks: Sequence[str] = ()


class ExampleColumns(Columns):
    """File readers find a table's header, and a document's rows, by the column that `prompt_of` gives."""

    def __init__(self, config: Config) -> None:
        self._data, self._model, self._paired = config.data, config.model, config.paired
        super().__init__(self._data.chosen_key if self._paired else self._data.input_key, None)
        if not self._paired and self.input_key == DEFAULT_INPUT_KEY:
            self._input_keys = (self.input_key, "prompt", "messages", "text")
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
        prompt, *responses = self._pair_cells(columns) if self._paired else self._demonstration_cells(columns)
        cells = [_text_or_messages(cell) for cell in (prompt, *responses) if cell is not MISSING]
        if any(isinstance(cell, str | list) and (is_blank(cell) or not cell) for cell in cells):
            return None
        self._check_size(sum(len(cell) for cell in cells if isinstance(cell, str)))
        if not all(isinstance(cell, str) for cell in cells):  # a table holds chats as text
            cells = [chat_in(cell, sure=()) if isinstance(cell, str) else cell for cell in cells]
        prompt, responses = (None, cells) if prompt is MISSING else (cells[0], cells[1:])
        row: ExampleRow | None
        try:
            if all(isinstance(cell, str) for cell in cells) and not (self._data.apply_chat_template and prompt):
                row = self._texts(prompt, responses, columns)
            elif not (row := self._chats(prompt, responses, columns)):
                return None
        except RecursionError:
            raise BadRow(f"the chat is nested more than {MAX_DEPTH} levels deep, which is the limit") from None
        return replace(row, margin=self._margin(columns)) if self._model.margin_loss_enable else row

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
        response = self._first(columns, [key] if key else _OUTPUT_KEYS)
        if response is not MISSING:
            return prompt, response
        if not key:
            if not named and (chat := self._first(columns, _CHAT_KEYS)) is not MISSING:
                prompt = chat_in(chat, sure=("role", "content", "from", "value")) if isinstance(chat, str) else chat
            is_text = prompt is self._get(columns, "text") or self._model.pretrain_mode_enable
            if is_text or is_absent(prompt) or is_blank(prompt) or not isinstance(prompt, str):
                return MISSING, prompt
        error = missing_column(key or "completion", "--data.output_key", USUAL_LABELS, columns)
        raise error if key else BadRow(error.cause, f"{error.detail} Plain text needs --model.pretrain_mode_enable.")

    def _first(self, columns: Mapping[Any, Any], keys: Iterable[str]) -> Any:
        return next((cell for key in keys if (cell := self._get(columns, key)) is not MISSING), MISSING)

    def _texts(self, prompt: str | None, texts: Sequence[str], columns: Mapping[Any, Any]) -> ExampleRow:
        remarks = [*self._doubts(prompt or texts[0], columns), *self._text_doubts(prompt, texts, columns)]
        if self._model.pretrain_mode_enable:
            return ExampleRow(None, ((prompt or "") + texts[0],), remarks=remarks)
        return ExampleRow(prompt, tuple(texts), remarks=remarks)

    def _text_doubts(self, prompt: str | None, texts: Sequence[str], columns: Mapping[Any, Any]) -> Iterator[str]:
        if not all(is_absent(cell) or cell is MISSING or is_blank(cell) for cell in self._template_cells(columns)):
            yield "the row is plain text, so its tools and chat_template_kwargs are not used."
        if prompt is None and self._data.apply_chat_template:
            yield "the row is a whole text without a prompt, so --data.apply_chat_template is not used."
        if prompt is not None and len(prompt) > 20 and all(text.startswith(prompt) for text in texts):
            yield "the response begins with its prompt, which the model therefore reads twice."
        if prompt is None and self._paired:
            for name in USUAL_PROMPTS:
                if isinstance(cell := self._get(columns, name), str) and cell.strip() not in texts[0]:
                    yield f"the pair has no prompt, and the model never sees {name!r}. See --data.prompt_key."

    def _template_cells(self, columns: Mapping[Any, Any]) -> list[Any]:
        return [self._get(columns, key) for key in TEMPLATE_KEYS]

    def _chats(self, prompt: Any, responses: Sequence[Any], columns: Mapping[Any, Any]) -> ExampleRow | None:
        if self._model.pretrain_mode_enable:
            raise BadRow("the row is a chat, and --model.pretrain_mode_enable is for plain text", "Leave that out.")
        tools, arguments, system = (
            None if cell is MISSING else cell for cell in (*self._template_cells(columns), self._get(columns, "system"))
        )
        remarks: dict[str, None] = {}

        def read(cell: Any, role: str, system: Any) -> Chat:
            messages = [{"role": role, "content": cell}] if isinstance(cell, str) else cell
            chat, own = read_chat(messages, tools, arguments, system, sharegpt=False, whole=True)
            remarks.update(dict.fromkeys(own))
            return chat

        chats, start = [], 0
        for response in responses:
            if isinstance(response, str) and prompt is None:
                raise BadRow("one of the pair is a chat, and the other is text")
            chat = read(response, "assistant", None)
            if prompt is None or (chat.messages and chat.messages[0]["role"] in ("system", "user")):
                chat = read(response, "assistant", system)  # it is whole, as UltraFeedback's are beside their prompt
                start = len(chat.messages) - 1
            else:
                before = read(prompt, "user", system)
                chat, start = replace(before, messages=before.messages + chat.messages), len(before.messages)
            self._check_size(sum(len(text_of(message.get("content"))) for message in chat.messages))
            if not chat.messages or (self._paired and is_empty_message(chat.messages[-1])):
                return None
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
    return is_blank(text_of(message.get("content"))) and not message.get("tool_calls")


def _text_or_messages(cell: Any) -> Any:
    if is_absent(cell):
        return ""
    if isinstance(cell, Real) and not isinstance(cell, bool):  # an answer such as 42
        return str(cell)
    is_one_message = (is_message(cell) and isinstance(cell["role"], str)) or (
        is_turn(cell) and isinstance(cell["from"], str)
    )
    return [cell] if is_one_message else cell
