"""The regions of a response template: where in a reply a thought or a tool call begins and ends."""

from dataclasses import dataclass
from typing import Any, Literal

import regex  # transformers' templates are written for it, and it can match text that is still incomplete

from async_rlhf.text.replies.templates import Template

Kind = Literal["content", "reasoning", "tool_call"]
# By the start of a field's name. Other fields are not looked for, so their text stays in the content.
_KINDS: dict[str, Kind] = {"content": "content", "reason": "reasoning", "think": "reasoning", "tool_call": "tool_call"}
_NEVER = "(?!)"


@dataclass(frozen=True)
class Region:
    """A field of a template that has an opening marker."""

    kind: Kind
    field: dict[str, Any]
    opening: regex.Pattern[str]
    closing: regex.Pattern[str]


def regions_of(template: Template) -> list[Region]:
    return [
        Region(kind, field, marker(field, "open"), marker(field, "close", default=r"\Z"))
        for name, field in template["fields"].items()
        for prefix, kind in _KINDS.items()
        if name.startswith(prefix) and field.keys() & {"open", "open_pattern"}
    ]


def marker(spec: dict[str, Any], key: str, default: str = _NEVER) -> regex.Pattern[str]:
    """A template gives a marker as a text, a list of texts or a pattern."""
    texts = [spec[key]] if isinstance(spec.get(key), str) else spec.get(key, [])
    literal = "|".join(map(regex.escape, sorted(texts, key=len, reverse=True)))
    return regex.compile(literal or spec.get(f"{key}_pattern", default), regex.DOTALL)


def open_thought(regions: list[Region], anchor: regex.Pattern[str], prompt: str) -> Region | None:
    """The thought that a prompt leaves open, if any. `anchor` is where an assistant's message begins."""
    start = max((match.end() for match in anchor.finditer(prompt)), default=None)
    for region in regions:
        if region.kind == "reasoning" and (openings := list(region.opening.finditer(prompt, start))):
            rest = prompt[openings[-1].end() :]
            # Without an anchor, an earlier marker may be the user's.
            if not rest.strip() or (start is not None and not region.closing.search(rest)):
                return region
    return None
