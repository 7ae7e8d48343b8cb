"""The response templates that are shipped, in transformers' format, and the choice of one for a tokenizer."""

import json
from typing import Any

from async_rlhf.errors import OptionsError

Template = dict[str, Any]

_OPTION = "--data.response_template"
_SPACE = r"\s{0,16}"  # bounded, since text that may still become a marker is searched again with each chunk


def _calls(name: str, arguments: str, content: str = "json", **field: Any) -> dict[str, Any]:
    function = {"name": name, "arguments": arguments}
    return {**field, "content": content, "repeats": True, "transform": {"type": "function", "function": function}}


def _gemma_calls(opening: str, closing: str, quote: str) -> dict[str, Any]:
    return _calls(
        "{name}",
        "{content}",
        open_pattern=opening + r"call:(?P<name>[\w.-]{1,128})",
        close=closing,
        content_args={"unquoted_keys": True, "string_delims": [[quote, quote]]},
    )


_THINK: Template = {
    "start_anchor": "<|im_start|>assistant",
    "fields": {"reasoning_content": {"open": "<think>", "close": "</think>"}, "content": {}},
}
_QWEN: Template = {
    **_THINK,
    "fields": {
        **_THINK["fields"],
        "tool_calls": _calls(
            "{content.name}", "{content.arguments}", open_pattern=rf"<tool_call>{_SPACE}(?=\{{)", close="</tool_call>"
        ),
        "tool_calls_xml": _calls(  # Qwen3-Coder and Qwen3.5
            "{name}",
            "{content}",
            "xml-inline",
            open_pattern=rf"<tool_call>{_SPACE}<function=(?P<name>[^<>\s]{{1,128}})>",
            close_pattern=rf"</function>{_SPACE}</tool_call>",
            # Stray text matches without a key. That fails the call, where it would otherwise lose an argument.
            content_args={"tag_pattern": r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>|\S"},
        ),
    },
}
_LLAMA3: Template = {
    "start_anchor": "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "fields": {
        "tool_calls": _calls(  # a call is the whole reply, unless a tag announces it
            "{content.name}",
            "{content.parameters}",
            open_pattern=rf"(?:<\|python_tag\|>|\A){_SPACE}(?=\{{)",
            close=["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"],
        ),
        "content": {},
    },
}
_GEMMA: Template = {
    "start_anchor": ["<|turn>model", "<start_of_turn>model"],
    "fields": {
        "reasoning_content": {"open": "<|channel>thought", "close": "<channel|>"},
        "tool_calls": _gemma_calls(r"<\|tool_call>", "<tool_call|>", '<|"|>'),
        "tool_calls_functiongemma": _gemma_calls("<start_function_call>", "<end_function_call>", "<escape>"),
        "content": {},
    },
}

_NAMED = {"qwen": _QWEN, "llama3": _LLAMA3, "gemma": _GEMMA}
# The first whose marker a chat template holds is taken.
_BY_MARKER = {
    "<arg_key>": _THINK,  # GLM has Qwen's tags around calls of another form
    "<tool_call>": _QWEN,
    "<|tool_call>": _GEMMA,
    "<start_function_call>": _GEMMA,
    "<|start_header_id|>ipython": _LLAMA3,
    "</think>": _THINK,
}


def choose_template(tokenizer: Any, option: str | None) -> Template | None:
    """The template that the option names or holds, else the tokenizer's own, else one that suits its chat template."""
    if option in _NAMED:
        return _NAMED[option]
    remedy = f"Set {_OPTION} to one of {', '.join(_NAMED)}, or to a response template of transformers as JSON."
    if option is not None:
        try:
            return _checked(tokenizer, json.loads(option), f"{_OPTION} is", remedy)
        except json.JSONDecodeError as error:
            raise OptionsError(f"{_OPTION} is neither a known name nor JSON ({error}). {remedy}") from error
    if own := getattr(tokenizer, "response_template", None):
        return _checked(tokenizer, own, "The tokenizer's response_template is", remedy)
    chat_template = str(tokenizer.chat_template)  # it may be a dict of several
    return next((template for marker, template in _BY_MARKER.items() if marker in chat_template), None)


def _checked(tokenizer: Any, template: Any, subject: str, remedy: str) -> Template:
    try:
        tokenizer.get_response_parser(template or {}, prefix="")
    except (ValueError, TypeError) as error:
        raise OptionsError(f"{subject} not a template that this transformers reads: {error}. {remedy}") from error
    return dict(template)
