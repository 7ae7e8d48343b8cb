"""A checksum of a model's tensors that is cheap enough for every step."""

import hashlib
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from async_rlhf.models.openmp import releasing_team
from async_rlhf.weight_sync.checksum import WeightChecksum
from async_rlhf.weight_sync.update import WeightUpdate

Weights = Iterator[tuple[str, Tensor]]

PENDING_BYTES = 16 * 2**20  # of sums that wait on the device, so that the host need not wait for each tensor's


class WeightHasher:
    """Builds a checksum from named tensors, in any order. A tensor replaces an earlier one of its name."""

    def __init__(self) -> None:
        self._digests: dict[str, bytes] = {}
        self._pending: list[tuple[str, bytes, Tensor]] = []
        self._pending_bytes = 0

    def begin(self, update: WeightUpdate) -> None:
        """Forget the earlier tensors, unless the update leaves some of them in use."""
        if update.holds == "everything":
            self._digests, self._pending, self._pending_bytes = {}, [], 0

    def add(self, name: str, tensor: Tensor) -> None:
        sums = _sums(tensor)
        if self._pending and (self._pending_bytes > PENDING_BYTES or sums.device != self._pending[0][2].device):
            self._fetch()
        self._pending.append((name, f"{tensor.dtype}{tuple(tensor.shape)}".encode(), sums))
        self._pending_bytes += len(sums)

    def passing(self, weights: Iterable[tuple[str, Tensor]]) -> Weights:
        """Count the tensors as they go by."""
        for name, tensor in weights:
            self.add(name, tensor)
            yield name, tensor

    @releasing_team()  # engines ask for it on their event loop
    def checksum(self, version: int) -> WeightChecksum:
        self._fetch()
        names = sorted(self._digests)
        total = hashlib.blake2b(digest_size=16)
        for name in names:
            total.update(name.encode() + self._digests[name])
        return WeightChecksum(version, tuple(names), total.hexdigest())

    def _fetch(self) -> None:
        pending, self._pending, self._pending_bytes = self._pending, [], 0
        if pending:
            parts = [sums for _, _, sums in pending]
            fetched = torch.cat(parts).cpu().split([len(sums) for sums in parts])
            for (name, layout, _), sums in zip(pending, fetched, strict=True):
                self._digests[name] = hashlib.blake2b(layout + sums.numpy().tobytes(), digest_size=16).digest()


def _sums(tensor: Tensor) -> Tensor:
    """The row and column sums of the tensor's bits, laid out as a square of 64-bit words.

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
    return torch.cat(parts)


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)
