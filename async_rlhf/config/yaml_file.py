"""Read options from YAML as editors save it.

Scalars stay text until the option's own type reads them. So `1e-5` is a number, `off` is a choice and `007` is a
name, where YAML 1.1 would give a string, False and 7.
"""

import codecs
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from async_rlhf.config.names import ALIASES, unknown_option
from async_rlhf.config.tree import OPTIONS, SECTIONS
from async_rlhf.config.values import flatten
from async_rlhf.errors import OptionsError

MAX_BYTES = 1 << 18
_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_options(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The file's values by dotted name."""
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise OptionsError(f"Cannot read the --config file {path}: {error.strerror}.") from None
    try:
        if len(raw) > MAX_BYTES:
            raise OptionsError("It is over 256 KiB, so it is not a file of options.")
        return flatten(_read(_decode(raw)))
    except OptionsError as error:
        raise OptionsError(f"{path}: {error}") from None
    except RecursionError:
        raise OptionsError(f"{path}: It is nested too deeply to be a file of options.") from None


def _decode(raw: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and 0 in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        # Guessing among code pages could silently change a template or a path.
        line = raw.count(b"\n", 0, error.start) + 1
        raise OptionsError(f"line {line}: The text is not UTF-8 or UTF-16. Save the file as UTF-8.") from None


def _compose(text: str) -> list[yaml.Node]:
    has_indenting_spaces = re.search(r"^\t* +[^\s#]", text, re.MULTILINE)
    while True:
        try:
            return list(yaml.compose_all(text, yaml.SafeLoader))
        except yaml.MarkedYAMLError as error:
            at, problem = error.problem_mark.index if error.problem_mark else 0, error.problem or ""
        except yaml.YAMLError:
            raise OptionsError("It holds control characters, so it is not a YAML file.") from None

        # YAML forbids most tabs. They are mended only where it objects, so that those in a template stay.
        before, rest = text[:at], text[at:].lstrip("\t")
        line, tabs = before.count("\n") + 1, len(text) - at - len(rest)
        if not tabs:
            raise OptionsError(f"line {line}: This is not valid YAML ({problem}). {_syntax_advice(text)}")
        indents = not before.rpartition("\n")[2].strip() and re.match(r"[ \t]*[^\s#]", rest)
        if indents and has_indenting_spaces:
            raise OptionsError(f"line {line}: The file is indented with both tabs and spaces. Use spaces.")
        text = before + "  " * tabs + rest


def _syntax_advice(text: str) -> str:
    """The parser's own message is not used, since it quotes the line, which may hold a secret."""
    if text.lstrip().startswith("```"):
        return "Remove the lines with ``` around it."
    if stray := re.search(r"(?:^ *|:)\xa0", text, re.MULTILINE):
        line = text.count("\n", 0, stray.start()) + 1
        return f"Line {line} has a no-break space, as text from a web page does. Type a plain one."
    return "Check the indentation, and put single quotes around text that holds braces, a colon or a backslash."


def _read(text: str) -> dict[str, Any]:
    documents = [node for node in _compose(re.sub(r"\r\n?", "\n", text)) if not _is_null(node)]
    if len(documents) > 1:
        raise _error(documents[1], "A second YAML document starts here. Keep one.")
    if documents and not isinstance(documents[0], yaml.MappingNode):
        raise _error(documents[0], "Expected sections of options, such as `actor:`.")
    values: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for name, key, node in _walk(documents[0], "") if documents else ():
        if name in lines:
            raise _error(key, f"{name} was already given on line {lines[name]}. Keep one of them.")
        values[name], lines[name] = _value(name, node), key.start_mark.line + 1
    return values


def _walk(section: yaml.Node, prefix: str) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    for key, node in _entries(section):
        name = prefix + key.value
        if name in SECTIONS and isinstance(node, yaml.MappingNode):
            yield from _walk(node, f"{name}.")
        elif name in OPTIONS or name in ALIASES or name in SECTIONS:
            yield name, key, node
        else:
            raise _error(key, unknown_option(name, flag=False))


def _entries(mapping: yaml.Node) -> list[tuple[yaml.Node, yaml.Node]]:
    """A mapping's pairs, with those that it merges by `<<` and does not override."""
    if not isinstance(mapping, yaml.MappingNode) or any(not isinstance(k, yaml.ScalarNode) for k, _ in mapping.value):
        raise _error(mapping, "Expected lines of `name: value`.")
    entries = [(key, node) for key, node in mapping.value if key.value != "<<"]
    for merged in (node for key, node in mapping.value if key.value == "<<"):
        for source in merged.value if isinstance(merged, yaml.SequenceNode) else [merged]:
            taken = {key.value for key, _ in entries}
            entries += [(key, node) for key, node in _entries(source) if key.value not in taken]
    return entries


def _value(name: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_scalar(name, item) for item in node.value]
    if isinstance(node, yaml.MappingNode) and name == "reward.weights":
        return [f"{key.value}={_scalar(name, item)}" for key, item in _entries(node)]
    return _scalar(name, node)


def _scalar(name: str, node: yaml.Node) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise _error(node, f"{name} takes a plain value. Quote text that starts with a bracket.")
    if _is_null(node):
        return None
    is_float = node.tag.endswith(":float")
    return re.sub(r"\.(?=inf|nan)", "", node.value, flags=re.IGNORECASE) if is_float else node.value


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _error(node: yaml.Node, message: str) -> OptionsError:
    return OptionsError(f"line {node.start_mark.line + 1}: {message}")
