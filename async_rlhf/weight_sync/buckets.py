"""Packs tensors into flat buffers of a bounded size, so that a sync needs few messages and little memory."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from async_rlhf.weight_sync.allocator import plain_segments
from async_rlhf.weight_sync.hasher import Weights, as_bytes

ALIGNMENT = 16  # bytes; a view of any dtype may start there


class BucketEntry(NamedTuple):
    """Where one tensor lies in a bucket, and how to read it."""

    name: str
    dtype: str
    shape: list[int]
    offset: int


class Bucket(NamedTuple):
    """Several tensors in one flat buffer."""

    entries: list[BucketEntry]
    data: Tensor  # bytes; never reused, because a loader may keep views of it until a layer is complete


def pack(weights: Iterable[tuple[str, Tensor]], limit: int, device: torch.device) -> Iterator[Bucket]:
    """Buckets of at most `limit` bytes, in order. A larger tensor goes alone."""
    held: list[tuple[BucketEntry, Tensor]] = []
    size = 0
    for name, tensor in weights:
        space = -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
        if held and size + space > limit:
            yield _fill(held, size, device)
            size = 0
        held.append((BucketEntry(name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape), size), tensor))
        size += space
    if held:
        yield _fill(held, size, device)


def unpack(bucket: Bucket) -> Weights:
    for name, dtype_name, shape, offset in bucket.entries:
        dtype = getattr(torch, dtype_name)
        yield name, bucket.data[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def _fill(held: list[tuple[BucketEntry, Tensor]], size: int, device: torch.device) -> Bucket:
    """Move the tensors out of `held`, so that they can be freed while the bucket travels."""
    with plain_segments():
        bucket = Bucket([entry for entry, _ in held], torch.empty(size, dtype=torch.uint8, device=device))
    for entry, tensor in held:
        bucket.data[entry.offset : entry.offset + tensor.nbytes].copy_(as_bytes(tensor))
    held.clear()
    return bucket
