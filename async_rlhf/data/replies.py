"""The text that a model has to generate to give a written reply: what its template puts after the prompt."""

import re
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from async_rlhf.data.lookup import holds
from async_rlhf.data.rows import BadRow
from async_rlhf.data.showing import ANOTHER_TEMPLATE, QUESTION, WORDS, refusal
from async_rlhf.errors import OptionsError
from async_rlhf.text.chat_template import (
    MARK,
    THOUGHT_KEYS,
    ChatTemplate,
    RefusedChat,
    names_shown,
    text_of,
    thought_of,
)
from async_rlhf.text.decoding import decode
from async_rlhf.types import Chat

_PIECE = re.compile(r"<[^<>\s]*>|.", re.DOTALL)  # a tag, or else a character
_THINK_TAG = re.compile("</?think>")


class ReplyWriter:
    """Finds a reply's text in a template's rendering, from the end of its prompt to the token that ends the turn."""

    def __init__(self, tokenizer: Any, template: ChatTemplate, stop_ids: Iterable[int]) -> None:
        self._template = template
        stops = [text for token in sorted(stop_ids) if (text := decode(tokenizer, [token], special=True).strip())]
        if not stops:
            raise OptionsError("The model has no end token, so it cannot learn to stop. Set its tokenizer's eos_token.")
        self._end = tokenizer.eos_token or stops[0]
        self._stops = tuple(stops)
        self._stop = re.compile("|".join(map(re.escape, stops)))
        self._endings: dict[tuple[str, bool], tuple[str, str]] = {}  # by the next role, and whether a call is before it

    def closed(self, text: str) -> str:
        """The text with an end token. As in OpenRLHF, one that is added follows a space."""
        text = text.rstrip("\n")
        return text if text.endswith(self._stops) else f"{text} {self._end}"

    def reply(self, whole: Chat, index: int, prompt: str) -> str:
        """The message at `index`, as it follows `prompt`, which is the chat before it rendered for generation."""
        chat = replace(whole, messages=whole.messages[: index + 1])
        message, text = chat.messages[-1], self._render(chat)
        content, thought = text_of(message.get("content")), thought_of(message)
        reply = self._after(prompt, text, chat)
        # Generation ends at the template's first end token. The message itself may spell some out.
        spelt = len(self._stop.findall(content + thought + str(message.get("tool_calls", ""))))
        ends = [match.end() for match in self._stop.finditer(reply)][spelt:]
        reply = reply[: ends[0]] if ends else reply
        if not names_shown(message.get("tool_calls", ()), reply):
            raise _left_out("tool calls", index)
        reply = _with_one_thought(prompt, reply, is_apart=not text.startswith(prompt))
        if not holds([reply], thought):
            raise _left_out("a reply's thought", index)
        if not all(holds([reply], part) for part in _THINK_TAG.split(content)):
            raise _left_out(WORDS if message.get("tool_calls") else "a part of a reply", index)
        return reply if ends else self._ended(chat, whole.messages[index + 1 : index + 2], reply)

    def _after(self, prompt: str, text: str, chat: Chat) -> str:
        """What the chat's rendering, `text`, has in place of the prompt's continuation."""
        *history, message = chat.messages
        content = text_of(message.get("content"))
        if text.startswith(prompt) and holds([text[len(prompt) :]], content):
            return text[len(prompt) :]
        if not (thought_of(message) or _THINK_TAG.search(content + prompt[-64:])):
            with suppress(BadRow):  # the prompt may have opened a thought, which then has to be closed
                marked = self._render(replace(chat, messages=[*history, message | dict.fromkeys(THOUGHT_KEYS, MARK)]))
                if marked.startswith(prompt + MARK):
                    return marked[len(prompt) :].replace(MARK, "")
        turn = _shared(prompt, self._render(replace(chat, messages=history)))
        if _shared(prompt, text) < turn and history != [QUESTION]:
            # The reply has changed how the history is written, as in gpt-oss. So see it after one that stays.
            short = replace(chat, messages=[QUESTION, message])
            with suppress(RefusedChat, BadRow):
                return self._after(
                    self._template.render(replace(chat, messages=[QUESTION])), self._render(short), short
                )
        return self._reply_apart(chat, prompt, text, turn)

    def _ended(self, chat: Chat, following: list[dict[str, Any]], reply: str) -> str:
        """A reply whose template writes no end token after it. GLM's ends with the token of the role that follows."""
        if reply.rstrip("\n").endswith(self._stops):
            return self.closed(reply)
        last = chat.messages[-1]
        role = following[0]["role"] if following else "tool" if last.get("tool_calls") else "user"
        if (key := (role, "tool_calls" in last)) not in self._endings:
            self._endings[key] = self._ending(chat, role)
        closing, end = self._endings[key]
        return reply + end if end else self.closed(reply.removesuffix(closing))

    def _ending(self, chat: Chat, role: str) -> tuple[str, str]:
        """The text that closes a reply, and the end token before a message of that role, if there is one."""
        reply: dict[str, Any] = {"role": "assistant", "content": MARK}
        closing = self._render(replace(chat, messages=[QUESTION, reply])).partition(MARK)[2]
        reply |= {"tool_calls": chat.messages[-1]["tool_calls"]} if "tool_calls" in chat.messages[-1] else {}
        with suppress(BadRow):
            text = self._render(replace(chat, messages=[QUESTION, reply, {"role": role, "content": MARK}]))
            if text.count(MARK) == 2 and (stop := self._stop.search(text.split(MARK)[1])):
                return closing, stop[0]
        return closing, ""

    def _reply_apart(self, chat: Chat, prompt: str, text: str, turn: int) -> str:
        """The reply, if the template opens a thought only in the prompt, drops thoughts or moves the system's text."""
        parting, content = _shared(prompt, text), text_of(chat.messages[-1].get("content"))
        marked = self._render(replace(chat, messages=[*chat.messages[:-1], {"role": "assistant", "content": MARK}]))
        head, found, closing = marked.partition(MARK)
        if not found:
            raise BadRow("the model's chat template leaves out the assistant's reply")
        if parting < turn:  # the history itself is written in another way
            turn = parting = _shared(head, text)
        is_shown = holds([text[turn:]], content) or chat.messages[-1].get("tool_calls")
        reply = text[parting:] if is_shown else content + closing
        opened = _PIECE.match(reply.lstrip())
        if opened and len(opened[0]) > 1 and prompt.rstrip().endswith(opened[0]):
            return reply.lstrip().removeprefix(opened[0]).lstrip("\n" * prompt.endswith("\n"))
        return reply

    def _render(self, chat: Chat) -> str:
        try:
            return self._template.render(chat, prompt=False)
        except RefusedChat as error:
            raise refusal(error) from None


def shared_length(a: str, b: str) -> int:
    """The length of the beginning that two texts share."""
    return bisect_left(range(1, min(len(a), len(b)) + 1), True, key=lambda length: a[:length] != b[:length])


def _with_one_thought(prompt: str, reply: str, *, is_apart: bool) -> str:
    """The reply, made to close a thought that the prompt opens. It cannot have one that the prompt has closed."""
    end = prompt[-64:].rstrip()
    if end.endswith("<think>") and "</think>" not in reply:
        return ("\n</think>\n\n" if prompt.endswith("\n") else "</think>") + reply
    tag = re.search(r"<[^<>\s]*>$", end)
    if tag and tag[0] in reply and (is_apart or tag[0] == "</think>"):
        raise BadRow(
            "the reply has a thought, and the model's chat template closes the thought in the prompt",
            "Turn thinking on with --data.chat_template_kwargs '{\"enable_thinking\": true}', or remove the thought.",
        )
    return reply


def _left_out(what: str, index: int) -> BadRow:
    return BadRow(f"the model's chat template leaves out {what}", f"It is in message {index + 1}. {ANOTHER_TEMPLATE}")


def _shared(a: str, b: str) -> int:
    """The length of the beginning that two texts share. It does not end inside a tag."""
    length = shared_length(a, b)
    start = a.rfind("<", 0, length)
    piece = _PIECE.match(a, start) if start >= 0 else None
    return start if piece and piece.end() > length else length
