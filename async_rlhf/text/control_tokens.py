"""Which of a tokenizer's tokens give a chat its structure, so that no message may spell them."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from async_rlhf.text.chat_template import ChatTemplate, ImageMarks, special_tokens
from async_rlhf.text.escaping import ChatEscaper, Escaper
from async_rlhf.text.template_tokens import template_tokens

_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # like <|end|>, which is no HTML or XML tag
_REMOVAL = re.compile(r"""replace\(\s*(["'])([^"']+)\1\s*,\s*(?:""|'')""")
_IN_REPLIES = re.compile("think|thought|reason|channel|call", re.IGNORECASE)


def escaping_template(
    tokenizer: Any,
    processor: ImageMarks | None = None,
    text: str | None = None,
    own_arguments: Mapping[str, Any] | None = None,
    *,
    special_replies: bool = True,
) -> ChatTemplate:
    """A template whose messages, tools and arguments stay text. Its renderings have breaks. Blocking.

    An assistant's message keeps the tokens that belong inside its turn, and without `special_replies` only those of
    them that are not special.
    """
    added = {index: token.content.strip() for index, token in tokenizer.added_tokens_decoder.items()}
    probed, jinja = template_tokens(tokenizer, text), str(text or tokenizer.chat_template)

    def spelt(ids: Any) -> set[str]:
        return {added[index] for index in ids if index in added}

    # Tokenizers also add white space, words and HTML's tags, which are text like any other.
    named = spelt(probed.used) | {
        each for each in added.values() if len(each) > 2 and not each.isalpha() and each in jinja
    }
    special = {token.strip() for token in special_tokens(tokenizer) if len(token.strip()) > 1}
    images = spelt(processor.reserved) | {processor.mark} if processor else set()
    every = special | named | images | set(filter(_BARRED.fullmatch, added.values()))

    borders = spelt(probed.ends | {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}) | images
    framing = (named - spelt(probed.written)) | spelt(probed.asked)
    foreign = borders | {token for token in framing if not _IN_REPLIES.search(token)}
    build = partial(Escaper, normalise=_normaliser(tokenizer, every), removed=[m[2] for m in _REMOVAL.finditer(jinja)])
    replied = build(foreign & every | (set() if special_replies else special))
    return ChatTemplate(tokenizer, processor, text, ChatEscaper(build(every), replied, own_arguments or {}))


def special_escaper(tokenizer: Any) -> Escaper:
    """An escaper of the special tokens, for a text that no template frames. Blocking."""
    special = {token.strip() for token in special_tokens(tokenizer) if len(token.strip()) > 1}
    return Escaper(special, _normaliser(tokenizer, special))


def _normaliser(tokenizer: Any, tokens: set[str]) -> Callable[[str], str] | None:
    """The tokenizer's normaliser, if normalising can turn text into one of these tokens, as in any Unigram model."""
    core = getattr(tokenizer, "backend_tokenizer", None)
    if core is None or core.normalizer is None:
        return None
    late = any(each.normalized and each.content.strip() in tokens for each in tokenizer.added_tokens_decoder.values())
    return core.normalizer.normalize_str if late or type(core.model).__name__ == "Unigram" else None
