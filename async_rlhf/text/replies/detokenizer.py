"""Decodes a reply as it grows. Text is given only once no later token can change it."""

import re
from collections import deque
from collections.abc import Sequence
from typing import Any

from async_rlhf.text.chat_template import special_tokens
from async_rlhf.text.decoding import BROKEN, CHARACTER_TOKENS, decode, decode_after, special_text

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class TokenKinds:
    """The tokens of a vocabulary that are not ordinary text. Blocking."""

    def __init__(self, tokenizer: Any) -> None:
        ids = tokenizer.get_vocab()
        self.size = max(ids.values()) + 1
        self.special = {ids[name]: special_text(tokenizer, ids[name]) for name in special_tokens(tokenizer)}
        self.special = {token: text for token, text in self.special.items() if text}
        # SentencePiece's byte fallback. One bad byte spoils all of a run of these, so a run is decoded when it ends.
        self.bytes = frozenset(token for name, token in ids.items() if _BYTE_TOKEN.fullmatch(name))


class Detokenizer:
    """Decodes one reply as it grows. It gives the text with its special tokens, and `visible` takes those out again.

    What is left is exactly `decode_after(..., special=False)`. There a character's bytes may lie on both sides of a
    special token, so the ordinary tokens are decoded alone, and the special ones are put back by position.
    """

    def __init__(self, tokenizer: Any, kinds: TokenKinds, prompt_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._kinds = kinds
        self._prompt = prompt_ids
        self._context: list[int] = []  # the reply's last decoded tokens
        self._pending: list[int] = []
        self._held = ""  # a last character that may be unfinished
        self._run: list[int] = []  # byte tokens after the pending ones
        self._run_measured = (0, 0)  # how many of them lie before the last special token, and their characters
        self._specials: deque[tuple[int, str]] = deque()  # each waits for this much ordinary text
        self._ordinary = 0  # characters given so far, without special tokens
        self._given = 0  # and with them
        self._hidden: deque[tuple[int, int]] = deque()  # the spans of the special tokens that were given
        self._read = 0

    def feed(self, token_ids: Sequence[int]) -> str:
        text = []
        for token in map(int, token_ids):
            if token in self._kinds.special:
                text.append(self._advance())
                self._specials.append((self._position(), self._kinds.special[token]))
            elif token in self._kinds.bytes:
                self._run.append(token)
            elif token < self._kinds.size:
                self._end_run()
                self._pending.append(token)
        return "".join([*text, self._advance()])

    def finish(self) -> str:
        self._end_run()
        return self._with_specials(self._undecided(), last=True)

    def visible(self, text: str) -> str:
        """The next part of the text that was given, without special tokens. Each part is passed once, in order."""
        offset, self._read = self._read, self._read + len(text)
        parts, position = [], 0
        while self._hidden and self._hidden[0][0] < self._read:
            start, end = self._hidden[0]
            parts.append(text[position : max(start - offset, 0)])
            position = end - offset
            if end > self._read:
                break
            self._hidden.popleft()
        return "".join([*parts, text[position:]])

    def _end_run(self) -> None:
        self._pending += self._run
        self._run, self._run_measured = [], (0, 0)

    def _position(self) -> int:
        """The length of the ordinary text so far."""
        tokens, length = self._run_measured
        if tokens < len(self._run):
            length += len(decode(self._tokenizer, self._run[tokens:], special=False))
            self._run_measured = (len(self._run), length)
        return self._ordinary + len(self._undecided()) + length

    def _undecided(self) -> str:
        """The ordinary text that has not been given, as it would be if the reply ended with the pending tokens."""
        if not self._pending:
            return self._held
        if not self._context:
            return decode_after(self._tokenizer, self._prompt, self._pending, special=False)
        known = len(decode(self._tokenizer, self._context, special=False)) - len(self._held)
        return decode(self._tokenizer, self._context + self._pending, special=False)[known:]

    def _advance(self) -> str:
        text = self._undecided()
        if not self._context and len(self._pending) < CHARACTER_TOKENS and text[-1:] in ("", BROKEN):
            return self._with_specials("")  # they may yet complete the prompt's last character
        self._context, self._pending = (self._context + self._pending)[-CHARACTER_TOKENS:], []
        self._held = BROKEN if text.endswith(BROKEN) else ""
        return self._with_specials(text.removesuffix(self._held))

    def _with_specials(self, text: str, *, last: bool = False) -> str:
        offset, self._ordinary = self._ordinary, self._ordinary + len(text)
        result, position = "", 0
        while self._specials and (last or self._specials[0][0] <= self._ordinary):
            due, special = self._specials.popleft()
            end = max(due - offset, position)
            result, position = result + text[position:end] + special, end
            self._hidden.append((self._given + len(result) - len(special), self._given + len(result)))
        result += text[position:]
        self._given += len(result)
        return result
