"""The text that a model has to generate to give a written reply: what its template puts after the prompt."""

import re
from collections.abc import Iterable
from dataclasses import replace
from os.path import commonprefix
from typing import Any

from async_rlhf.data.rows import BadRow, quoted
from async_rlhf.errors import OptionsError
from async_rlhf.models.chat_template import MARK, ChatTemplate, RefusedChat, names_shown, text_of
from async_rlhf.models.text import decode
from async_rlhf.types import Chat

_PIECE = re.compile(r"<[^<>\s]*>|.", re.DOTALL)  # a tag, or else a character
_ODD_THOUGHT = (
    "the reply and the model's chat template disagree on thinking, so a thought stays open or comes twice. "
    'Write the thought in "reasoning_content", or set enable_thinking in --data.chat_template_kwargs to suit the rows.'
)


class ReplyWriter:
    def __init__(self, tokenizer: Any, template: ChatTemplate, stop_ids: Iterable[int]) -> None:
        self._template = template
        stops = [text for token in sorted(stop_ids) if (text := decode(tokenizer, [token], special=True).strip())]
        if not stops:
            raise OptionsError("The model has no end token, so it cannot learn to stop. Set its tokenizer's eos_token.")
        self._end = tokenizer.eos_token or stops[0]
        self._stops = tuple(stops)
        self._stop = re.compile("|".join(map(re.escape, stops)))

    def closed(self, text: str) -> str:
        """OpenRLHF's rule: text that does not end in an end token gets a space and one."""
        text = text.rstrip("\n")
        return text if text.endswith(self._stops) else f"{text} {self._end}"

    def reply(self, chat: Chat, prompt: str, remarks: list[str]) -> str:
        """The chat's last message, as it follows `prompt`, which is the rest of the chat rendered for generation."""
        message, text = chat.messages[-1], self._render(chat)
        content = text_of(message.get("content"))
        if text.startswith(prompt) and _shows(text[len(prompt) :], content):
            reply = text[len(prompt) :]
        else:
            reply = self._reply_apart(chat, prompt, text, content)
        if not names_shown(message.get("tool_calls", ()), reply):
            raise BadRow(
                "the model's chat template leaves out tool calls, so they cannot be trained",
                "Give one that writes them with --data.tokenizer_chat_template.",
            )
        if isinstance(thought := message.get("reasoning_content"), str) and not _shows(reply, thought):
            remarks.append("the model's chat template leaves out reasoning_content, so the thought is not trained.")
        marks = re.findall("</?think>", prompt.rstrip()[-len("</think>") :] + reply)
        tag = re.search(r"<[^<>\s]*>$", prompt[-64:].rstrip())
        repeats_tag = tag and tag[0] in reply and not text.startswith(prompt)
        if repeats_tag or marks not in ([], ["</think>"], ["<think>", "</think>"]):
            remarks.append(_ODD_THOUGHT)
        return self._until_stop(reply, len(self._stop.findall(content)))

    def _reply_apart(self, chat: Chat, prompt: str, text: str, content: str) -> str:
        """Some templates open a thought in the prompt alone, drop thoughts from a chat, or move its system message."""
        history = replace(chat, messages=chat.messages[:-1])
        turn, parting = _shared(prompt, self._render(history)), _shared(prompt, text)
        marked = self._render(replace(chat, messages=[*history.messages, {"role": "assistant", "content": MARK}]))
        head, found, closing = marked.partition(MARK)
        if not found:
            raise BadRow("the model's chat template leaves out the assistant's reply")
        if parting < turn:  # the history itself is written in another way
            turn = parting = _shared(head, text)
        is_shown = _shows(text[turn:], content) or chat.messages[-1].get("tool_calls")
        reply = text[parting:] if is_shown else content + closing
        opened = _PIECE.match(reply.lstrip())
        if opened and len(opened[0]) > 1 and prompt.rstrip().endswith(opened[0]):
            return reply.lstrip().removeprefix(opened[0]).lstrip("\n" * prompt.endswith("\n"))
        return reply

    def _until_stop(self, text: str, spelt: int) -> str:
        """Generation ends at the template's first end token. The content itself has spelt out so many."""
        ends = [match.end() for match in self._stop.finditer(text)][spelt:]
        return text[: ends[0]] if ends else self.closed(text)

    def _render(self, chat: Chat) -> str:
        try:
            return self._template.render(chat, prompt=False)
        except RefusedChat as error:
            raise BadRow("the model's chat template refuses the messages", f"It says {quoted(error, 200)}") from None


def _shared(a: str, b: str) -> int:
    """The length of the beginning that two texts share. It does not end inside a tag."""
    length = len(commonprefix([a, b]))  # noqa: RUF071
    start = a.rfind("<", 0, length)
    piece = _PIECE.match(a, start) if start >= 0 else None
    return start if piece and piece.end() > length else length


def _shows(text: str, content: str) -> bool:
    """Templates change the white space around a thought."""
    return "".join(content.split()) in "".join(text.split())
