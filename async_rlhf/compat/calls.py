"""What the forms of reward file share: a loaded file, and calls by keyword."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from async_rlhf.types import Outcome, Sample

Function = Callable[..., Any]
AwaitAll = Callable[[Sequence[Any]], list[Any]]  # awaits those results that need it


class RewardCall(NamedTuple):
    """A reward file, ready to be called."""

    call: Callable[[Sequence[Sample], AwaitAll], list[Outcome]]
    takes_groups: bool = False  # a call holds all the samples of a prompt, and not one
    reads_label: bool = True
    notice: str = ""  # a choice made for the user, who is told


def public_functions(module: ModuleType) -> dict[str, Function]:
    """The module's public functions, by name. A function with two names counts once."""
    found: dict[int, tuple[str, Function]] = {}
    for name, value in vars(module).items():
        if callable(value) and not isinstance(value, type) and not name.startswith("_"):
            found.setdefault(id(value), (name, value))
    return dict(found.values())


def parameters(function: Function) -> dict[str, inspect.Parameter]:
    """The function's parameters by name, without *args and **kwargs."""
    return {p.name: p for p in _all_parameters(function) if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def takes_any_keyword(function: Function) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in _all_parameters(function))


def unmet(function: Function, offered: Collection[str]) -> list[str]:
    """The required parameters that are not on offer."""
    return [name for name, p in parameters(function).items() if p.default is p.empty and name not in offered]


def call_with(function: Function, offered: Mapping[str, Any]) -> Any:
    """Pass as many of the keywords as the function takes."""
    names = offered if takes_any_keyword(function) else parameters(function)
    return function(**{name: value for name, value in offered.items() if name in names})


def _all_parameters(function: Function) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # compiled code may have no signature
        return []
