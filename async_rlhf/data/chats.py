"""Reads a row's messages, tools and template arguments, in the forms that data sets hold them in."""

import ast
import datetime
import inspect
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from async_rlhf.data.image_reader import source_of
from async_rlhf.data.rows import BadRow, is_blank, is_message, is_turn, quoted
from async_rlhf.models.chat_template import function_of
from async_rlhf.types import Chat, Messages

_SPEAKERS = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "assistant"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool"), "tool"),
    "system": "system",
}
_NEVER_NULL = ("type", "enum", "items", "properties")  # in a JSON Schema
_IMAGE_TYPES = ("image", "image_url", "input_image")
IMAGES_OFF = "Images need a vision model and --data.max_images_per_prompt."


def read_chat(
    prompt: Any, tools: Any, arguments: Any, system: Any, sharegpt: bool, images: bool
) -> tuple[Chat, list[str]]:
    """The chat of a row's columns, and remarks for the user. `system` counts only in ShareGPT's format."""
    chat, items, remarks = _read(prompt, tools, arguments, sharegpt, images)
    if sharegpt or any(map(is_turn, items)):
        chat = replace(chat, messages=_with_system(_before_last_reply(chat.messages, remarks), system, remarks))
    return chat, remarks


def read_whole_chat(messages: Any, tools: Any, arguments: Any, system: Any, images: bool) -> tuple[Chat, list[str]]:
    """The same for a chat whose replies are to be trained."""
    chat, items, remarks = _read(messages, tools, arguments, sharegpt=False, images=images)
    for message, item in zip(chat.messages, items, strict=True):
        if "function_call" in message:
            raise BadRow(
                "a message has OpenAI's old function_call", 'Write it as "tool_calls", and functions as "tools".'
            )
        if item.get("weight") == 0:
            message["weight"] = 0
    return replace(chat, messages=_with_system(chat.messages, system, remarks)), remarks


def _read(prompt: Any, tools: Any, arguments: Any, sharegpt: bool, images: bool) -> tuple[Chat, list[Any], list[str]]:
    remarks: list[str] = []
    from_arrays = hasattr(prompt, "tolist")  # as pandas reads a column store
    items, tools, arguments = _items(prompt), read_tools(tools, remarks), _arguments(arguments)
    if from_arrays or _is_padded(items, tools):
        items, tools, arguments = map(_without_nulls, (items, tools, arguments))
    messages = [_read_message(_from_turn(item) if is_turn(item) else item, images) for item in items]
    if sharegpt or any(map(is_turn, items)):
        tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return Chat(messages, tools or None, arguments), items, remarks


def read_messages(messages: Any, images: bool) -> Messages:
    """Image parts are allowed only with `images`. They then hold their sources."""
    return [_read_message(message, images) for message in _items(messages)]


def _read_message(message: Any, images: bool = False) -> dict[str, Any]:
    """A message without null fields, which templates mistake for values. Only a tool call may lack content."""
    if not is_message(message) or not isinstance(message["role"], str):
        raise BadRow("the prompt is a list, but not of chat messages, which each have a 'role' and a 'content'")
    fields = {key: value for key, value in message.items() if not is_absent(value)}
    if is_blank(calls := fields.get("tool_calls")):
        fields.pop("tool_calls", None)
    else:
        fields["tool_calls"] = _objects(calls, "a message's tool_calls")
    content = fields.get("content") if fields.get("tool_calls") else fields.setdefault("content", "")
    if isinstance(content, list):
        fields["content"] = [_read_part(part, images) for part in content]
    elif not isinstance(content, str | None):
        raise BadRow(f"a message's content is of type {type(content).__name__}, not text")
    return fields


def _read_part(part: Any, images: bool) -> dict[str, Any]:
    fields = _without_nulls(part) if isinstance(part, dict) else {}
    is_image = fields.get("type", "image" if "image" in fields else None) in _IMAGE_TYPES
    if is_image and images:
        return {"type": "image", "image": source_of(fields)}
    if isinstance(fields.get("text"), str):
        return fields
    if is_image:
        raise BadRow("a message has an image, and images are off", IMAGES_OFF)
    raise BadRow("a message has a part that is neither text nor an image, and audio and video are not supported")


def is_absent(value: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    return value is None or (isinstance(value, float) and value != value)


def parse_cell(text: str, what: str) -> Any:
    """An object in a text cell is JSON, or Python's notation if pandas wrote it."""
    for parse in (lambda text: json.loads(text, strict=False), _python_literal):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise BadRow(f"{what} is not valid JSON")


def object_in(value: Any) -> Any:
    """The object that a table's cell holds as text. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(BadRow):
            return parse_cell(value, "the cell")
    return value


def _python_literal(text: str) -> Any:
    return ast.literal_eval(re.sub(r"\}\r?\n \{", "}, {", text))  # NumPy prints an array without commas


def _plain(value: Any) -> Any:
    """A copy in JSON's types."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, datetime.date):  # Arrow takes text that looks like a date for one
        return value.isoformat().removesuffix("T00:00:00")
    if hasattr(value, "model_dump"):  # from OpenAI's client
        return _plain(value.model_dump(exclude_unset=True))
    return _plain(value.tolist()) if hasattr(value, "tolist") else value


def _items(prompt: Any) -> list[Any]:
    items = _plain(prompt)
    if is_message(items) or is_turn(items):  # `datasets.Sequence` stores a list per field
        lengths = {len(cells) if isinstance(cells, list) else None for cells in items.values()}
        if len(lengths) == 1 and None not in lengths:
            items = [dict(zip(items, cells, strict=True)) for cells in zip(*items.values(), strict=True)]
    if not isinstance(items, list):
        raise BadRow(f"the prompt is of type {type(prompt).__name__}, not text or a list of chat messages")
    return items


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    """One object or a list of them. The whole, or each, may be JSON text."""
    value = parse_cell(value, f"the text of {what}") if isinstance(value, str) else value
    items = [] if value is None else value if isinstance(value, list) else [value]
    objects = [parse_cell(item, f"one of {what}") if isinstance(item, str) else item for item in items]
    if not all(isinstance(item, dict) for item in objects):
        raise BadRow(f"{what} are not JSON objects")
    return objects


def read_tools(value: Any, remarks: list[str]) -> list[dict[str, Any]]:
    if is_absent(value) or is_blank(value) or (isinstance(value, str) and value.strip() in ("[]", "null", "None")):
        return []
    value = _plain(value)
    if isinstance(value, list) and any(map(inspect.isroutine, value)):
        value = [_schema_of(tool) if inspect.isroutine(tool) else tool for tool in value]
    if not _holds_objects(value):  # such as names: the column means something else
        remarks.append("the column 'tools' holds no JSON schemas, so the chat template does not get it.")
        return []
    tools = [tool for tool in _objects(value, "the tools") if tool]
    for function in map(function_of, tools):
        if isinstance(function.get("parameters"), str) and _holds_objects(function["parameters"]):
            function["parameters"] = parse_cell(function["parameters"], "the text of a tool's parameters")  # type: ignore[index]
    return tools


def _holds_objects(value: Any) -> bool:
    if isinstance(value, str):
        return value.lstrip("[\"' \t\r\n").startswith("{")
    return isinstance(value, dict) or (isinstance(value, list) and (not value or any(map(_holds_objects, value))))


def _schema_of(function: Any) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # its errors share no base class
        raise BadRow("a tool is a function that cannot be described", quoted(error, 200)) from None


def _arguments(value: Any) -> dict[str, Any]:
    if is_absent(value) or is_blank(value):
        return {}
    value = parse_cell(value, "the text of chat_template_kwargs") if isinstance(value, str) else _plain(value)
    if value is not None and not (isinstance(value, dict) and all(isinstance(name, str) for name in value)):
        raise BadRow("chat_template_kwargs is not a JSON object", 'Write it like {"enable_thinking": false}.')
    return {name: item for name, item in (value or {}).items() if item is not None}


def _is_padded(items: list[Any], tools: list[dict[str, Any]]) -> bool:
    """Whether the row was copied out of a column store, which shows in a null that no author would write."""
    for item in items:
        if isinstance(item, dict) and item.get("role") == "user" and item.get("tool_calls", ()) is None:
            return True
    parameters = (function_of(tool).get("parameters") for tool in tools)
    return any(
        schema is None or any(schema.get(key, ()) is None for key in _NEVER_NULL)
        for root in parameters
        for schema in _property_schemas(root)
    )


def _property_schemas(schema: Any) -> Iterator[dict[str, Any] | None]:
    if isinstance(schema, dict):
        yield from _property_schemas(schema.get("items"))
        for child in schema["properties"].values() if isinstance(schema.get("properties"), dict) else ():
            if isinstance(child, dict | None):
                yield child
                yield from _property_schemas(child)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _from_turn(turn: dict[str, Any]) -> dict[str, Any]:
    """A message of ShareGPT's `from` and `value`."""
    speaker = str(turn["from"]).strip().lower()
    if speaker == "function_call":
        calls = _objects(turn["value"], "a function_call's calls")
        calls = [call if "function" in call else {"type": "function", "function": call} for call in calls]
        return {"role": "assistant", "tool_calls": calls}
    if speaker not in _SPEAKERS:
        raise BadRow(
            "a turn is from an unknown speaker",
            f"It is {quoted(turn['from'])}. Use human, gpt, system, function_call or observation.",
        )
    return {"role": _SPEAKERS[speaker], "content": turn["value"]}


def _before_last_reply(messages: Messages, remarks: list[str]) -> Messages:
    """A whole conversation as a prompt: it ends before the last reply, which the policy is to write."""
    if messages and messages[-1]["role"] == "assistant":
        remarks.append("the conversation ends with the assistant's reply, which is left out of the prompt.")
    while messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    return [] if all(message["role"] == "system" for message in messages) else messages


def _with_system(messages: Messages, system: Any, remarks: list[str]) -> Messages:
    if not messages or is_absent(system) or is_blank(system):
        return messages
    if messages[0]["role"] != "system":
        return [_read_message({"role": "system", "content": _plain(system)}), *messages]
    if messages[0]["content"] != system:
        remarks.append("the conversation has a system turn of its own, so the column 'system' is not used.")
    return messages
