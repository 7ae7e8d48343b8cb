"""Prompts as vLLM's core takes them, with exactly our token ids.

Given a whole prompt, vLLM would expand its images' tokens again, and take a sampled placeholder for an image. So its
processor sees each image alone, and what it makes of that is put at the image's position in our tokens.
"""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from cachetools import LRUCache

from async_rlhf.errors import WorkerError
from async_rlhf.models.vision.processor import ImageProcessor, open_image
from async_rlhf.tasks import in_thread
from async_rlhf.types import Image, PlacedImage

KEPT_PLACEHOLDERS = 1 << 17  # Qwen's pixels for this many take about 1.5 GiB


class Processed(NamedTuple):
    """What vLLM's processor has made of one image."""

    pixels: Any  # vLLM's arguments for its tower
    is_placeholder: torch.Tensor  # per token of the `PlacedImage`


class ProcessedImages:
    """Keeps the last images that vLLM has processed, for the later turns of their episodes."""

    def __init__(self, processor: ImageProcessor, tokenizer: Any) -> None:
        self._processor = processor
        self._mark = tokenizer(processor.plain_mark, add_special_tokens=False)["input_ids"]
        self._kept = LRUCache[bytes, Processed](
            KEPT_PLACEHOLDERS, lambda processed: min(len(processed.is_placeholder), KEPT_PLACEHOLDERS)
        )
        self._lock = asyncio.Lock()  # so that a group's episodes wait for one result, and vLLM has one thread anyway

    async def get(self, renderer: Any, image: Image) -> Processed:
        if image.digest not in self._kept:
            async with self._lock:
                if image.digest not in self._kept:
                    self._kept[image.digest] = await self._process(renderer, image)
        return self._kept[image.digest]

    async def _process(self, renderer: Any, image: Image) -> Processed:
        picture, ours = await in_thread(lambda: (open_image(image), self._processor.expansion(image.size)))
        prompt = {
            "prompt_token_ids": list(self._mark),
            "multi_modal_data": {"image": [picture]},
            "multi_modal_uuids": {"image": [image.digest.hex()]},
        }
        # With its cache, vLLM would leave out the pixels of an image that it takes its core to have.
        [theirs] = await renderer.render_cmpl_async([prompt], skip_mm_cache=True)
        [span] = theirs["mm_placeholders"]["image"]
        indices = span.offset + (np.arange(span.length) if span.is_embed is None else np.flatnonzero(span.is_embed))
        core = theirs["prompt_token_ids"][indices[0] : indices[-1] + 1]
        if not (np.array_equal(core, ours.core) and np.array_equal(indices - indices[0], ours.slots)):
            raise WorkerError(
                f"vLLM makes other tokens of an image of {image.size[0]} x {image.size[1]} pixels than the model's "
                f"processor does: {len(core)} against {len(ours.core)}. "
                "Change --data.processor_kwargs, or pass --rollout.engine transformers."
            )
        return Processed(theirs["mm_kwargs"]["image"][0], torch.from_numpy(ours.core == self._processor.placeholder))


class RequestPrompts:
    """Makes the prompts of one request's samples."""

    def __init__(self, salt: str | None, images: Sequence[tuple[PlacedImage, Processed]] = ()) -> None:
        self._salt, self._images = salt, images
        self._has_sent = False

    def attempts(self, tokens: Sequence[int]) -> Iterator[Any]:
        """A sample's prompt, and another to send if vLLM answers that one with an error.

        Only the first sample brings the pixels, or the core would hold a copy for each. The others find them in the
        core's cache, unless a sync has just cleared it.
        """
        from vllm.inputs import tokens_input

        if not self._images:
            yield tokens_input(list(tokens), cache_salt=self._salt)
            return
        if self._has_sent:
            yield self._with_images(tokens, pixels=False)
        self._has_sent = True
        yield self._with_images(tokens, pixels=True)

    def _with_images(self, tokens: Sequence[int], *, pixels: bool) -> Any:
        from vllm.inputs import mm_input
        from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

        items = MultiModalKwargsItems({"image": [each.pixels if pixels else None for _, each in self._images]})
        spans = [
            PlaceholderRange(start, end - start, None if each.is_placeholder.all() else each.is_placeholder)
            for (_, start, end), each in self._images
        ]
        # vLLM's caches of features and of prefixes tell images apart by these.
        digests = [placed.image.digest.hex() for placed, _ in self._images]
        return mm_input(list(tokens), items, {"image": digests}, {"image": spans}, cache_salt=self._salt)
