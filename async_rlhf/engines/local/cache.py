"""The key-value cache of the fast path."""

from collections.abc import Iterable

import torch
from torch import Tensor

from async_rlhf.engines.partial_completion import PartialCompletion
from async_rlhf.token_arrays import Array

CACHE_PAGE = 256  # the cache grows by this many positions at a time
LengthClass = tuple[int, int]


def room(row: PartialCompletion) -> int:
    """The positions of cache to set aside for a row until it has grown by about a page."""
    return min(row.limit, (len(row.tokens) // CACHE_PAGE + 1) * CACHE_PAGE)


def length_class(row: PartialCompletion) -> LengthClass:
    """Which cache a row belongs in. A cache is as long as its longest row, so rows of similar length share one.

    The borders are at 1,024, 4,096 and so on. It goes by the prompt and by the limit, since those do not change.
    """
    prompt = len(row.tokens) - row.generated
    return ((prompt >> 10).bit_length() + 1) // 2, (((row.limit - 1) >> 10).bit_length() + 1) // 2


class Footprint:
    """How many tokens of cache some rows take."""

    def __init__(self, rows: Iterable[PartialCompletion] = ()) -> None:
        self.rows = 0
        self.shapes: dict[LengthClass, tuple[int, int]] = {}  # rows and positions
        self.add(rows)

    @property
    def tokens(self) -> int:
        return sum(count * positions for count, positions in self.shapes.values())

    def add(self, rows: Iterable[PartialCompletion]) -> None:
        for row in rows:
            count, positions = self.shapes.get(key := length_class(row), (0, 0))
            self.shapes[key] = count + 1, max(positions, room(row))
            self.rows += 1

    def free_rows(self, row: PartialCompletion, max_rows: int, max_tokens: int) -> int:
        """How many more rows like this one fit."""
        count, positions = self.shapes.get(length_class(row), (0, 0))
        left = max_tokens - self.tokens + count * positions
        return max(min(max_rows - self.rows, left // max(positions, room(row)) - count), 0)


class Cache:
    """Keys and values of every attention layer, as [slot, head, position, channel], written in place.

    What lies beyond a row's length is stale but finite, and is masked.
    """

    def __init__(self) -> None:
        self.slots = self.positions = 0
        self.experts: Array | None = None  # the routing of a prefix, which has one slot
        self.memory = object()  # another one whenever the tensors have moved
        self._layers: list[tuple[Tensor, Tensor]] = []

    def layer(self, index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """A layer is made on its first use, to suit keys and values with heads second and channels last."""
        if index == len(self._layers):
            self._layers.append(self._allocate(key, value))
        return self._layers[index]

    def resize(self, slots: int, positions: int) -> None:
        kept = (slice(min(slots, self.slots)), slice(None), slice(min(positions, self.positions)))
        self.slots, self.positions, self.memory = slots, positions, object()
        for index, old in enumerate(self._layers):  # one at a time, so that the cache never exists twice
            self._layers[index] = self._allocate(*old)
            for target, held in zip(self._layers[index], old, strict=True):
                target[kept] = held[kept]

    @torch.inference_mode()  # a cancelled row leaves between steps
    def move(self, origin: int, target: int, length: int) -> None:
        for layer in self._layers:
            for tensor in layer:
                tensor[target, :, :length] = tensor[origin, :, :length]

    def view(self, slot: int, length: int) -> "Cache":
        """The start of one slot, in the same memory."""
        view, part = Cache(), (slice(slot, slot + 1), slice(None), slice(length))
        view.slots, view.positions = 1, length
        view.experts = None if self.experts is None else self.experts[:length]
        view._layers = [(keys[part], values[part]) for keys, values in self._layers]
        return view

    def detach(self) -> None:
        """Give a view memory of its own."""
        self._layers = [(keys.clone(), values.clone()) for keys, values in self._layers]

    def bytes_per_token(self) -> int:
        return sum(tensor[0, :, 0].nbytes for layer in self._layers for tensor in layer)

    def _allocate(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        heads, channels = key.shape[1], key.shape[-1]
        values = value.new_zeros(self.slots, heads, self.positions, value.shape[-1])
        if transposes(key):
            return key.new_zeros(self.slots, heads, channels, self.positions, dtype=torch.float32).mT, values
        return key.new_zeros(self.slots, heads, self.positions, channels), values


def transposes(keys: Tensor) -> bool:
    """Whether such keys lie in memory channel by channel, which suits a CPU and not a GPU's fused kernels.

    They are then float32 whatever the model's type, since their product gives scores in their own type. Fused kernels
    never round those, and some models' are too large for 16 bits.
    """
    return keys.is_cpu
