"""What OpenRLHF's executors get for images: a processor as their tokenizer, and the helpers that take it."""

import hashlib
from collections.abc import Sequence
from typing import Any

import PIL.Image

from async_rlhf.data.image_reader import ImageReader, raw_image
from async_rlhf.data.prompt_images import PromptImages
from async_rlhf.models.vision.processor import open_image
from async_rlhf.types import Image


class ProcessorTokenizer:
    """The `hf_tokenizer` of a run with images: the tokenizer, with the parts of a processor that executors use."""

    def __init__(self, tokenizer: Any, images: PromptImages) -> None:
        self.tokenizer = tokenizer
        self.image_processor = images.processor.image_processor  # executors know a processor by it
        self.image_token, self.image_token_id = images.processor.mark, images.processor.placeholder
        self._images = images

    def __call__(self, text: Any = None, *, images: Any = None, **options: Any) -> Any:
        """Tokenises. With `images` it takes one text, and gives no pixels, since the workers make those."""
        if given := self._images.read(images_in(images)):
            [only] = [text] if isinstance(text, str) else text
            text = [self._images.expand(self._images.in_text(only, len(given)), given)]
        return self.tokenizer(text, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "tokenizer"), name)

    def __len__(self) -> int:
        return len(self.tokenizer)


def images_in(given: Any) -> list[Any]:
    """The images in an argument that is one image or a list of them, which may be nested."""
    if isinstance(given, list | tuple):
        return [image for each in given for image in images_in(each)]
    return [] if (image := raw_image(given)) is None else [image]


def as_pictures(images: Sequence[Image]) -> list[PIL.Image.Image]:
    return list(map(open_image, images))


def pixel_digest(picture: PIL.Image.Image) -> bytes:
    return hashlib.blake2b(repr((picture.mode, picture.size)).encode() + picture.tobytes(), digest_size=16).digest()


def load_images(image_refs: Any) -> list[PIL.Image.Image]:
    return as_pictures(ImageReader().read(images_in(image_refs)))


def process_prompt_with_images(
    processor: Any, prompt: str, images: Any
) -> tuple[list[int], dict[str, Any] | None, list[PIL.Image.Image]]:
    """The tokens, the tensors for training and the pictures. No tensor is needed here, so that dict is empty."""
    pictures = load_images(images)
    [ids] = processor([prompt], add_special_tokens=False, **({"images": pictures} if pictures else {}))["input_ids"]
    return ids, {} if pictures else None, pictures


def accumulate_mm_inputs(existing: dict[str, Any] | None, new: dict[str, Any] | None) -> dict[str, Any] | None:
    return existing if new is None else new
