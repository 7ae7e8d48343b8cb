"""Carries a user's functions to the workers, which may be on other nodes and cannot import the user's files."""

import pickle
import threading
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from async_rlhf.algorithms.plugin import UserFunction, UserFunctions, code_of, misfit, modules_in
from async_rlhf.errors import OptionsError

_REGISTERING = threading.Lock()  # cloudpickle's list of modules to copy is global


@dataclass(frozen=True)
class PackedFunctions:
    """A user's functions on their way to the workers: pickles, or in inline mode the functions themselves."""

    functions: dict[str, UserFunction | bytes]

    @classmethod
    def pack(cls, functions: UserFunctions, *, inline: bool) -> "PackedFunctions":
        """Pickle the functions, unless the workers are `inline`. Blocking."""
        return cls({name: each if inline else _pickled(each, name) for name, each in functions.given().items()})

    def unpack(self) -> UserFunctions:
        return UserFunctions(**{name: _unpickled(each, name) for name, each in self.functions.items()})


def _pickled(function: UserFunction, name: str) -> bytes:
    from ray import cloudpickle

    with _REGISTERING:
        already = cloudpickle.list_registry_pickle_by_value()
        modules = [module for module in _modules_beside(function) if module.__name__ not in already]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            return cloudpickle.dumps(function)
        except Exception as error:
            remedy = "Let it hold only plain data, or use --cluster.address inline."
            raise misfit(function, name, f"cannot be sent to the workers: {error}. {remedy}") from error
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


def _modules_beside(function: UserFunction) -> list[ModuleType]:
    """The user's own modules: those that a script in the function's folder would import from that folder."""
    if not (code := code_of(function)):
        return []
    folder = root = Path(code.co_filename).resolve().parent
    while (root / "__init__.py").exists():
        root = root.parent
    return list((modules_in(folder) | modules_in(root)).values())


def _unpickled(function: UserFunction | bytes, name: str) -> UserFunction:
    try:
        return pickle.loads(function) if isinstance(function, bytes) else function
    except ImportError as error:
        raise OptionsError(
            f"The {name} function needs a module that a worker cannot import: {error}. "
            "Install it on every node, or move it beside the function's file."
        ) from error
