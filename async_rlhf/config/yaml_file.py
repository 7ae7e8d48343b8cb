"""Read options from YAML as editors save it.

Scalars stay text until the option's own type reads them. So `1e-5` is a number, `off` is a choice and `007` is a
name, where YAML 1.1 would give a string, False and 7.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from async_rlhf.config.names import ALIASES, KNOWN_SECTIONS, unknown_option
from async_rlhf.config.values import flatten
from async_rlhf.config.yaml_loader import Loader, error_at
from async_rlhf.errors import OptionsError
from async_rlhf.options.tree import OPTIONS

MAX_BYTES = 1 << 18
_JSON_KEYS = {name.rpartition(".")[2] for name, option in OPTIONS.items() if option.type == dict[str, Any]}


def read_options(path: str | os.PathLike[str], algorithm: str = "rl") -> dict[str, Any]:
    """The file's values by dotted name."""
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise OptionsError(f"Cannot read the --config file {path}: {error.strerror}.") from None
    try:
        if len(raw) > MAX_BYTES:
            raise OptionsError("It is over 256 KiB, so it is not a file of options.")
        return flatten(_read(_compose(raw)), algorithm)
    except OptionsError as error:
        raise OptionsError(f"{path}: {error}") from None


def _compose(raw: bytes) -> list[yaml.Node]:
    try:
        # JSON's encodings are YAML's. Guessing among code pages could silently change a template or a path.
        text = re.sub(r"\r\n?", "\n", raw.decode(json.detect_encoding(raw)))
        return [node for node in yaml.compose_all(text, Loader) if not _is_null(node)]
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise OptionsError(f"line {line}: The text is not UTF-8 or UTF-16. Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line, problem = error.problem_mark.line + 1 if error.problem_mark else 1, error.problem or ""
        if "'\\t' that cannot start" in problem:
            raise OptionsError(f"line {line}: The file is indented with both tabs and spaces. Use spaces.") from None
        raise OptionsError(f"line {line}: This is not valid YAML ({problem}). {_syntax_advice(text)}") from None
    except yaml.YAMLError:
        raise OptionsError("It holds control characters, so it is not a YAML file.") from None
    except (ValueError, OverflowError):  # the scanner lets these through, as from the escape "\UFFFFFFFF"
        raise OptionsError(f"This is not valid YAML. {_syntax_advice(text)}") from None


def _syntax_advice(text: str) -> str:
    """The parser's own message is not used, since it quotes the line, which may hold a secret."""
    if text.lstrip().startswith("```"):
        return "Remove the lines with ``` around it."
    if stray := re.search(r"(?:^ *|:)\xa0", text, re.MULTILINE):
        line = text.count("\n", 0, stray.start()) + 1
        return f"Line {line} has a no-break space, as text from a web page does. Type a plain one."
    return "Check the indentation, and put single quotes around text that holds braces, a colon or a backslash."


def _read(documents: list[yaml.Node]) -> dict[str, Any]:
    if len(documents) > 1:
        raise error_at(documents[1], "A second YAML document starts here. Keep one.")
    if documents and not isinstance(documents[0], yaml.MappingNode):
        raise error_at(documents[0], "Expected sections of options, such as `actor:`.")
    values: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for name, key, node in _walk(documents[0], "") if documents else ():
        if name in lines:
            raise error_at(key, f"{name} was already given on line {lines[name]}. Keep one of them.")
        values[name], lines[name] = _value(name, node), key.start_mark.line + 1
    return values


def _walk(section: yaml.Node, prefix: str) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    for key, node in section.value:
        name = prefix + key.value
        if name in KNOWN_SECTIONS and isinstance(node, yaml.MappingNode):
            yield from _walk(node, f"{name}.")
        elif name in OPTIONS or name in ALIASES or name in KNOWN_SECTIONS:
            yield name, key, node
        else:
            raise error_at(key, unknown_option(name, flag=False))


def _value(name: str, node: yaml.Node) -> Any:
    if name == "environments":
        return _nested(name, node)
    if isinstance(node, yaml.MappingNode) and name in OPTIONS and OPTIONS[name].is_json:
        return _json(name, node)
    if isinstance(node, yaml.SequenceNode):
        return [_scalar(name, item) for item in node.value]
    if isinstance(node, yaml.MappingNode) and name == "reward.weights":
        return [f"{key.value}={_scalar(name, item)}" for key, item in node.value]
    return _scalar(name, node)


def _nested(name: str, node: yaml.Node) -> Any:
    """Lists and mappings as they are written, for an option that holds options."""
    if isinstance(node, yaml.SequenceNode):
        return [_nested(name, item) for item in node.value]
    if not isinstance(node, yaml.MappingNode):
        return _scalar(name, node)
    if name.rpartition(".")[2] in _JSON_KEYS:
        return _json(name, node)
    values = {}
    for key, item in node.value:
        if key.value in values:
            raise error_at(key, f"{name}.{key.value} is given twice. Keep one of them.")
        values[key.value] = _nested(f"{name}.{key.value}", item)
    return values


def _json(name: str, node: yaml.Node) -> Any:
    """No option's type reads what is inside, so YAML's own types stand."""
    try:
        return yaml.constructor.SafeConstructor().construct_document(node)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError):  # the last two from a tag such as `!!bool x`
        raise error_at(node, f"{name} holds something that JSON cannot. Quote such values.") from None


def _scalar(name: str, node: yaml.Node) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise error_at(node, f"{name} takes a plain value. Quote text that starts with a bracket.")
    if _is_null(node):
        return None
    # YAML forbids a tab in bare text, so it counts as the editor's spacing.
    text = node.value if node.style else node.value.replace("\t", "  ")
    is_float = node.tag.endswith(":float")
    return re.sub(r"\.(?=inf|nan)", "", text, flags=re.IGNORECASE) if is_float else text


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")
