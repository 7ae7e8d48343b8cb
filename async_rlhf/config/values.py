"""Converts options between nested and dotted form, and explains a bad value."""

import contextlib
import difflib
import os
from collections.abc import Iterator, Mapping
from typing import Any, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from async_rlhf.config.names import ALIASES, KNOWN_SECTIONS, resolve_aliases, unknown_option
from async_rlhf.errors import OptionsError
from async_rlhf.options.base import Section, conceal
from async_rlhf.options.commands import spelt_for
from async_rlhf.options.tree import OPTIONS, Option

_REQUIREMENTS = {
    "greater_than": "must be above {gt:g}",
    "greater_than_equal": "must be at least {ge:g}",
    "less_than": "must be below {lt:g}",
    "less_than_equal": "must be at most {le:g}",
    "finite_number": "must be a finite number",
    "value_error": "{error}",
    "too_long": "takes two numbers",
    "missing": "takes two numbers",
    "tuple_type": "takes two numbers",
    "string_too_short": "must not be empty",
    "too_short": "must not be empty",
}
_KINDS = {"int": "must be a whole number", "float": "must be a number", "bool": "must be true or false"}


def flatten(tree: Mapping[str, Any], algorithm: str = "rl") -> dict[str, Any]:
    """Turn nested sections, dotted keys or a mix of both into a value per option."""
    values: dict[str, Any] = {}
    for name, value in _walk(tree, ""):
        if name in values:
            raise OptionsError(f"{name} is given twice. Keep one of them.")
        values[name] = value
    return resolve_aliases(values, algorithm)


def _walk(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        name = f"{prefix}{key}"
        if isinstance(value, Section):
            value = value.model_dump(exclude_unset=True)
        if name in OPTIONS or name in ALIASES:
            yield name, value
        elif name not in KNOWN_SECTIONS:
            raise OptionsError(unknown_option(name, flag=False))
        elif isinstance(value, Mapping):
            yield from _walk(value, f"{name}.")
        elif value is not None:  # a section whose lines are all commented out
            example = next(option for option in (*OPTIONS, *ALIASES) if option.startswith(f"{name}."))
            if name == "model":
                example = "model.model_name_or_path, which in RL is actor.model_name_or_path"
            raise OptionsError(f"{name} is a section and takes no value. It holds options such as {example}.")


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in values.items():
        *path, leaf = name.split(".")
        section = tree
        for part in path:
            section = section.setdefault(part, {})
        section[leaf] = value
    return tree


def tidy(option: Option, value: Any) -> Any:
    """Accept the usual ways to write a value that pydantic does not, and refuse one that it would misread."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str) and value == "" and option.optional:
        return None
    if value is False and "off" in option.choices:  # YAML 1.1 parsers read a bare `off` so
        return "off"
    if isinstance(value, bool) and option.type in (int, float):
        return str(value)
    if isinstance(value, str) and option.type is int and "e" in value.lower():
        with contextlib.suppress(ValueError):
            return float(value)
    if isinstance(value, str) and get_origin(option.type) is tuple:
        return value.replace(",", " ").split()
    return value


def explain(error: ValidationError, values: Mapping[str, Any]) -> list[str]:
    """One sentence for each option that pydantic refused."""
    problems: dict[str, str] = {}
    for details in error.errors():
        path = ".".join(map(str, details["loc"])) + "."
        option = next(option for name, option in OPTIONS.items() if path.startswith(f"{name}."))
        flag = "--" + spelt_for(str(values.get("algo.name", "rl")), option.name)
        problems.setdefault(option.name, f"{flag} {_explain_one(option, values.get(option.name), details)}")
    return list(problems.values())


def _explain_one(option: Option, value: Any, details: ErrorDetails) -> str:
    if value is None:
        return f"{'is required' if option.field.is_required() else 'needs a value'}. {option.doc}"
    advice = ""
    if option.choices:
        requirement = f"must be {'one of ' if len(option.choices) > 1 else ''}{', '.join(option.choices)}"
        if guess := difflib.get_close_matches(str(value).lower(), option.choices, n=1):
            advice = f" Did you mean {guess[0]}?"
    elif details["type"] in _REQUIREMENTS:
        requirement = _REQUIREMENTS[details["type"]].format(**details.get("ctx", {}))
    else:
        requirement = _KINDS.get(details["type"].partition("_")[0], "must be one piece of text")
    if option.name == "logger.wandb.key":
        return f"{requirement}."
    return f"{requirement}, not {quote(value)}.{advice}"


def quote(value: Any) -> str:
    """A user's value, made short and safe for a message."""
    words = value if isinstance(value, list | tuple) else [value]
    text = " ".join(conceal(str(word)) for word in words)
    return repr(text if len(text) <= 60 else f"{text[:57]}...")
