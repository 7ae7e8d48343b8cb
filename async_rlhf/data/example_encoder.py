"""From a row with responses to the token sequences that are trained.

A reply is trained after the very tokens that its prompt has at inference, so the two are tokenised apart. Turns that
extend each other share a sequence. A reward model reads whole texts, as it will when it is served.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from async_rlhf.config import Config
from async_rlhf.data.encoder import PromptEncoder
from async_rlhf.data.example_columns import ExampleRow, is_empty_message
from async_rlhf.data.prompt_images import PromptImages
from async_rlhf.data.replies import ReplyWriter
from async_rlhf.data.rows import BadRow, Row
from async_rlhf.models.chat_template import images_in
from async_rlhf.models.text import encode_after
from async_rlhf.models.tokenizer import stop_token_ids
from async_rlhf.types import Chat, Image, Images

LEAST_ROOM = 3  # tokens that a prompt must leave


class Dropped(NamedTuple):
    """Why a row is left out."""

    metric: str
    remark: str


TOO_LONG = Dropped("too_long", "the prompt leaves no room in --data.max_len, so the row is left out.")
EQUAL = Dropped("equal", "chosen and rejected are the same within --data.max_len, so the pair is left out.")
NO_REPLY = Dropped("no_reply", "the chat does not end in a reply of the assistant to train on, so it is left out.")
OTHER_PROMPTS = Dropped("other_prompts", "chosen and rejected answer different prompts, so the pair is left out.")
IMAGE_CUT = Dropped("image_cut", "cutting the row to --data.max_len would lose an image, so it is left out.")
DROPS = TOO_LONG, EQUAL, NO_REPLY, OTHER_PROMPTS, IMAGE_CUT


class TurnText(NamedTuple):
    prompt: str | None
    response: str  # with its end token; in a whole text, with its prompt too
    images: Sequence[Image] = ()  # in the prompt, or else in the whole text. Their marks are spelt out


@dataclass
class MarkedTokens:
    ids: list[int]
    trained: list[bool]  # per token
    truncated: bool = False
    images: Images = ()


@dataclass(frozen=True)
class Draft:
    """A row as text: the turns of each of its samples."""

    samples: list[list[TurnText]]
    is_chat: bool
    remarks: list[str] = field(default_factory=list)


class ExampleEncoder:
    """All methods block."""

    def __init__(self, config: Config, tokenizer: Any, max_len: int, images: PromptImages | None = None) -> None:
        self.max_len = max_len
        self._tokenizer = tokenizer
        self._paired, self._reads_whole = config.paired, config.algo.name == "rm"
        self._prompts = PromptEncoder(config, tokenizer, max_len, images)
        self.images = self._prompts.images
        stop_ids = stop_token_ids(config.actor.model_name_or_path, tokenizer)
        self._writer = ReplyWriter(tokenizer, self._prompts.template, stop_ids)
        self._adds_space = encode_after(tokenizer, "a") != self._prompts.ids(["a"])[0]  # as SentencePiece does

    def with_images(self, row: ExampleRow, folder: Path | None) -> ExampleRow:
        """The row with its images read, and in a chat put in their places. `folder` is that of its file."""
        assert self.images
        own = self.images.read(row.images, folder)
        chats = tuple(replace(chat, messages=self.images.in_chat(chat.messages, own, folder)) for chat in row.chats)
        return replace(row, chats=chats, images=() if chats else own)

    def render(self, row: ExampleRow) -> Draft | Dropped:
        draft = self._render_chats(row) if row.chats else self._render_texts(row)
        try:
            for turns in draft.samples if isinstance(draft, Draft) else ():
                "".join(turn.response for turn in turns).encode()
        except UnicodeEncodeError:
            raise BadRow("the text holds half of a surrogate pair, as text that was cut inside an emoji does") from None
        return draft

    def tokenize(self, drafts: Sequence[Draft]) -> Iterator[list[MarkedTokens] | Dropped]:
        """One call for many rows, so that the tokenizer uses all cores."""
        turns = [turn for draft in drafts for sample in draft.samples for turn in sample]
        texts = list({text: None for turn in turns for text in turn[:2] if text is not None})
        ids = dict(zip(texts, self._prompts.ids([text[: self._prompts.max_chars] for text in texts]), strict=True))
        return (self._sequences(draft, ids) for draft in drafts)

    def _render_texts(self, row: ExampleRow) -> Draft:
        prompt, texts = None, row.texts
        if row.prompt is not None:
            prompt = self._expand(self._prompts.render(replace(_as_prompt(row.prompt), images=row.images)), row.images)
        elif self.images:
            texts = tuple(self._expand(self.images.in_text(text, len(row.images)), row.images) for text in texts)
        before = prompt or "" if self._reads_whole else ""
        turns = (TurnText(prompt, self._writer.closed(before + text), row.images) for text in texts)
        return Draft([[turn] for turn in turns], is_chat=False)

    def _expand(self, text: str, images: Sequence[Image]) -> str:
        return self.images.expand(text, images) if self.images else text

    def _place(self, ids: list[int], images: Sequence[Image]) -> Images:
        return self.images.place(ids, images) if self.images else ()

    def _render_chats(self, row: ExampleRow) -> Draft | Dropped:
        if self._paired and row.chats[0].messages == row.chats[1].messages:
            return EQUAL
        draft = Draft([], is_chat=True)
        for chat in row.chats:
            places = [place for place in range(row.start, len(chat.messages)) if _is_trained(chat, place)]
            if not places or (self._reads_whole and places[-1] != len(chat.messages) - 1):
                return NO_REPLY
            if self._paired and not self._reads_whole and places[0] != row.start:
                return OTHER_PROMPTS
            turns = []
            for place in places[-1:] if self._reads_whole else places:
                asked = _as_prompt(replace(chat, messages=chat.messages[:place]))
                prompt, merged = self._prompts.render(asked), self._prompts.chat(asked)
                assert merged
                reply = self._writer.reply(replace(merged, messages=chat.messages[: place + 1]), prompt, draft.remarks)
                spelt = self._expand(prompt, images := images_in(chat.messages[:place]))
                turns.append(TurnText(spelt, spelt + reply if self._reads_whole else reply, images))
            if chat.messages[place - 1]["role"] != "assistant":
                draft.remarks.extend(self._prompts.remarks(asked, prompt, quote=True))
            draft.samples.append(turns)
        return draft

    def _sequences(self, draft: Draft, ids: dict[str, list[int]]) -> list[MarkedTokens] | Dropped:
        def opening(text: str) -> list[int]:
            return ids[text] if draft.is_chat else self._prompts.with_start(ids[text])

        firsts = [turns[0] for turns in draft.samples]
        if any(turn.prompt is not None and not self._has_room(opening(turn.prompt)) for turn in firsts):
            return TOO_LONG
        if self._reads_whole or firsts[0].prompt is None:
            return self._whole([opening(turn.response) for turn in firsts], firsts)
        sequences: list[MarkedTokens] = []
        for turns in draft.samples:
            own = self._joined((opening(t.prompt or ""), self._continuing(t.response, ids), t.images) for t in turns)
            if len(own[-1].images) < len(turns[-1].images):
                return IMAGE_CUT
            if self._paired and len(own) > 1:
                raise BadRow(
                    "the pair differs in several turns, and the model's chat template rewrites earlier turns",
                    "End each chat after the first reply that differs.",
                )
            sequences += own
        return EQUAL if self._paired and sequences[0].ids == sequences[1].ids else sequences

    def _has_room(self, prompt: list[int]) -> bool:
        if not prompt:
            raise BadRow("the model's tokenizer makes no tokens of the prompt")
        return len(prompt) + LEAST_ROOM <= self.max_len

    def _continuing(self, text: str, ids: dict[str, list[int]]) -> list[int]:
        return encode_after(self._tokenizer, text[: self._prompts.max_chars]) if self._adds_space else ids[text]

    def _joined(self, turns: Iterator[tuple[list[int], list[int], Sequence[Image]]]) -> list[MarkedTokens]:
        sequences: list[MarkedTokens] = []
        for prompt, response, images in turns:
            if not self._has_room(prompt):
                sequences[-1].truncated = True
                break
            if not sequences or prompt[: len(sequences[-1].ids)] != sequences[-1].ids:
                sequences.append(MarkedTokens([], []))
            last, kept = sequences[-1], response[: self.max_len - len(prompt)]
            last.trained += [False] * (len(prompt) - len(last.ids)) + [True] * len(kept)
            last.ids, last.truncated = prompt + kept, len(kept) < len(response)
            last.images = self._place(last.ids, images)
        return sequences

    def _whole(self, texts: list[list[int]], turns: Sequence[TurnText]) -> list[MarkedTokens] | Dropped:
        """A pair's prompt is the beginning that it shares. A first token follows nothing, so it is never trained."""
        kept, shared = [ids[: self.max_len] for ids in texts], 1
        if min(map(len, kept)) < 2:
            return NO_REPLY
        if self._paired:
            if kept[0] == kept[1] and turns[0].images == turns[1].images:
                return EQUAL
            common = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(*kept, strict=False)))
            shared = int(np.clip(common, 1, min(map(len, kept)) - 1))
        sequences = []
        for ids, text, turn in zip(kept, texts, turns, strict=True):
            trained, images = [False] * shared + [True] * (len(ids) - shared), self._place(text, turn.images)
            for extent in map(self.images.processor.extent, images) if self.images else ():
                if extent.stop >= len(ids):
                    return IMAGE_CUT
                trained[extent.start : extent.stop] = [False] * len(extent)  # they are given, and never predicted
            sequences.append(MarkedTokens(ids, trained, len(ids) < len(text), images))
        return sequences


def _as_prompt(prompt: str | Chat) -> Row:
    if isinstance(prompt, str):
        return Row(prompt, None, {}, "", None)
    return Row(prompt.messages, None, {}, "", None, prompt)


def _is_trained(chat: Chat, place: int) -> bool:
    """A greeting before any prompt is not. `"weight": 0` is how OpenAI's fine-tuning files leave out a turn."""
    message = chat.messages[place]
    prompted = not all(map(is_empty_message, chat.messages[:place]))
    return message["role"] == "assistant" and prompted and message.get("weight") != 0 and not is_empty_message(message)
