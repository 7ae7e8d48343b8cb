"""How a served reply is tied to earlier ones: the turn that it follows, and any whose text its prompt repeats."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from async_rlhf.serving.choice import Delivery
from async_rlhf.serving.digests import digests, essence
from async_rlhf.types import Chat

_OUTSIDE_WORDS = re.compile(r"\b|(?=\W)|\Z")


class Links(NamedTuple):
    """A rating follows the digests, which match whole chats. Forgetting also follows the marks, which match parts."""

    digest: bytes | None = None  # of the chat with this reply
    continues: bytes | None = None  # of the chat up to the reply before it
    marks: Sequence[int] = ()  # by which later prompts are found to hold this reply, or its question
    quoted: Sequence[int] = ()  # the marks that replies in this prompt would have


def chat_links(chat: Chat, given: Delivery) -> Links:
    """The marks survive a client that changes its system prompt, drops early turns, or edits a reply."""
    messages = [*chat.messages, {"role": "assistant", "content": given.text, "tool_calls": given.tool_calls}]
    before = list(digests(replace(chat, messages=messages)))
    *earlier, own = [index for index, message in enumerate(messages) if message["role"] == "assistant"]

    def marks(index: int) -> list[int]:
        exchange = b"".join(map(essence, messages[max(index - 1, 0) : index + 1]))
        return [_mark(hashlib.blake2b(part).digest()) for part in (exchange, before[index])]

    quoted = [mark for index in earlier for mark in marks(index)]
    return Links(before[-1], before[earlier[-1] + 1] if earlier else None, marks(own), quoted)


def text_links(prompt: str, reply: str) -> Links:
    """A raw prompt repeats an earlier reply if it begins with that reply's prompt and text."""
    digest, quoted = hashlib.blake2b(), []
    for start, end in pairwise([0, *(found.start() for found in _OUTSIDE_WORDS.finditer(prompt))]):
        digest.update(prompt[start:end].encode())
        quoted.append(_mark(digest.digest()))
    digest.update(reply.rstrip().encode())
    return Links(marks=[_mark(digest.digest())] if reply.strip() else [], quoted=quoted)


def _mark(digest: bytes) -> int:
    return int.from_bytes(digest[:8], "little", signed=True)
