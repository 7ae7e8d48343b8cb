"""Renders a row's prompt and tokenises it, once."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from async_rlhf.config import Config
from async_rlhf.data.rows import BadRow, Columns, Row, quoted
from async_rlhf.data.template import split_template
from async_rlhf.errors import OptionsError
from async_rlhf.samples import Ints, Prompt

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class PromptEncoder:
    """All methods block, and may be called from any thread."""

    def __init__(self, config: Config, tokenizer: "PreTrainedTokenizerBase", max_prompt_tokens: int) -> None:
        if max_prompt_tokens < 1:
            raise OptionsError("No room is left for a prompt. Raise --data.max_len or lower --rollout.max_new_tokens.")
        if config.data.apply_chat_template and not tokenizer.chat_template:
            raise OptionsError(
                "--data.apply_chat_template is set, but the model's tokenizer has no chat template. "
                "Use an instruction-tuned model, or --data.input_template instead."
            )
        self.columns = Columns(config.data.input_key, config.data.label_key)
        self.max_tokens = max_prompt_tokens
        self.has_template = bool(config.data.input_template)
        self._tokenizer = tokenizer
        self._always_chat = config.data.apply_chat_template
        self._before, self._after = split_template(config.data.input_template or "{}")
        # Tokenising takes hundreds of bytes per character, so what is sure to be cut off is left out.
        self._max_chars = 100_000 + 100 * max_prompt_tokens

    def encode(self, row: Any, index: int) -> Prompt:
        """A string, a list of chat messages or a mapping as a prompt. It needs no label."""
        return self.encode_row(self.columns.read(row, need_label=False), index)[0]

    def encode_row(self, row: Row, index: int) -> tuple[Prompt, bool]:
        """The prompt, and whether it lost its beginning."""
        text = self.render(row)
        [(ids, cut)] = self.tokenize([row], [text])
        if not len(ids):
            raise BadRow("the prompt has no tokens")
        return Prompt(index, text, ids, row.label, row.columns, row.source, id=row.id), cut

    def is_chat(self, row: Row) -> bool:
        return self._always_chat or not isinstance(row.prompt, str)

    def render(self, row: Row) -> str:
        if row.empty:
            raise BadRow("the prompt is empty")
        text = self._render_chat(row) if self.is_chat(row) else f"{self._before}{row.prompt}{self._after}"
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRow(
                "the prompt holds half of a surrogate pair, as text that was cut inside an emoji does"
            ) from None
        return text

    def tokenize(self, rows: Sequence[Row], texts: Sequence[str]) -> list[tuple[Ints, bool]]:
        """The ids of each rendered row, and whether they lost their beginning."""
        start = self._start_ids
        batch = self._ids([text[-self._max_chars :] for text in texts], special=False)
        results = []
        for row, text, ids in zip(rows, texts, batch, strict=True):
            if ids and not self.is_chat(row) and ids[: len(start)] != start:
                ids = start + ids
            cut = len(ids) > self.max_tokens
            if cut:  # many models are lost without their BOS, so it stays
                kept = start if ids[: len(start)] == start and len(start) < self.max_tokens else []
                ids = kept + ids[len(kept) - self.max_tokens :]
            results.append((np.array(ids, dtype=np.int32), cut or len(text) > self._max_chars))
        return results

    @cached_property
    def _start_ids(self) -> list[int]:
        """What the tokenizer puts before a text. Its attributes do not tell, and it may also append an EOS."""
        [bare], [full] = self._ids(["a"], special=False), self._ids(["a"], special=True)
        return full[: full.index(bare[0])] if bare else []

    def _ids(self, texts: list[str], *, special: bool) -> list[list[int]]:
        # Asking for truncation or padding would change the tokenizer's state under the other threads that use it.
        return self._tokenizer(
            texts, add_special_tokens=special, return_attention_mask=False, return_token_type_ids=False, verbose=False
        )["input_ids"]

    def _render_chat(self, row: Row) -> str:
        if not self._tokenizer.chat_template:
            raise BadRow(
                "the prompt is a list of chat messages, but the model's tokenizer has no chat template",
                "Use an instruction-tuned model, or prompts of plain text.",
            )
        messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow("the model's chat template refuses the messages", f"It says {quoted(error, 200)}") from None
