"""Decodes and encodes tokens that continue a sequence.

On their own they can read differently: SentencePiece drops the space that begins a text, and a character's bytes may
lie on both sides of the border.
"""

from collections.abc import Sequence
from typing import Any

from async_rlhf.text.escaping import BREAK
from async_rlhf.types import TokenSequence

BROKEN = "\ufffd"  # what bytes that make no character decode to
CHARACTER_TOKENS = 4  # the most that one character can span
_CONTEXT_TOKENS = 64  # the most that are looked at to find where a character begins


def decode(tokenizer: Any, ids: Sequence[int], *, special: bool) -> str:
    """The text of these ids. A model may have more ids than its tokenizer, and those have no text."""
    if not getattr(tokenizer, "is_fast", True):  # a fast one skips them by itself
        size = len(tokenizer)
        ids = [token for token in ids if token < size]
    tidies = getattr(tokenizer, "clean_up_tokenization_spaces", False)  # it would make "a." of "a ."
    options = {"clean_up_tokenization_spaces": False} if tidies else {}
    return str(tokenizer.decode(ids, skip_special_tokens=not special, **options))


def decode_after(tokenizer: Any, context: Sequence[int], ids: Sequence[int], *, special: bool) -> str:
    """The text that `ids` add to that of `context`, with the character that they complete. Only its end is read."""
    for size in range(CHARACTER_TOKENS, _CONTEXT_TOKENS):
        tail = list(context[-size:])
        before = decode(tokenizer, tail, special=special)
        if size >= len(context) or before[:1] not in ("", BROKEN):
            break
    whole = decode(tokenizer, [*tail, *ids], special=special)
    if whole.startswith(before):
        return whole[len(before) :]
    if before.endswith(BROKEN):
        # With byte fallback, an unfinished character also spoils the bytes before it, until it is taken away.
        heads = (decode(tokenizer, tail[: len(tail) - cut], special=special) for cut in range(CHARACTER_TOKENS))
        if known := [len(head) for head in (head.rstrip(BROKEN) for head in heads) if whole.startswith(head)]:
            return whole[max(known) :]
    return decode(tokenizer, ids, special=special)


def readable_ids(sequence: TokenSequence) -> tuple[list[int], list[int]]:
    """The prompt's and the response's ids, with one placeholder for each image, so that their text stays short."""
    prompt, response = sequence.prompt_ids.tolist(), sequence.response_ids.tolist()
    for _, start, end in reversed(sequence.images):
        ids, first = (prompt, 0) if start < len(sequence.prompt_ids) else (response, len(sequence.prompt_ids))
        del ids[start + 1 - first : end - first]
    return prompt, response


def special_text(tokenizer: Any, token: int) -> str:
    """The text of a special token, and "" for any other."""
    return "" if decode(tokenizer, [token], special=False) else decode(tokenizer, [token], special=True).strip()


def may_contain(tokenizer: Any, ids: Sequence[int], strings: Sequence[str]) -> bool:
    """Whether tokens that were cut out of a sequence may spell one of the strings.

    It is quick, and only "no" is sure.
    """
    text = decode(tokenizer, ids, special=True)
    return BROKEN in text or any(string.lstrip(" ") in text for string in strings)


def encode_after(tokenizer: Any, text: str, **options: Any) -> list[int]:
    """The ids of text in the middle of a sequence, without the space that SentencePiece puts before a text."""
    first, found, rest = text.partition(BREAK)
    if found:
        return encode_after(tokenizer, first, **options) + encode_broken(tokenizer, rest)
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False, **options)
    anchor = tokenizer.encode("\n", add_special_tokens=False, **options)
    if decode_after(tokenizer, anchor, ids, special=True) != " " + text:
        return ids
    both: list[int] = tokenizer.encode("\n" + text, add_special_tokens=False, **options)
    return both[len(anchor) :] if both[: len(anchor)] == anchor else ids


def encode_broken(tokenizer: Any, text: str) -> list[int]:
    """The ids of the text that follows a break, and may hold more. No token lies across one."""
    pieces = text.split(BREAK)
    distinct = list(dict.fromkeys(pieces))
    # Most follow the end of a word. So each is tokenised after one, which also takes SentencePiece's first space.
    texts = ["a", *(f"a{piece}" for piece in distinct)]
    word, *after_word = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    known = {
        piece: ids[len(word) :] if ids[: len(word)] == word else encode_after(tokenizer, piece, verbose=False)
        for piece, ids in zip(distinct, after_word, strict=True)
    }
    return [token for piece in pieces for token in known[piece]]
