"""Lets an image's file travel and be stored once, however many turns and samples hold it.

Each turn of an episode repeats all its images. So an engine holds the files that it was last sent, and the driver sends
those again by their digest alone. The driver alone decides what is held, and its requests arrive in order.
"""

from collections.abc import Sequence
from dataclasses import replace

from cachetools import LRUCache

from async_rlhf.types import Image, Images, Trajectory
from async_rlhf.worker.messages import EngineRequest

HELD_BYTES = 256 << 20  # of files, for each engine


class SentImages(LRUCache[bytes, int]):
    """The driver's record of the files that one engine holds: the size of each, by its digest."""

    def __init__(self) -> None:
        super().__init__(HELD_BYTES, lambda size: min(size, HELD_BYTES))
        self._evicted: set[bytes] = set()

    def strip(self, request: EngineRequest) -> EngineRequest:
        """The request without the files that the engine holds, and with the digests of those that it may drop."""
        if not request.request.images:
            return request
        images, self._evicted = [], set()
        for placed in request.request.images:
            is_held = placed.image.digest in self or placed.image.digest in self._evicted
            images.append(placed._replace(image=replace(placed.image, file=b"")) if is_held else placed)
            self[placed.image.digest] = len(placed.image.file)
        forgotten = tuple(digest for digest in self._evicted if digest not in self)
        return request._replace(request=replace(request.request, images=tuple(images)), forgotten=forgotten)

    def popitem(self) -> tuple[bytes, int]:
        digest, size = super().popitem()
        self._evicted.add(digest)
        return digest, size


class HeldImages:
    """An engine's store of the files that it has been sent."""

    def __init__(self) -> None:
        self._images: dict[bytes, Image] = {}

    def restore(self, request: EngineRequest) -> EngineRequest:
        if not request.request.images:
            return request
        images = _shared(request.request.images, self._images)
        for digest in request.forgotten:
            del self._images[digest]
        return request._replace(request=replace(request.request, images=images))


def sharing_images(trajectories: Sequence[Trajectory]) -> list[Trajectory]:
    """The trajectories with one object for equal images, so that a pickle holds each file once."""
    known: dict[bytes, Image] = {}
    return [
        Trajectory([replace(sequence, images=_shared(sequence.images, known)) for sequence in each.sequences])
        for each in trajectories
    ]


def _shared(images: Images, known: dict[bytes, Image]) -> Images:
    return tuple(placed._replace(image=known.setdefault(placed.image.digest, placed.image)) for placed in images)
