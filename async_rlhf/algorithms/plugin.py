"""A user's own `advantage` and `loss`: loading them from a file, and calling them so that a fault names their line."""

import functools
import importlib.machinery
import importlib.util
import inspect
import os
import reprlib
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from async_rlhf.errors import OptionsError
from async_rlhf.tasks import IMPORTING

UserFunction = Callable[[Any], Any]

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_INSTALLED = {"site-packages", "dist-packages"}
_SPREAD = "If it divides by their spread, add a small number to that."


@dataclass(frozen=True)
class UserFunctions:
    """The user's own `advantage` and `loss`. Where one is None, the options choose a built-in one."""

    advantage: UserFunction | None = None
    loss: UserFunction | None = None

    def given(self) -> dict[str, UserFunction]:
        return {name: function for name, function in vars(self).items() if function is not None}


def load_plugin(path: str) -> UserFunctions:
    """Run the file of --algo.plugin in this process. Like a script, it may import the files beside it. Blocking."""
    file = Path(path).absolute()
    if not file.is_file():
        raise OptionsError(f"--algo.plugin names the file {file}, which does not exist.")
    loader = importlib.machinery.SourceFileLoader("async_rlhf_plugin", str(file))
    spec = importlib.util.spec_from_file_location(loader.name, file, loader=loader)
    assert spec
    module = importlib.util.module_from_spec(spec)
    with IMPORTING:
        before = set(sys.modules)
        sys.path.insert(0, str(file.parent))
        sys.modules[loader.name] = module  # dataclasses look their module up
        try:
            loader.exec_module(module)
        except (Exception, SystemExit) as error:
            raise OptionsError(f"--algo.plugin {path} cannot be loaded.\n{_users_traceback(error)}") from error
        finally:
            sys.path.remove(str(file.parent))
            del sys.modules[loader.name]
            # The next plugin may have other files of the same names. Modules that are not listed travel by value.
            for name in modules_in(file.parent).keys() - before:
                del sys.modules[name]
    functions = UserFunctions(getattr(module, "advantage", None), getattr(module, "loss", None))
    if not functions.given():
        raise OptionsError(f"--algo.plugin {path} must define advantage(rewards), loss(actions) or both.")
    return functions


def modules_in(folder: Path) -> dict[str, ModuleType]:
    """The loaded modules that a script in this folder would import from it, unless they are installed ones."""
    if _INSTALLED & set(folder.parts):
        return {}
    entries = {entry.name for entry in folder.glob("*")} - {"async_rlhf"}
    found = {}
    for name, module in list(sys.modules.items()):
        file, top = getattr(module, "__dict__", {}).get("__file__"), name.partition(".")[0]
        if isinstance(file, str) and file.endswith(".py") and module.__name__ == name:
            paths = [(folder / entry).resolve() for entry in entries & {top, f"{top}.py"}]
            if any(Path(file).resolve().is_relative_to(path) for path in paths):
                found[name] = module
    return found


def call_advantage(function: UserFunction, rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """One group's relative rewards."""
    given = f"the rewards {reprlib.repr(rewards.tolist())}"
    result = call(function, "advantage", rewards.copy(), f"It was given {given}.")
    try:
        values = np.asarray(result, dtype=np.float64)
    except (TypeError, ValueError, RuntimeError):
        values = np.empty(0)
    if values.shape != rewards.shape:
        raise misfit(function, "advantage", f"must return a number for each of {given}, but gave {described(result)}.")
    if not np.isfinite(values).all():
        problem = f"gave {reprlib.repr(values.tolist())} for {given}."
        hint = "A group may be down to one reward." if len(rewards) == 1 else _SPREAD
        raise misfit(function, "advantage", f"{problem} {hint}")
    return values


def try_advantage(function: UserFunction, group_size: int) -> None:
    """Call the function on made-up groups, so that a fault shows before any model is loaded."""
    varied = call_advantage(function, np.linspace(1, 0, group_size))
    level = call_advantage(function, np.zeros(group_size))
    if group_size == 1 and not (varied.any() or level.any()):
        problem = "gives 0 for a group of one reward, so nothing would be learned."
        raise misfit(function, "advantage", f"{problem} Set --rollout.n_samples_per_prompt to 2 or more.")


def call(function: UserFunction, name: str, argument: Any, hint: str = "") -> Any:
    try:
        return function(argument)
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        raise misfit(function, name, f"failed.\n{_users_traceback(error)}\n{hint}".rstrip()) from error


def misfit(function: UserFunction, name: str, problem: str) -> OptionsError:
    return OptionsError(f"{title(function, name)} {problem}")


def title(function: UserFunction, name: str) -> str:
    code = code_of(function)
    return f"The {name} function" + (f" ({code.co_filename}, line {code.co_firstlineno})" if code else "")


def code_of(function: Any) -> Any:
    """The code object behind a function, a partial or a callable object, or None if it is compiled."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(inspect.unwrap(function), "__code__", None) or getattr(type(function).__call__, "__code__", None)


def described(value: Any) -> str:
    shape = getattr(value, "shape", None)
    return reprlib.repr(value) if shape is None else f"a {type(value).__name__} of shape {tuple(shape)}"


def _users_traceback(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith((_PACKAGE, "<frozen"))]
    return "".join([*traceback.format_list(theirs), *traceback.format_exception_only(error)]).rstrip()
