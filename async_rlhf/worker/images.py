"""Lets an image's file travel and be stored once, however many turns and samples hold it.

Each turn of an episode repeats all its images. So an engine holds the files that it was last sent, and the driver sends
those again by their digest alone. The driver alone decides what is held, and its requests arrive in order.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

from async_rlhf.types import Image, Images, Trajectory
from async_rlhf.worker.messages import EngineRequest

HELD_BYTES = 256 << 20  # of files, for each engine


class SentImages:
    """The driver's record of the files that one engine holds."""

    def __init__(self) -> None:
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # by digest, with the last used at the end
        self._bytes = 0

    def strip(self, request: EngineRequest) -> EngineRequest:
        if not request.request.images:
            return request
        images, forgotten = [], []
        for placed in request.request.images:
            if (digest := placed.image.digest) in self._sizes:
                self._sizes.move_to_end(digest)
                images.append(placed._replace(image=replace(placed.image, file=b"")))
            else:
                self._sizes[digest] = len(placed.image.file)
                self._bytes += self._sizes[digest]
                images.append(placed)
        while self._bytes > HELD_BYTES:
            digest, size = self._sizes.popitem(last=False)
            self._bytes -= size
            forgotten.append(digest)
        return request._replace(request=replace(request.request, images=tuple(images)), forgotten=tuple(forgotten))

    def clear(self) -> None:
        self._sizes.clear()
        self._bytes = 0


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
