"""Renders the turns of a chat that are trained, in a time that grows with the chat's length and not with its square.

Each reply is trained after the prompt that it has at inference. Rendering all of those prompts whole costs the square.
So each turn is rendered in a window of its neighbours, which tells how its prompt differs from the one before. The
differences must add up to the last prompt as the template renders it whole. If they do not, every prompt is rendered.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from async_rlhf.data.replies import ReplyWriter, shared_length
from async_rlhf.data.rows import BadRow
from async_rlhf.types import Chat, Image

FEW_TURNS = 3  # so many are rendered whole


class TurnText(NamedTuple):
    """A prompt and its reply, as text. The prompt is the first `kept` pieces of the one before, and then `pieces`."""

    pieces: Sequence[str]  # none in a whole text
    reply: str  # with its end token
    kept: int = 0
    images: Sequence[Image] = ()  # in the prompt, or else in the whole text. Their marks are spelt out


class _Change(NamedTuple):
    """The difference between a turn's prompt and the one before, with the turn's reply."""

    removed: int  # characters at its end
    added: str
    reply: str


class TurnWriter:
    """Gives each turn that is trained its prompt and its reply. All methods block, and raise BadRow."""

    def __init__(self, render: Callable[[Chat], str], replies: ReplyWriter, tokens: Sequence[str]) -> None:
        """`render` gives a chat's prompt. A text can be tokenised in pieces that each begin with one of `tokens`."""
        self._render, self._replies = render, replies
        self._border = re.compile(f"(?=(?:{'|'.join(map(re.escape, tokens))}))") if tokens else None
        self._longest_token = max(map(len, tokens), default=0)

    def turn(self, chat: Chat, index: int) -> tuple[str, str]:
        """The prompt and the reply of one message."""
        prompt = self._render(replace(chat, messages=chat.messages[:index]))
        return prompt, self._replies.reply(chat, index, prompt)

    def turns(self, chat: Chat, indices: Sequence[int]) -> list[TurnText]:
        last = self.turn(chat, indices[-1])
        if len(indices) > FEW_TURNS:
            with suppress(BadRow):  # a template may refuse a window, or a turn may be bad, which shows again below
                turns = self._in_pieces(self._by_windows(chat, indices))
                if (whole_prompt(turns), turns[-1].reply) == last:
                    return turns
            return self._in_pieces(self._by_prompts(chat, indices))
        return [TurnText([prompt], reply) for prompt, reply in (*(self.turn(chat, at) for at in indices[:-1]), last)]

    def _by_prompts(self, chat: Chat, indices: Sequence[int]) -> Iterator[_Change]:
        before = ""
        for index in indices:
            prompt, reply = self.turn(chat, index)
            yield _change(before, prompt, reply)
            before = prompt

    def _by_windows(self, chat: Chat, indices: Sequence[int]) -> Iterator[_Change]:
        messages = chat.messages
        lead = next(at for at, message in enumerate(messages) if message["role"] != "system")
        questions = [at for at, message in enumerate(messages) if message["role"] == "user" or at == lead]
        yield _Change(0, *self.turn(chat, indices[0]))
        for previous, index in pairwise(indices):
            question, latest = (questions[bisect_right(questions, at) - 1] for at in (previous, index))
            # A new question makes some templates rewrite all turns since the one before. Until then they stay.
            start = question if latest != question else previous
            head = [*messages[:lead], *[messages[question]] * (question < start)]
            window = replace(chat, messages=head + messages[start : index + 2])
            before = self._render(replace(chat, messages=head + messages[start:previous]))
            yield _change(before, *self.turn(window, len(head) + index - start))

    def _in_pieces(self, changes: Iterator[_Change]) -> list[TurnText]:
        turns, pieces, starts = [], [""], [0]
        for removed, added, reply in changes:
            end = max(starts[-1] + len(pieces[-1]) - removed, 0)
            kept = max(bisect_right(starts, end - self._longest_token) - 1, 0)
            start = starts[kept]
            text = "".join(pieces[kept:])[: end - start] + added
            new = [piece for piece in self._border.split(text) if piece] if self._border else [text]
            del pieces[kept:], starts[kept:]
            for piece in new:
                pieces.append(piece)
                starts.append(start)
                start += len(piece)
            turns.append(TurnText(new, reply, kept))
        return turns


def prompts_of(turns: Sequence[TurnText]) -> Iterator[list[str]]:
    """Each turn's prompt as a list of its pieces. It is one list, which changes."""
    pieces: list[str] = []
    for turn in turns:
        pieces[turn.kept :] = turn.pieces
        yield pieces


def whole_prompt(turns: Sequence[TurnText]) -> str:
    """The prompt of the last turn."""
    *_, pieces = prompts_of(turns)
    return "".join(pieces)


def _change(before: str, prompt: str, reply: str) -> _Change:
    shared = shared_length(before, prompt)
    return _Change(len(before) - shared, prompt[shared:], reply)
