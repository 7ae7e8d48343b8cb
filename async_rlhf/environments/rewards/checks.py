"""Refuses at the start a user's function or file that could only fail on every call."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from async_rlhf.errors import OptionsError, RewardError


def check_callable(function: object, keyword: str, argument: str) -> None:
    """Refuses what a Python caller has passed as `keyword`, unless it is a function of one argument."""
    if not callable(function):
        raise OptionsError(f"{keyword}= must be a function of one {argument}, not a {type(function).__name__}.")
    if keyword == "reward" and (
        names := _parameter_names(function) & {"completions", "completion_ids", "solution_str"}
    ):
        raise OptionsError(
            f"reward= must be a function of one sample, but this one takes {min(names)}, as for TRL or verl. Put it in "
            "a file, and name that with --reward.remote_url."
        )
    if problem := _mismatch(function, 1):
        raise OptionsError(f"{keyword}= must be a function of one {argument}: {problem}.")


def check_defined(function: Callable[..., Any], name: str, *arguments: str) -> None:
    """Refuses a function from a user's file that cannot be called with these arguments."""
    if problem := _mismatch(function, len(arguments)):
        raise RewardError(f"its function cannot be called as {name}({', '.join(arguments)}): {problem}.")


def find_file(path: str | Path, flag: str) -> str:
    """The file's absolute path, which stays right if the application changes its folder. Blocking."""
    found = os.path.abspath(os.path.expanduser(path))
    if not os.path.isfile(found):
        raise OptionsError(f"{flag} names the file {found}, which does not exist.")
    return found


def _parameter_names(function: Callable[..., Any]) -> set[str]:
    try:
        return set(inspect.signature(function, follow_wrapped=False).parameters)
    except ValueError:
        return set()


def _mismatch(function: Callable[..., Any], count: int) -> str | None:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*[None] * count)
    except TypeError as error:
        return str(error)
    except ValueError:
        pass  # compiled code may have no signature
    return None
