"""Reads a row's messages, tools and template arguments, in the forms that data sets hold them in."""

import inspect
from collections.abc import Iterator
from typing import Any

from async_rlhf.data.cells import is_absent, objects_in, parse_cell, plain, without_nulls
from async_rlhf.data.dialects import translated, wrapped
from async_rlhf.data.image_reader import raw_image
from async_rlhf.data.rows import BadRow, is_blank, is_message, is_turn, quoted
from async_rlhf.text.chat_template import function_of, text_of
from async_rlhf.types import Chat, Messages

_NEVER_NULL = ("type", "enum", "items", "properties")  # in a JSON Schema
_IMAGE_TYPES = ("image", "image_url", "input_image")
IMAGES_OFF = "Images need a vision model and --data.max_images_per_prompt."


def read_chat(cell: Any, tools: Any, arguments: Any, remarks: list[str], *, images: bool, weighted: bool) -> Chat:
    """The chat in a row's cells. With `weighted`, a reply that is marked as not to train has `"weight": 0`."""
    from_arrays = hasattr(cell, "tolist")  # as pandas reads a column store
    items, tools, arguments = _items(cell), read_tools(tools, remarks), _arguments(arguments)
    if from_arrays or _is_padded(items, tools):
        items, tools, arguments = map(without_nulls, (items, tools, arguments))
    messages = [_read_message(message, images) for message in translated(items, weighted=weighted)]
    if any(map(is_turn, items)) or any(isinstance(item, dict) and item.get("function_call") for item in items):
        tools = wrapped(tools)
    return Chat(messages, tools or None, arguments)


def is_sharegpt(cell: Any) -> bool:
    return any(map(is_turn, _items(cell)))


def before_last_reply(messages: Messages) -> Messages:
    """A whole conversation as a prompt: it ends before the last reply, which the policy is to write."""
    while messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    return [] if all(message["role"] == "system" for message in messages) else messages


def after_earlier(earlier: Messages, messages: Messages) -> Messages:
    """The messages with a row's system prompt and history before them. A system message of their own stays first."""
    if not (earlier and messages and messages[0]["role"] == "system"):
        return earlier + messages if messages else []
    if earlier[0]["role"] != "system":
        return [messages[0], *earlier, *messages[1:]]
    if text_of(earlier[0]["content"]).strip() not in text_of(messages[0]["content"]):
        raise BadRow(
            "the chat has a system message, and the column 'system' holds another",
            "Keep one of them, or add --data.ignore_keys system.",
        )
    return [messages[0], *earlier[1:], *messages[1:]]


def read_messages(messages: Any, images: bool) -> Messages:
    """The messages of a chat. Image parts are allowed only with `images`, and then hold raw images."""
    return [_read_message(message, images) for message in _items(messages)]


def _read_message(message: Any, images: bool = False) -> dict[str, Any]:
    """A message without null fields, which templates mistake for values. Only a tool call may lack content."""
    if not is_message(message) or not isinstance(message["role"], str):
        raise BadRow(
            "a prompt or a response is a list, but not of chat messages",
            'Write it as text, or each item like {"role": "user", "content": "Hello"}.',
        )
    fields = {key: value for key, value in message.items() if not is_absent(value)}
    if is_blank(calls := fields.get("tool_calls")):
        fields.pop("tool_calls", None)
    else:
        fields["tool_calls"] = objects_in(calls, "a message's tool_calls")
    content = fields.get("content") if fields.get("tool_calls") else fields.setdefault("content", "")
    if isinstance(content, list):
        fields["content"] = [_read_part(part, images) for part in content]
    elif not isinstance(content, str | None):
        raise BadRow(f"a message's content is of type {type(content).__name__}, not text")
    return fields


def _read_part(part: Any, images: bool) -> dict[str, Any]:
    fields = without_nulls(part) if isinstance(part, dict) else {}
    is_image = fields.get("type", "image" if "image" in fields else None) in _IMAGE_TYPES
    if is_image and images:
        return {"type": "image", "image": raw_image(fields)}
    if isinstance(fields.get("text"), str):
        return fields
    if is_image:
        raise BadRow("a message has an image, and images are off", IMAGES_OFF)
    raise BadRow("a message has a part that is neither text nor an image, and audio and video are not supported")


def _items(prompt: Any) -> list[Any]:
    items = plain(prompt)
    if is_message(items) or is_turn(items):  # `datasets.Sequence` stores a list per field
        lengths = {len(cells) if isinstance(cells, list) else None for cells in items.values()}
        if len(lengths) == 1 and None not in lengths:
            items = [dict(zip(items, cells, strict=True)) for cells in zip(*items.values(), strict=True)]
    if not isinstance(items, list):
        remedy = "Name one of its fields with a dot, like input.messages." * isinstance(items, dict)
        raise BadRow(f"the prompt is of type {type(prompt).__name__}, not text or a list of chat messages", remedy)
    return items


def read_tools(value: Any, remarks: list[str]) -> list[dict[str, Any]]:
    if is_absent(value) or is_blank(value) or (isinstance(value, str) and value.strip() in ("[]", "null", "None")):
        return []
    value = plain(value)
    if isinstance(value, list) and any(map(inspect.isroutine, value)):
        value = [_schema_of(tool) if inspect.isroutine(tool) else tool for tool in value]
    if not _holds_objects(value):  # such as names: the column means something else
        remarks.append("the column 'tools' holds no JSON schemas, so the chat template does not get it.")
        return []
    tools = [tool for tool in objects_in(value, "the tools") if tool]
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
    value = parse_cell(value, "the text of chat_template_kwargs") if isinstance(value, str) else plain(value)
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
