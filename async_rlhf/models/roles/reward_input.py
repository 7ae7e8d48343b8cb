"""What a reward model reads of a sample: the sampled ids, their text, or the chat in the model's own template."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from async_rlhf.config import Config
from async_rlhf.models.io.formats import TRAINED_ENDS, ModelFiles, judges_images, reads_same_ids
from async_rlhf.text.chat_template import ChatTemplate, RefusedChat, with_reply
from async_rlhf.text.control_tokens import escaping_template, special_escaper
from async_rlhf.text.decoding import decode, encode_broken
from async_rlhf.text.escaping import BREAK
from async_rlhf.text.tokenizer import load_tokenizer, stop_token_ids
from async_rlhf.text.transcript import TranscriptReader
from async_rlhf.types import Chat, Failure, Images, TokenSequence


class Input(NamedTuple):
    """The tokens that a reward model reads of one sample."""

    ids: list[int]
    cut: bool  # it has lost its beginning
    shared: int = 0  # how many ids it has in common with the others of its prompt
    images: Images = ()


class RewardEncoder:
    """Turns samples into a reward model's tokens, in the form that the model was trained on."""

    def __init__(self, config: Config, files: ModelFiles, tokenizer: Any, limit: int, *, has_linear_head: bool) -> None:
        """`limit` is the most tokens that the model can read."""
        self._shared_tokenizer = tokenizer
        self._policy_tokenizer = load_tokenizer(config.actor.model_name_or_path, config)
        self._limit, self._truncates = limit, config.data.truncate
        self._vocabulary = getattr(files.settings.get_text_config(), "vocab_size", None) or len(tokenizer)
        self._shares_prompts = has_linear_head
        self._reads_ids = has_linear_head and reads_same_ids(tokenizer, self._policy_tokenizer)
        self._sees = judges_images(files, config)
        # OpenRLHF gives its reward models the sampled ids, whatever their template.
        reads_chats = bool(tokenizer.chat_template) and (files.is_classifier or not self._reads_ids)
        # Messages stay text. Otherwise the policy could end its turn and write the user's praise.
        self._template = escaping_template(tokenizer, special_replies=False) if reads_chats else None
        self._escaper = special_escaper(tokenizer)
        self._transcripts = TranscriptReader(self._policy_tokenizer)
        # OpenRLHF trains its reward models on texts that close with the end token.
        closes = files.is_openrlhf and tokenizer.eos_token_id is not None
        self._ends = stop_token_ids(config.actor.model_name_or_path, self._policy_tokenizer) if closes else frozenset()
        # A model that `rm` trained has read plain text after a BOS, and chats up to their first end token.
        ends = getattr(files.settings, TRAINED_ENDS, None) or []
        self._trained_ends = [decode(tokenizer, [token], special=True).strip() for token in ends]

    def encode(self, samples: Sequence[tuple[TokenSequence, Chat | None]]) -> list[Input | Failure]:
        """Encode each sequence. It comes with its prompt's messages, if the prompt is a chat."""
        inputs = [self._encode(sequence, chat) for sequence, chat in samples]
        groups: defaultdict[bytes, dict[int, Input]] = defaultdict(dict)
        for index, ((sequence, _), item) in enumerate(zip(samples, inputs, strict=True)):
            if self._shares_prompts and isinstance(item, Input) and not (item.shared or item.cut):
                groups[sequence.prompt_ids.tobytes()][index] = item
        for group in groups.values():  # so that their common beginning is computed once
            columns = zip(*(item.ids for item in group.values()), strict=False)
            shared = sum(1 for _ in takewhile(lambda ids: len(set(ids)) == 1, columns))
            for index, item in group.items():
                inputs[index] = item._replace(shared=shared)
        return inputs

    def encode_texts(self, texts: Sequence[str], max_len: int) -> list[Input]:
        """Encode whole texts. A causal model reads one as it is, and one of BERT's kind gets its framing tokens."""
        tokenizer, limit = self._tokenizer, min(max_len, self._limit)
        ends = [text[-100 * limit - 100_000 :] for text in texts]  # tokenising takes hundreds of bytes per character
        if not self._shares_prompts:
            whole = tokenizer(ends, verbose=False)["input_ids"]
            kept = tokenizer(ends, truncation=True, max_length=limit)["input_ids"]
            return [Input(ids, len(ids) < len(all_ids)) for ids, all_ids in zip(kept, whole, strict=True)]
        bos = [tokenizer.bos_token_id]
        start = bos if self._trained_ends and tokenizer.encode("a")[:1] == bos else []
        batch = tokenizer(ends, add_special_tokens=False, verbose=False)["input_ids"]
        return [self._within(ids if ids[:1] == start else start + ids, limit) for ids in batch]

    def _within(self, ids: list[int], limit: int) -> Input:
        """Cut ids that exceed the limit from the beginning, and keep the token that starts a text."""
        tokenizer = self._tokenizer
        if len(ids) <= limit:
            return Input(ids or [tokenizer.eos_token_id or 0], False)
        start = ids[:1] if ids[0] in (tokenizer.bos_token_id, tokenizer.cls_token_id) and limit > 1 else []
        return Input(start + ids[len(start) - limit :], True)

    @cached_property
    def _tokenizer(self) -> Any:
        """A copy of the tokenizer, since truncating changes its state."""
        tokenizer = copy.deepcopy(self._shared_tokenizer)
        tokenizer.truncation_side = "left"
        return tokenizer

    def _ids(self, escaped: str) -> list[int]:
        first, found, rest = escaped.partition(BREAK)
        ids = self._tokenizer.encode(first, add_special_tokens=False, verbose=False)
        return ids + encode_broken(self._tokenizer, rest) if found else ids

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after a text."""
        bare, full = self._ids("a"), self._tokenizer.encode("a")
        start = full.index(bare[0]) if bare else len(full)
        return full[:start], full[start + len(bare) :]

    def _encode(self, sequence: TokenSequence, chat: Chat | None) -> Input | Failure:
        if sequence.images and self._sees:
            return self._with_images(sequence)
        if chat and self._template:
            try:
                item = self._as_chat(sequence, chat, self._template)
            except RefusedChat as error:
                return Failure(
                    f"The reward model's chat template refuses the chat: {str(error)[:200]!r}. "
                    "Change the messages, or the template in the model's folder."
                )
        else:
            as_sampled = self._reads_ids and not sequence.images  # whose placeholders would mean nothing to it
            item = (self._as_sampled(sequence) if as_sampled else None) or self._as_text(sequence)
        if item.cut and not self._truncates:
            return Failure(
                f"A sample is longer than the {self._limit} tokens that the reward model reads. Lower --data.max_len "
                "or --rollout.max_new_tokens, or pass --data.truncate to have it judged without its beginning."
            )
        if (largest := max(item.ids)) >= self._vocabulary:
            return Failure(
                f"The reward model's tokenizer gives the id {largest}, but the model has only {self._vocabulary} "
                "embeddings. Give it the tokenizer that it was trained with."
            )
        return item

    def _with_images(self, sequence: TokenSequence) -> Input | Failure:
        """The sampled ids with their images. No token may be left out, since that would move the images."""
        if len(sequence) > self._limit:
            return Failure(
                f"A sample with images has {len(sequence)} tokens, and the reward model reads {self._limit}. "
                "Lower --data.max_len."
            )
        ids = [*sequence.prompt_ids.tolist(), *sequence.response_ids.tolist()]
        return Input(ids, False, len(sequence.prompt_ids), sequence.images)

    def _as_sampled(self, sequence: TokenSequence) -> Input | None:
        """The sampled ids themselves, or None if the model lacks one of the tokens."""
        prompt, response = sequence.prompt_ids.tolist(), sequence.response_ids.tolist()
        if beyond := [token for token in prompt + response if token >= self._vocabulary]:
            if decode(self._policy_tokenizer, beyond, special=True):
                return None
            # They are the rows that pad the policy's embeddings, and say nothing.
            prompt, response = ([token for token in ids if token < self._vocabulary] for ids in (prompt, response))
        ids = prompt + response
        return Input(ids, False, len(prompt)) if len(ids) <= self._limit else Input(ids[-self._limit :], True)

    def _as_text(self, sequence: TokenSequence) -> Input:
        sampled = [*sequence.prompt_ids.tolist(), *sequence.response_ids.tolist()]
        text = decode(self._policy_tokenizer, sampled, special=False)
        end = [self._tokenizer.eos_token_id] if sampled[-1] in self._ends else []
        # A policy that writes "[SEP]" has written five characters, and no special token.
        ids, (before, after) = self._ids(self._escaper.text(text)), self._frame
        after = after + end * ([*before, *ids, *after][-1:] != end)
        excess = max(len(before) + len(ids) + len(after) - self._limit, 0)
        return Input(before + ids[excess:] + after or [self._tokenizer.eos_token_id or 0], excess > 0)

    def _as_chat(self, sequence: TokenSequence, chat: Chat, template: ChatTemplate) -> Input:
        tokenizer = self._tokenizer
        text = template.render_finished(with_reply(chat, *self._transcripts.messages(chat, sequence)))
        if self._ends:
            text = text.rstrip("\n")
            while (shorter := text.removesuffix(tokenizer.eos_token).rstrip()) != text and shorter.endswith(
                tuple(self._trained_ends)
            ):
                text = shorter
            text += "" if text.endswith((tokenizer.eos_token, *self._trained_ends)) else f" {tokenizer.eos_token}"
        return self._within(self._ids(text), self._limit)
