"""Puts a prompt's images into its text or its chat, and finds them among its tokens."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from async_rlhf.config import Config
from async_rlhf.data.image_reader import ImageReader
from async_rlhf.data.reading import InFolder
from async_rlhf.data.rows import BadRow
from async_rlhf.errors import DataError
from async_rlhf.models.vision.processor import ImageProcessor
from async_rlhf.text.chat_template import IMAGE_MARK, as_parts, images_in, is_image
from async_rlhf.types import Image, Images, Ints, Messages

T = TypeVar("T")

_ROWS_AHEAD = 16


class PromptImages:
    """Reads prompts' images, and writes the model's marks for them. Methods block, and any thread may call them."""

    def __init__(self, config: Config) -> None:
        self.processor = processor = ImageProcessor(config)
        self._most = config.data.max_images_per_prompt
        self._reader = ImageReader()
        self._marks = re.compile("|".join(map(re.escape, (processor.plain_mark, processor.mark, IMAGE_MARK))))

    @classmethod
    def of(cls, config: Config) -> "PromptImages | None":
        return cls(config) if config.data.max_images_per_prompt else None

    def check_count(self, count: int) -> None:
        if count > self._most:
            raise BadRow(f"there are {count:,} images, and --data.max_images_per_prompt allows {self._most}")

    def read(self, raw_images: Sequence[Any], folder: Path | None = None) -> tuple[Image, ...]:
        self.check_count(len(raw_images))
        images = self._reader.read(raw_images, folder)
        try:
            for image in images:
                self.processor.expansion(image.size)
        except DataError as error:
            raise BadRow("the model cannot take an image", str(error)) from None
        return images

    def in_text(self, text: str, count: int, before: str = "", after: str = "") -> str:
        """The text, between `before` and `after`, with the model's own mark for each of `count` images."""
        if not self._marks.search(before + text + after):
            text = IMAGE_MARK * count + text
        whole, found = self._marks.subn(lambda _: self.processor.plain_mark, before + text + after)
        _check_marks(found, count)
        return whole

    def in_chat(
        self, messages: Messages, raw_images: Sequence[Any], folder: Path | None = None, *, marks: bool = True
    ) -> Messages:
        """The messages with an `Image` in every image part. Parts that name none, and `marks`, get `raw_images`."""
        messages = [self._split(each) if marks and each["role"] != "assistant" else each for each in messages]
        if raw_images and not images_in(messages):
            first = next((at for at, message in enumerate(messages) if message["role"] == "user"), 0)
            parts = [part for part in as_parts(messages[first].get("content") or []) if part["text"]]
            messages[first] = {**messages[first], "content": [_image_part(None)] * len(raw_images) + parts}
        named = images_in(messages)
        _check_marks(sum(raw is None for raw in named), len(raw_images))
        unplaced = iter(raw_images)
        return self.filled(messages, [next(unplaced) if raw is None else raw for raw in named], folder)

    def filled(self, messages: Messages, raw_images: Sequence[Any], folder: Path | None = None) -> Messages:
        """The messages with each of `raw_images`, once read, in its image part."""
        if images_in([message for message in messages if message["role"] == "assistant"]):
            raise BadRow("a message of the assistant has an image, which the policy cannot write")
        images = iter(self.read(raw_images, folder))
        return [
            {**message, "content": [_image_part(next(images)) if is_image(p) else p for p in message["content"]]}
            if images_in([message])
            else message
            for message in messages
        ]

    def expand(self, text: str, images: Sequence[Image]) -> str:
        """A rendered text, with each mark spelt out as its image's tokens."""
        if (found := text.count(self.processor.mark)) != len(images):
            raise BadRow(f"the text has the model's mark of an image {found:,} time(s), for {len(images)} image(s)")
        return self.processor.expand(text, images)

    def place(self, ids: Sequence[int] | Ints, images: Sequence[Image], offset: int = 0) -> Images:
        """Where the images lie in tokens that begin at `offset`, and of which the policy has sampled none."""
        ids, processor = np.asarray(ids, np.int32), self.processor
        try:
            placed = processor.locate(ids, images)
        except DataError as error:
            raise BadRow("the tokens do not spell out an image as the model's processor does", str(error)) from None
        own = sum(np.isin(processor.expansion(image.size).ids, processor.reserved).sum() for image in images)
        if np.isin(ids, processor.reserved).sum() > own:
            raise BadRow("there is a placeholder token of an image, but no image for it")
        return tuple(each.moved(offset) for each in placed)

    def fit(self, ids: Ints, images: Images) -> bool:
        """Whether tokens that an earlier run has stored spell out their images as this one does."""
        try:
            return all(
                np.array_equal(ids[start:end], self.processor.expansion(i.size).core) for i, start, end in images
            )
        except DataError:
            return False

    def _split(self, message: dict[str, Any]) -> dict[str, Any]:
        """The message with an image part for each mark in its text. As in OpenRLHF, white space around a mark goes."""
        parts = as_parts(message.get("content") or [])
        if not any(self._marks.search(part.get("text", "")) for part in parts):
            return message
        content = []
        for part in parts:
            texts = self._marks.split(part.get("text", ""))
            for number, text in enumerate(texts if len(texts) > 1 else ()):
                content += [_image_part(None)] * bool(number)
                content += [{"type": "text", "text": text.strip()}] * bool(text.strip())
            content += [part] * (len(texts) == 1)
        return {**message, "content": content}


def reading_ahead(rows: Iterable[tuple[str, T]], read: Callable[[T, Path | None], T]) -> Iterator[tuple[str, T]]:
    """The rows in their order, after `read`. Threads fetch and decode the images of the next few meanwhile."""
    ahead: deque[tuple[str, Future[T]]] = deque()

    def oldest() -> tuple[str, T]:
        where, reading = ahead.popleft()
        try:
            return where, reading.result()
        except BadRow as error:
            raise DataError(f"{where}: {error}") from None

    with ThreadPoolExecutor(_ROWS_AHEAD, "async-rlhf-images") as threads:
        for where, row in rows:
            ahead.append((where, threads.submit(read, row, where.folder if isinstance(where, InFolder) else None)))
            if len(ahead) == _ROWS_AHEAD:
                yield oldest()
        while ahead:
            yield oldest()


def _image_part(image: Image | None) -> dict[str, Any]:
    return {"type": "image", "image": image}


def _check_marks(marks: int, images: int) -> None:
    if marks != images:
        raise BadRow(
            f"the text marks {marks:,} place(s) for an image, and there are {images:,} image(s) to put there",
            f"Write {IMAGE_MARK} once for each, or not at all. --data.image_key names their column.",
        )
