"""A checksum of a model's tensors that is cheap enough for every step."""

import hashlib
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from async_rlhf.rollout.sync.receipt import Receipt

Weights = Iterator[tuple[str, Tensor]]


class Tally:
    """Builds a receipt from named tensors, in any order."""

    def __init__(self) -> None:
        self._digests: dict[str, bytes] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        self._digests[name] = digest(tensor)

    def passing(self, weights: Iterable[tuple[str, Tensor]]) -> Weights:
        """Count the tensors as they go by."""
        for name, tensor in weights:
            self.add(name, tensor)
            yield name, tensor

    def receipt(self, version: int) -> Receipt:
        names = sorted(self._digests)
        total = hashlib.blake2b(digest_size=16)
        for name in names:
            total.update(name.encode() + self._digests[name])
        return Receipt(version, tuple(names), total.hexdigest())


def digest(tensor: Tensor) -> bytes:
    """Hash the row and column sums of the tensor's bits, laid out as a square of 64-bit words.

    Integer sums are the same on every device and in every order. They take two passes over the tensor where it lies,
    and only about its square root travels to the host. It takes four changed words to cancel in every row and column.
    """
    raw = as_bytes(tensor)
    if raw.storage_offset() % 8:
        raw = raw.clone()
    side = math.isqrt(len(raw) // 8)
    end = side * side * 8
    parts = [raw[end:]]  # what does not fit the square is hashed as it is
    if side:
        square = raw[:end].view(torch.int64).view(side, side)
        parts += [square.sum(0).view(torch.uint8), square.sum(1).view(torch.uint8)]
    layout = f"{tensor.dtype}{tuple(tensor.shape)}".encode()
    return hashlib.blake2b(layout + torch.cat(parts).cpu().numpy().tobytes(), digest_size=16).digest()


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)
