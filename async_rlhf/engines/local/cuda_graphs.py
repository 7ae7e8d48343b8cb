"""CUDA graphs: record the kernels that a function launches, and launch them all again with one call.

A replay runs no Python. It reads and writes the addresses that the function did, so the caller keeps those tensors
alive, and changes them only in place.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch

from async_rlhf.models.torch_private import stop_allocating_to_pool

T = TypeVar("T")

_ONE_AT_A_TIME = threading.RLock()  # torch allows a process one capture
_LOCKS_GENERATOR = torch.__version__ < "2.13"  # later, each capture has a random state of its own
_SYNC_WARNING = "called a synchronizing CUDA operation"
_BROKEN: list[torch.cuda.CUDAGraph] = []  # the allocator of pinned memory keeps a pointer to a failed capture


class CudaGraphs:
    """Captures one graph after another. Each takes over the memory of the last, which must not be replayed again."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last: torch.cuda.CUDAGraph | None = None

    def capture(self, function: Callable[[], T]) -> Callable[[], T]:
        """A replay of the function, which has not run yet. Every replay overwrites and returns the same tensors."""
        graph, last, self._last = torch.cuda.CUDAGraph(), self._last, None
        pool = last.pool() if last else torch.cuda.graph_pool_handle()
        with _ONE_AT_A_TIME, _holding_up_synchronize():
            if not last:
                torch.cuda.empty_cache()  # a capture can neither use nor free what torch has cached
            with torch.cuda.stream(_capture_stream(self._device)), _without_cached_casts():
                with _own_random_state(self._device) if _LOCKS_GENERATOR else nullcontext():
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    outputs = function()
                finally:
                    self._end(graph, pool)
        self._last = graph

        def replay() -> T:
            graph.replay()
            return outputs

        return replay

    def release(self) -> None:
        """Let the last graph's memory go once its replay does."""
        self._last = None

    def check(self, function: Callable[[], T]) -> T:
        """Run the function, and raise if it waits for the device, which would break a capture."""
        waits, thread, show = [], threading.get_ident(), warnings.showwarning

        def note(message: Warning | str, category: type[Warning], file: str, line: int, *rest: Any) -> None:
            if _SYNC_WARNING not in str(message):
                show(message, category, file, line, *rest)
            elif threading.get_ident() == thread:
                waits.append(f"{file}:{line}")

        # The mode holds for all threads, so it warns and does not raise.
        with _ONE_AT_A_TIME, warnings.catch_warnings():
            warnings.filterwarnings("always", _SYNC_WARNING)
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            warnings.showwarning = note  # type: ignore[assignment]
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                outputs = function()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if waits:
            raise RuntimeError(f"the model waits for the GPU at {waits[0]}")
        return outputs

    def _end(self, graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            _BROKEN.append(graph)
            stop_allocating_to_pool(self._device, pool)
            raise


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Nothing runs on it outside a capture, since deleting a graph frees the stream's workspace of cuBLAS."""
    return torch.cuda.Stream(device)


@contextmanager
def _holding_up_synchronize() -> Iterator[None]:
    """CUDA fails any thread that waits for the whole device during a capture, such as a reward's. So it waits here."""

    def later(synchronize: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with _ONE_AT_A_TIME:
            synchronize(*args, **kwargs)

    own = {module: module.synchronize for module in (torch.cuda, torch.accelerator)}
    try:
        for module, synchronize in own.items():
            vars(module)["synchronize"] = functools.partial(later, synchronize)
        yield
    finally:
        for module, synchronize in own.items():
            vars(module)["synchronize"] = synchronize


@contextmanager
def _without_cached_casts() -> Iterator[None]:
    """Autocast frees its copies of the weights when it ends, so a graph must make its own."""
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()


@contextmanager
def _own_random_state(device: torch.device) -> Iterator[None]:
    """A capture that begins inside locks a spare state of the generator, so other threads can draw once this ends."""
    generator = torch.cuda.default_generators[device.index or 0]
    state, spare = generator.graphsafe_get_state(), generator.clone_state()
    spare.seed()  # or what another thread draws meanwhile would come again afterwards
    generator.graphsafe_set_state(spare)
    try:
        yield
    finally:
        generator.graphsafe_set_state(state)
