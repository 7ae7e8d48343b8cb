"""A call to a worker, written so that a type checker and an editor can follow it.

The driver cannot import a worker's class, since that imports torch. So it holds a stand-in that only records names:

    worker = cast("ModelWorker", MethodNames())
    Call.of(worker.optim_step, "actor")
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, ParamSpec, TypeVar, overload

P = ParamSpec("P")
R = TypeVar("R")
T_co = TypeVar("T_co", covariant=True)


class MethodNames:
    def __getattr__(self, name: str) -> str:
        return name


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
        return Call(method, args)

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
