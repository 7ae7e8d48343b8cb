"""Keeps the text of a message from being read as control tokens, such as a chat template's turn marks.

A tokenizer finds those anywhere in a text. So each one that a message spells gets a `BREAK` inside, before the template
sees it, and the rendering is tokenised in pieces between the breaks. A break lies at the end of a word, where
tokenizers split anyway, so the pieces get the tokens that any such text has.
"""

import re
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise
from typing import Any

# Digits pass through JSON, repr, trim and changes of case, and no caller can guess these. It never leaves its process.
BREAK = str(10**13 + secrets.randbelow(9 * 10**13))
_WORD_END = re.compile(r"(?<=[^\W\d_])(?=[^\w\s]|[\d_])")


class Unbreakable(ValueError):
    """The error for a text that holds a control token of one character, which no break can split."""


def unescaped(text: str) -> str:
    return text.replace(BREAK, "")


class Escaper:
    """Puts a break into each spelling of some tokens in a text."""

    def __init__(
        self, tokens: Collection[str], normalise: Callable[[str], str] | None = None, removed: Sequence[str] = ()
    ) -> None:
        """`normalise` is what the tokenizer does to a text before it looks for them. A template takes out `removed`."""
        self._cuts = {token: found.start() if (found := _WORD_END.search(token)) else 1 for token in tokens}
        self._spelling = _any_of(tokens)
        self._normalise, self._removed = normalise, removed
        self._normalised = _any_of({normalise(token).lstrip("▁ ") for token in tokens}) if normalise else self._spelling

    def text(self, text: str) -> str:
        cuts, start = {0, len(text)}, 0
        while found := self._spelling.search(text, start):  # spellings may overlap
            if len(found[0]) == 1:
                raise Unbreakable(f"a message holds {found[0]!r}, which the model's tokenizer cannot write as text")
            cuts.add(found.start() + self._cuts[found[0]])
            start = found.start() + 1
        pieces = [text[begin:end] for begin, end in pairwise(sorted(cuts))]
        if self._normalise or self._removed:
            pieces = [_WORD_END.sub(BREAK, piece) if self._becomes_a_token(piece) else piece for piece in pieces]
        return BREAK.join(pieces)

    def _becomes_a_token(self, text: str) -> bool:
        """Whether the text turns into a token later, as with wide or capital letters, or with `/think` inside."""
        for each in self._removed:
            text = text.replace(each, "")
        return bool(self._normalised.search(self._normalise(text) if self._normalise else text))

    def value(self, value: Any) -> Any:
        """Escape each text in a JSON-like value, and its keys."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, Mapping):
            return {self.value(key): self.value(item) for key, item in value.items()}
        return list(map(self.value, value)) if isinstance(value, list | tuple) else value

    def message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Escape a message.

        A template joins the parts of its content, maybe trimmed, so a spelling may lie across them.
        """
        escaped = self.value(message)
        if isinstance(escaped.get("content"), list):
            parts = [part for part in escaped["content"] if "text" in part]
            joins = ("".join(form(part["text"]) for part in parts) for form in (str, str.strip))
            if any(self.text(joined) != joined for joined in joins):
                for part in parts[:-1]:
                    part["text"] += BREAK
        return escaped


@dataclass(frozen=True, slots=True)
class ChatEscaper:
    """The escapers for the parts of a chat, which keep them text."""

    given: Escaper  # for all but the assistant's messages
    replied: Escaper  # it spares the tokens that belong in a reply, such as those around a thought
    own_arguments: Mapping[str, Any] = field(default_factory=dict)  # the run's, which count as a part of the template

    def messages(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [(self.replied if each["role"] == "assistant" else self.given).message(each) for each in messages]

    def arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        own = self.own_arguments
        return {name: item if own.get(name) == item else self.given.value(item) for name, item in arguments.items()}


class Unescaped:
    """A text without its breaks. It maps positions between that and the text with them."""

    def __init__(self, escaped: str) -> None:
        pieces = escaped.split(BREAK)
        self.text = "".join(pieces)
        self._breaks = list(accumulate(map(len, pieces[:-1])))
        self._ends = [position + number * len(BREAK) for number, position in enumerate(self._breaks, 1)]

    def own_position(self, escaped_position: int) -> int:
        return escaped_position - len(BREAK) * bisect_right(self._ends, escaped_position)

    def escaped_position(self, position: int) -> int:
        return position + len(BREAK) * bisect_left(self._breaks, position)


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    """Finds the shortest token at a position. It is a tree of their letters, since a vocabulary may have thousands."""

    def tree(words: list[str]) -> str:
        if not words[0]:
            return ""
        groups = groupby(words, key=lambda word: word[0])
        branches = [re.escape(first) + tree([word[1:] for word in group]) for first, group in groups]
        return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"

    words = sorted(filter(None, tokens))
    return re.compile(tree(words) if words else "(?!)")
