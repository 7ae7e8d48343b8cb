"""Decodes and resizes the images of waiting prompts on a thread of its own, while the engine goes on decoding."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from async_rlhf.models.openmp import releasing_team
from async_rlhf.models.vision.images import Vision
from async_rlhf.types import Image, Images

IMAGES_AHEAD = 8  # of the callers', and of the rollouts'; one's pixels can take hundreds of MiB
_PATIENCE = 0.01  # seconds that an engine with nothing else to do waits before it looks for new requests


class PixelSupply:
    """Prepares images ahead of the engine's thread, which calls it. Without `vision`, no prompt has images."""

    def __init__(self, vision: Vision | None) -> None:
        self._vision = vision
        self._thread = ThreadPoolExecutor(1, "async-rlhf-pixels")
        self._pixels: dict[Image, Future[Mapping[str, Any]]] = {}

    def missing(self, images: Images, start: int = 0) -> list[Image]:
        """The images that the tower has yet to see, for a forward of the tokens from `start` on."""
        shown = dict.fromkeys(each.image for each in images if each.end > start)
        return [image for image in shown if self._vision and not self._vision.knows(image)]

    def order(self, images: Iterable[Image]) -> None:
        """Prepare these, and let go of all others."""
        if not self._vision:
            return
        earlier, self._pixels = self._pixels, {}
        for image in dict.fromkeys(images):
            if image not in earlier:
                earlier[image] = self._thread.submit(releasing_team()(self._vision.processor.inputs), image)
            self._pixels[image] = earlier.pop(image)
        for unwanted in earlier.values():
            unwanted.cancel()

    def ready(self, images: Sequence[Image]) -> bool:
        return all(image in self._pixels and self._pixels[image].done() for image in images)

    def encode(self, images: Sequence[Image]) -> None:
        """Run the tower on images that are ready. Raises what preparing one has raised."""
        for image in images:
            assert self._vision
            self._vision.learn(image, self._pixels.pop(image).result())

    def wait(self) -> None:
        wait([each for each in self._pixels.values() if not each.done()], _PATIENCE, FIRST_COMPLETED)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
