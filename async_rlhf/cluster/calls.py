"""A call to a worker, written so that a type checker and an editor can follow it.

The driver cannot import a worker's class, since that imports torch. So it holds a stand-in that only records names:

    worker = cast(WorkerCalls, MethodNames())
    Call.of(worker.models.optim_step, "actor")
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, ParamSpec, TypeVar, overload

P = ParamSpec("P")
R = TypeVar("R")
T_co = TypeVar("T_co", covariant=True)


class MethodNames:
    """A stand-in for a worker. Each attribute is another one, which knows the dotted path that led to it."""

    def __init__(self, *path: str) -> None:
        self._path = path

    def __getattr__(self, name: str) -> "MethodNames":
        return MethodNames(*self._path, name)

    def __str__(self) -> str:
        return ".".join(self._path)


@dataclass(frozen=True, slots=True)
class Call(Generic[T_co]):
    """A worker's method with its arguments. The type parameter is what the driver gets back."""

    method: str
    args: tuple[Any, ...] = ()
    keep: bool = False

    @overload
    @staticmethod
    def of(method: Callable[P, Awaitable[R]], *args: P.args, **kwargs: P.kwargs) -> "Call[R]": ...
    @overload
    @staticmethod
    def of(method: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> "Call[R]": ...
    @staticmethod
    def of(method: Any, *args: Any, **kwargs: Any) -> "Call[Any]":
        assert not kwargs, "a worker's methods are called by position"
        return Call(str(method), args)

    @overload
    @staticmethod
    def keeping(method: Callable[P, Awaitable[tuple[R, Any]]], *args: P.args, **kwargs: P.kwargs) -> "Call[R]": ...
    @overload
    @staticmethod
    def keeping(method: Callable[P, tuple[R, Any]], *args: P.args, **kwargs: P.kwargs) -> "Call[R]": ...
    @staticmethod
    def keeping(method: Any, *args: Any, **kwargs: Any) -> "Call[Any]":
        """For a method that returns a summary and bulk data. The bulk stays remote, as `CallResult.stored`."""
        return replace(Call.of(method, *args, **kwargs), keep=True)
