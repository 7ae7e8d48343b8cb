"""Access to a router's choice of experts, to record it or to replace it.

transformers has no hook for this, and each architecture works out the gates' weights in its own way. But every router
chooses with its last call of `topk`. That call's result is replaced, by the given experts and the router's own scores
for them. The rest of its code then runs as it is, so the weights and their gradient are the model's own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from async_rlhf.models.compute.routers import routed_layers
from async_rlhf.text.tokenizer import first_line

# It gets a routed layer's number and the router's own choice, and may return another. Both are [tokens, experts].
Chooser = Callable[[int, Tensor], Tensor | None]
Forward = Callable[..., Any]

_chooser: ContextVar[Chooser | None] = ContextVar("chooser", default=None)


class RouterKind(NamedTuple):
    """How a router chooses."""

    calls: int  # of `topk`
    experts: int
    chosen: int  # per token


@contextmanager
def choosing(chooser: Chooser | None) -> Iterator[None]:
    """Inside, tapped routers ask the chooser. So do the blocks that are later recomputed for a forward in here."""
    token = _chooser.set(chooser)
    try:
        yield
    finally:
        _chooser.reset(token)


def tapped_kind(model: nn.Module) -> RouterKind | None:
    """How the model's routers choose, if they are tapped."""
    layers = routed_layers(model)
    return tap.kind if layers and isinstance(tap := layers[0].router.forward, _Tap) else None


def tap_routers(model: nn.Module, kind: RouterKind) -> None:
    for number, layer in enumerate(routed_layers(model)):
        layer.router.forward = _Tap(layer.router.forward, number, kind)


def try_routers(model: nn.Module, forward: Callable[[], object], tokens: int) -> RouterKind | str:
    """How the routers choose in this forward of so many tokens, or why they cannot be given other experts.

    The forward itself is not changed, and ends on every rank whatever is found.
    """
    found: list[RouterKind | str] = []

    def try_one(router: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            found.append(_try_router(partial(router.forward, *args, **kwargs), tokens))
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            found.append(f"a trial raised {type(error).__name__}: {first_line(error).rstrip('.')}")

    if not (layers := routed_layers(model)):
        return "no router was found beside its experts"
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.router.register_forward_pre_hook(try_one, with_kwargs=True))
        forward()
    if len(found) != len(layers):
        return "its routers do not run once in a forward"
    return found[0] if len(set(found)) == 1 else "its layers do not all choose in the same way"


def _try_router(route: Callable[[], Any], tokens: int) -> RouterKind | str:
    with _Interception(0, lambda _: None) as watching:
        route()
    if not watching.calls:
        return "its router does not choose the experts by their top scores"
    scores, own = watching.last
    kind = RouterKind(watching.calls, scores.shape[-1], own.shape[-1])
    if own.numel() != tokens * kind.chosen:
        return "its router does not choose for each token"
    # Half-way round, so that they lie outside the groups that the router prefers.
    other = ((own + (kind.experts + 1) // 2) % kind.experts).reshape(tokens, kind.chosen)
    with _Interception(kind.calls, lambda _: other):
        result = route()
    parts = [each for each in (result if isinstance(result, tuple) else [result]) if isinstance(each, Tensor)]
    return kind if _follows(parts, other, kind.experts) else "its router did not take the experts that a trial gave it"


def _follows(outputs: Sequence[Tensor], given: Tensor, experts: int) -> bool:
    """Whether a router's outputs give weight to just these experts: by their numbers, or with a weight for all."""
    flat = [each.reshape(len(given), -1) for each in outputs if each.numel() % len(given) == 0]
    if numbers := [each for each in flat if each.shape == given.shape and not each.is_floating_point()]:
        weights = [each for each in flat if each.shape == given.shape and each.is_floating_point()]
        return bool((numbers[0] == given).all()) and all((each.isfinite() & (each != 0)).all() for each in weights)
    taken = torch.zeros(len(given), experts, dtype=torch.bool, device=given.device).scatter_(1, given, True)
    return any(each.shape == taken.shape and ((each != 0) == taken).all() for each in flat)


class _Tap:
    """The forward of a router, which asks the chooser if there is one."""

    def __init__(self, forward: Forward, number: int, kind: RouterKind) -> None:
        self._forward, self._number, self.kind = forward, number, kind

    @torch.compiler.disable  # a graph would keep the first chooser that it saw
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (chooser := _chooser.get()) is None:
            return self._forward(*args, **kwargs)
        with _Interception(self.kind.calls, partial(chooser, self._number)):
            return self._forward(*args, **kwargs)


class _Interception(TorchFunctionMode):
    """Counts the calls of `topk`, and lets `choose` replace the result of the call with this number, from 1."""

    def __init__(self, number: int, choose: Callable[[Tensor], Tensor | None]) -> None:
        super().__init__()
        self._number, self._choose = number, choose
        self._masked: tuple[Tensor, Tensor] | None = None  # after and before
        self.calls = 0
        self.last: tuple[Tensor, Tensor]  # the scores and the choice

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is Tensor.masked_fill:
            self._masked = result, args[0]
        elif func is torch.topk or func is Tensor.topk:
            self.calls += 1
            scores, own = self.last = args[0], result.indices
            if self.calls == self._number and (given := self._choose(own.reshape(-1, own.shape[-1]))) is not None:
                # A router with groups masks all but its best ones, and a given expert may lie in another.
                if self._masked and self._masked[0] is scores:
                    scores = self._masked[1]
                given = given.reshape(own.shape)
                return torch.return_types.topk((scores.gather(-1, given), given))
        return result
