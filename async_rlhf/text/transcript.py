"""Reads a sample's tokens as chat messages, for a reward model that has a chat template of its own."""

from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from async_rlhf.text.chat_template import ChatTemplate, RefusedChat, with_reply
from async_rlhf.text.decoding import decode_after, special_text
from async_rlhf.types import Chat, Messages, TokenSequence

_CONTENT = "\ue000content\ue001"


class TranscriptReader:
    """Turns a sequence that the policy has sampled back into chat messages."""

    def __init__(self, policy_tokenizer: Any) -> None:
        self._tokenizer = policy_tokenizer
        self._template = ChatTemplate(policy_tokenizer)

    def messages(self, chat: Chat, sequence: TokenSequence) -> Messages:
        """The messages that follow the prompt `chat`. The first and the last are the assistant's.

        What an agent added is a message if it has the markers of the policy's template, or follows a reply that ended
        on a special token. Anything else, such as a search result in the middle of a reply, is part of that reply.
        """
        ids = [*sequence.prompt_ids.tolist(), *sequence.response_ids.tolist()]
        start = len(sequence.prompt_ids)
        mask = sequence.action_mask if sequence.reply_mask is None else sequence.reply_mask
        borders = [start, *(start + 1 + np.flatnonzero(mask[1:] != mask[:-1])).tolist(), len(ids)]

        pixels = {position for each in sequence.images for position in range(each.start, each.end)}

        def text(begin: int, end: int, special: bool = False) -> str:
            words = (
                [ids[position] for position in range(begin, end) if position not in pixels]
                if pixels
                else ids[begin:end]
            )
            return decode_after(self._tokenizer, ids[:begin], words, special=special)

        messages: Messages = []
        reply_start = start
        for begin, end in pairwise(borders):
            if begin == start or mask[begin - start]:  # a response begins with a reply
                continue
            closing = special_text(self._tokenizer, ids[begin - 1])
            message = self._unwrap(with_reply(chat, *messages) if messages else chat, text(begin, end, True), closing)
            if message or closing:
                messages.append({"role": "assistant", "content": text(reply_start, begin)})
                messages.append(message or {"role": "user", "content": text(begin, end)})
                reply_start = end
        return [*messages, {"role": "assistant", "content": text(reply_start, len(ids))}]

    def _unwrap(self, chat: Chat, text: str, closing: str) -> dict[str, Any] | None:
        """The message that the policy's template renders as `text` after a reply, if there is one."""
        text, readings = text.strip(), []
        for role in ("user", "tool"):
            for end in dict.fromkeys((closing, "")):
                with suppress(RefusedChat):
                    rendered, _ = self._template.continuation(chat, "", [{"role": role, "content": _CONTENT}], end)
                    before, _, after = rendered.strip().partition(_CONTENT)
                    if (before or after) and text.startswith(before) and text[len(before) :].endswith(after):
                        readings.append({"role": role, "content": text[len(before) : len(text) - len(after)]})
        # A tool's result may be written as a user's message with more markers inside.
        return min(readings, key=lambda message: len(message["content"]), default=None)
