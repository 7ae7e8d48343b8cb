"""Translates the ways in which data sets write a chat into OpenAI's messages, which chat templates read.

ShareGPT, LLaMA-Factory, ms-swift, axolotl and Anthropic each have their own roles, parts and marks. A message that is
already in OpenAI's form stays as it is.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from async_rlhf.data.cells import is_absent, is_empty, object_in, objects_in, plain, text_if_number
from async_rlhf.data.rows import BadRow, is_blank, is_exchange, is_part_of_a_chat, is_turn, quoted
from async_rlhf.text.chat_template import THOUGHT_KEYS
from async_rlhf.types import Messages

_CALL = "tool_call"
_ROLES = {
    **dict.fromkeys(("human", "user", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", "assistant"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython", "tool"), "tool"),
    **dict.fromkeys(("function_call", _CALL), _CALL),
    **dict.fromkeys(("system", "developer"), "system"),
}
_WEIGHTS = ("weight", "loss", "loss_weight", "loss_scale", "train", "training")
_PARTIAL_WEIGHTS = ("train_detail", "training_detail")
_BESIDE_A_TURN = (*THOUGHT_KEYS, "tool_calls", "tool_call_id", "function_call")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def translated(items: list[Any], *, weighted: bool) -> list[Any]:
    """The items as messages. With `weighted`, a reply that its author has marked as not to train has `"weight": 0`."""
    messages: list[Any] = []
    after_a_call = False
    for item in _single_turns(items):
        if not isinstance(item, dict) or not isinstance((message := _message(item)).get("role"), str):
            messages.append(item)  # reading it says what is wrong
            continue
        is_call = message["role"] == _CALL
        if is_call:
            message = _calling(message)
        if weighted and message["role"] == "assistant" and not _is_trained(item):
            message["weight"] = 0
        last = messages[-1] if messages and isinstance(messages[-1], dict) else {}
        # The words before a call, and calls in a row, are one turn of the model.
        if is_call and last.get("role") == "assistant" and (after_a_call or _is_off(last) == _is_off(message)):
            _add(last, message)
        elif _is_a_thought_alone(last) and message["role"] == "assistant" and isinstance(message.get("content"), str):
            if _is_off(last) != _is_off(message):
                raise BadRow("only one of a thought and its reply is to be trained", "Mark both in the same way.")
            last |= {**message, "content": last["content"] + message["content"]}
        else:
            messages += _without_other_parts(message)
        after_a_call = is_call
    return messages


def history_of(cell: Any) -> list[Any]:
    """The turns in a column `history`, which holds pairs of a prompt and its reply, or messages."""
    items = plain(object_in(cell, "["))
    if isinstance(items, list) and all(isinstance(item, dict) for item in items):
        return items
    if not (isinstance(items, list) and all(isinstance(item, list) and len(item) == 2 for item in items)):
        raise BadRow(
            "the column 'history' holds neither pairs of a prompt and its reply nor messages",
            "If it is no part of the chat, add --data.ignore_keys history.",
        )
    return [{"human": prompt, "assistant": reply} for prompt, reply in items]


def wrapped(functions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Tools or calls in OpenAI's form. ShareGPT and OpenAI's old `functions` give the bare function."""
    return [each if "function" in each else {"type": "function", "function": each} for each in functions]


def is_chat(items: Any) -> bool:
    """Whether a value is a list of messages, and not of records that happen to have their keys."""
    if not (isinstance(items, list) and items and all(map(is_part_of_a_chat, items))):
        return False
    return any(is_exchange(item) or _role_of(item) for item in items)


def _role_of(item: dict[str, Any]) -> str | None:
    return _ROLES.get(str(item.get("role", item.get("from"))).strip().lower())


def ends_with_a_reply(cell: Any) -> bool:
    last = cell[-1] if isinstance(cell, list | tuple) and cell else None
    if not isinstance(last, dict):
        return False
    return _role_of(last) in ("assistant", _CALL) or (is_exchange(last) and not is_empty(last["assistant"]))


def _single_turns(items: list[Any]) -> Iterator[Any]:
    for item in items:
        if not is_exchange(item):
            yield item
            continue
        for role, key in (("system", "system"), ("user", "human"), ("assistant", "assistant")):
            if not (is_absent(item.get(key)) or is_blank(item[key])):
                yield {"role": role, "content": text_if_number(item[key])}


def _message(item: dict[str, Any]) -> dict[str, Any]:
    """The item as a message, with OpenAI's spelling of its role. An unknown one is kept: a template may know it."""
    if is_turn(item):
        if (role := _ROLES.get(str(item["from"]).strip().lower())) is None:
            raise BadRow(
                "a turn is from an unknown speaker",
                f"It is {quoted(item['from'])}. Use human, gpt, system, function_call or observation.",
            )
        message = {"role": role, "content": item["value"], **{k: item[k] for k in _BESIDE_A_TURN if k in item}}
    elif isinstance(item.get("role"), str):
        message = {**item, "role": _ROLES.get(item["role"].strip().lower(), item["role"])}
    else:
        return item
    if not is_empty(call := message.pop("function_call", None)):
        message["tool_calls"] = _calls(call) + _calls(message.get("tool_calls") or None)
    for key in THOUGHT_KEYS:
        if isinstance(message.get(key), list):
            message[key] = _as_text(message[key])
    if is_empty(message.get("content")) and isinstance(message.get("refusal"), str):
        message["content"] = message["refusal"]
    if message["role"] == "tool" and _is_data(message.get("content")):
        message["content"] = json.dumps(message["content"], ensure_ascii=False, default=str)
    return message


def _is_data(content: Any) -> bool:
    """Whether a tool's result is a JSON value, and neither text nor parts."""
    if isinstance(content, list):
        return not all(isinstance(part, dict) and part.keys() & {"type", "text", "image"} for part in content)
    return not (isinstance(content, str) or is_absent(content))


def _calling(message: dict[str, Any]) -> dict[str, Any]:
    """The assistant's message for one whose content is calls. A thought may stand before them."""
    content = message.get("content")
    result = {key: value for key, value in message.items() if key != "content"} | {"role": "assistant"}
    if isinstance(content, str):
        if thought := _THOUGHT.match(content):
            _add(result, {"reasoning_content": thought[1].strip()})
            content = content[thought.end() :]
        if content.rstrip().endswith("</tool_call>") and is_blank(_TAGGED_CALL.sub("", content)):
            content = _TAGGED_CALL.findall(content)
    _add(result, {"tool_calls": _calls(content)})
    return result


def _calls(value: Any) -> list[dict[str, Any]]:
    return wrapped(objects_in(value, "a function_call's calls"))


def _add(message: dict[str, Any], more: dict[str, Any]) -> None:
    """Give a message the calls and the thought of another."""
    if calls := more.get("tool_calls"):
        message["tool_calls"] = objects_in(message.get("tool_calls") or None, "a message's tool_calls") + calls
    for thought in filter(None, map(more.get, THOUGHT_KEYS)):
        key = next((key for key in THOUGHT_KEYS if message.get(key)), THOUGHT_KEYS[0])
        message[key] = f"{message[key]}\n{thought}" if message.get(key) else thought


def _without_other_parts(message: dict[str, Any]) -> Messages:
    """Parts that hold a thought or a call become fields, and those that hold a result become messages."""
    if not isinstance(parts := message.get("content"), list):
        return [message]
    kept, results = [], []
    for part in parts:
        kind, value = (part.get("type"), part.get("value")) if isinstance(part, dict) else (None, None)
        if kind in ("reasoning", "thinking"):
            thought = next(filter(None, map(part.get, ("value", kind, "text", "content", "summary"))), "")
            _add(message, {"reasoning_content": _as_text(thought)})
        elif kind == _CALL and value:
            _add(message, {"tool_calls": _calls(value)})
        elif kind == "tool_use":
            function = {"name": part.get("name"), "arguments": part.get("input") or {}}
            _add(message, {"tool_calls": [{"id": part.get("id"), "type": "function", "function": function}]})
        elif kind == "tool_result":
            results.append({"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": part.get("content")})
        elif value is not None and kind in ("text", "image", "image_url"):
            kept.append({"type": "text", "text": value} if kind == "text" else {"type": "image", "image": value})
        else:
            kept.append(part)
    if kept or not parts:
        return [*results, {**message, "content": kept}]
    return results or [{**message, "content": None}]


def _as_text(thought: Any) -> str:
    """A thought as text. It may be given as a list of parts."""
    parts = thought if isinstance(thought, list) else [thought]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise BadRow("a message has a thought that is not text")
    return "".join(map(str, texts))


def _is_trained(item: dict[str, Any]) -> bool:
    """Whether a reply is to be trained, by the marks on it and on its parts."""
    lists = (item.get(key) for key in ("content", "value", *THOUGHT_KEYS))
    parts = [part for each in lists if isinstance(each, list) for part in each if isinstance(part, dict)]
    marks = {_is_marked_to_train(part) for part in parts}
    if len(marks) > 1 or not all(is_empty(item.get(key)) for key in _PARTIAL_WEIGHTS):
        raise BadRow("only a part of a reply is to be trained", "Replies are trained whole, so mark all of it or none.")
    return _is_marked_to_train(item) and False not in marks


def _is_marked_to_train(item: dict[str, Any]) -> bool:
    marks = {key: str(item[key]).strip().lower() for key in _WEIGHTS if not is_empty(item.get(key))}
    for key, mark in marks.items():
        if mark not in ("0", "0.0", "false", "1", "1.0", "true"):
            raise BadRow(f"a reply's {key!r} is neither 0 nor 1", "All replies that are trained weigh the same.")
    return not any(mark in ("0", "0.0", "false") for mark in marks.values())


def _is_a_thought_alone(message: dict[str, Any]) -> bool:
    """Whether a message holds only the next reply's thought, as ms-swift may write it."""
    content = message.get("content") if message.get("role") == "assistant" and not message.get("tool_calls") else None
    return isinstance(content, str) and content.rstrip().endswith("</think>")


def _is_off(message: dict[str, Any]) -> bool:
    return bool(message.get("weight") == 0)
