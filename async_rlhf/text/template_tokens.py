"""The added tokens that a chat template writes, and those with which it ends an assistant's turn.

They are read off renderings of a few short chats, so any template will do.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from async_rlhf.text.chat_template import ChatTemplate, RefusedChat
from async_rlhf.types import Chat

# Each stands in for some content, to find its position in a rendering.
_ASKED, _THOUGHT, _ANSWER, _CALL, _OTHER_CALL, _NEXT = (f"mark{number}mark" for number in range(6))
_TAG = re.compile(r"<.+>|\[.+\]")

_QUESTION = {"role": "user", "content": _ASKED}
_REPLY = {"role": "assistant", "content": _ANSWER}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "f", "parameters": _PARAMETERS}}]


@dataclass(frozen=True, slots=True)
class TemplateTokens:
    """The ids of the added tokens that a chat template writes. All are empty for a tokenizer without a template."""

    used: frozenset[int] = frozenset()  # anywhere in a chat of text
    written: frozenset[int] = frozenset()  # by the assistant: around its thoughts and calls, and to end its turn
    ends: frozenset[int] = frozenset()  # after an answer, and after tool calls
    asked: frozenset[int] = frozenset()  # up to the first reply: they open and close the turns of each role


def template_tokens(tokenizer: Any, text: str | None = None) -> TemplateTokens:
    """Find the template's tokens. `text` is Jinja, in place of the tokenizer's. Blocking."""
    if not (text or tokenizer.chat_template):
        return TemplateTokens()
    probe = _Probe(tokenizer, text)
    probe.render([{"role": "system", "content": "s"}, _QUESTION], prompt=True)
    prompt = probe.render([_QUESTION], prompt=True)
    opening, asked = probe.between(prompt, _ASKED), frozenset(probe.seen)
    # Some templates open the next reply whether or not that is asked for.
    unasked = {*opening} - {*opening[:1]} if probe.render([_QUESTION]) == prompt else set()
    thinking = probe.render([_QUESTION, {**_REPLY, "reasoning_content": _THOUGHT, "thinking": _THOUGHT}])
    calling = probe.render([_QUESTION, _calls(_CALL, _OTHER_CALL)])
    # The turn goes on after these, as after gpt-oss's <|end|> and GLM's </tool_call>.
    inner = {*probe.between(thinking, _THOUGHT, _ANSWER), *probe.between(calling, _CALL, _OTHER_CALL)}

    def end_of(reply: dict[str, Any], mark: str, following: dict[str, Any], known: set[int]) -> set[int]:
        last, earlier = (
            [token for token in tokens if token not in inner]
            for tokens in (
                probe.between(probe.render([_QUESTION, reply]), mark),
                probe.between(probe.render([_QUESTION, reply, following], prompt=True), mark, _NEXT),
            )
        )
        closing = [token for token in last if token not in unasked]
        if not closing:  # so the next role's token ends the turn
            return {*earlier[:1]} - {*opening}
        # What follows the shared tokens ends the whole text, as in Phi-3.
        return known.intersection(closing) or {(commonprefix([closing, earlier]) or closing)[-1]}  # noqa: RUF071

    result = {"role": "tool", "tool_call_id": "call00000", "name": _CALL, "content": _NEXT}
    ends = end_of(_REPLY, _ANSWER, {"role": "user", "content": _NEXT}, set())
    ends |= end_of(_calls(_CALL), _CALL, result, ends)
    openers = {*probe.between(thinking, _ASKED, _THOUGHT), *probe.between(calling, _ASKED, _CALL)} - {*opening}
    return TemplateTokens(frozenset(probe.seen), frozenset(ends | inner | openers), frozenset(ends), asked)


def _calls(*names: str) -> dict[str, Any]:
    calls = [
        {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": {"x": "y"}}}
        for number, name in enumerate(names)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


class _Probe:
    """Renders chats, and finds the added tokens in them."""

    def __init__(self, tokenizer: Any, text: str | None) -> None:
        self.seen: set[int] = set()
        self._template = ChatTemplate(tokenizer, text=text)
        # Tokenizers also add white space and common words, which are text like any other.
        self._ids = {
            token.content: index
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.content.strip() and (token.special or _TAG.fullmatch(token.content.strip()))
        }

    def render(self, messages: list[dict[str, Any]], *, prompt: bool = False) -> str:
        """The text, or "" if the template refuses such a chat."""
        tools = _TOOLS if any("tool_calls" in message for message in messages) else None
        with suppress(RefusedChat):
            text = self._template.render(Chat(messages, tools=tools), prompt=prompt)
            self.seen.update(self._tokens(text))
            return text
        return ""

    def between(self, text: str, start: str, end: str | None = None) -> Sequence[int]:
        """The tokens from one mark to another, or to the end. There are none if a mark is missing."""
        rest = text.partition(start)[2]
        if end is None:
            return self._tokens(rest)
        part, found, _ = rest.partition(end)
        return self._tokens(part) if found else []

    def _tokens(self, text: str) -> list[int]:
        present = sorted((token for token in self._ids if token in text), key=len, reverse=True)
        return [self._ids[token] for token in re.findall("|".join(map(re.escape, present)), text)] if present else []
