"""Puts images into a forward over any row of tokens: a pack, one rank's part of it, or an engine's step.

A model's own forward fills every placeholder token, in order, and so serves only whole samples in which the policy
has sampled none. Here that forward sees one image alone, and is stopped where its text model begins. What it has put
in the image's placeholders by then are the image's *features*. They are written into the real forward by index.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self

import numpy as np
import PIL.Image
import torch
from cachetools import LRUCache
from torch import Tensor, nn
from transformers import PreTrainedModel

from async_rlhf.config import Config
from async_rlhf.errors import OptionsError
from async_rlhf.models.io.formats import ModelFiles
from async_rlhf.models.vision.processor import TRIAL_SIZE, ImageProcessor
from async_rlhf.models.vision.towers import text_model
from async_rlhf.types import Image, Images, PlacedImage

KEPT_FEATURE_BYTES = 1 << 30  # of a frozen tower's features, in host memory
_DEEP = "deepstack_visual_embeds"  # Qwen3-VL adds more features after its first layers


class Slots(NamedTuple):
    """Placeholders of one image in a forward."""

    image: Image
    indices: np.ndarray  # among the forward's tokens
    features: np.ndarray  # per index: which of the image's features it gets

    def within(self, start: int, end: int, shift: int = 0) -> "Slots":
        """Those among the tokens `start:end`, for a forward that has these tokens from `shift` on."""
        inside = (start <= self.indices) & (self.indices < end)
        return Slots(self.image, self.indices[inside] - start + shift, self.features[inside])


class _Reached(Exception):
    """Raised to stop a forward once the model has called its text model."""


class Vision:
    """Encodes a model's images, and puts them into its forwards.

    `of` gives the same one to all that share the model, so that they share its features.
    """

    def __init__(self, model: PreTrainedModel, processor: ImageProcessor, *, frozen: bool) -> None:
        self.processor, self.frozen = processor, frozen
        self.two_way: frozenset[str] = frozenset()  # the types of layer in which an image's tokens all see each other
        self.type_inputs: frozenset[str] = frozenset()  # the arguments that tell the model which tokens those are
        self._model, self._text = model, text_model(model)
        self._rotary = next((part for part in model.modules() if hasattr(part, "get_rope_index")), None)
        self._grids: dict[tuple[int, int], np.ndarray] = {}
        self._kept = LRUCache[tuple[bytes, torch.dtype], Tensor](
            KEPT_FEATURE_BYTES, lambda features: min(features.nbytes, KEPT_FEATURE_BYTES)
        )

    @classmethod
    def of(cls, model: PreTrainedModel, files: ModelFiles, config: Config, *, trained: bool) -> Self | None:
        """The model's `Vision`, or None if it gets no images. A `trained` one's weights change, by updates or syncs."""
        if files.sees(config) and "sight" not in vars(model):
            frozen = not trained or config.actor.freeze_visual_encoder
            vars(model)["sight"] = cls(model, ImageProcessor(config, files), frozen=frozen)
        return vars(model).get("sight")

    def survey(self) -> None:
        """Read `two_way` off the masks that the model builds. It must have its own attention meanwhile."""
        inputs = self.processor.process(PIL.Image.new("RGB", TRIAL_SIZE, "red"))
        masks, first = self._until_text(inputs).get("attention_mask"), self.processor.expansion(TRIAL_SIZE).start
        by_type: Mapping[str, Any] = masks if isinstance(masks, Mapping) else {"full_attention": masks}
        ahead = {kind: mask[0, 0, first, first + 1] for kind, mask in by_type.items() if _is_dense(mask)}
        self.two_way = frozenset(kind for kind, at in ahead.items() if (at if at.dtype == torch.bool else at == 0))
        self.type_inputs = frozenset(name for name in inputs if name.endswith("token_type_ids"))

    def slots(self, placed: PlacedImage) -> Slots:
        """The image's placeholders in a forward of its whole sequence."""
        slots = self.processor.expansion(placed.image.size).slots
        if placed.end - placed.start != slots[-1] + 1:
            raise OptionsError(
                f"{self._model.name_or_path!r} makes {slots[-1] + 1} tokens of an image that has "
                f"{placed.end - placed.start} in the sample. All models need the actor's processor, and one "
                "--data.processor_kwargs."
            )
        return Slots(placed.image, placed.start + slots, np.arange(len(slots)))

    def blocks(self, images: Images) -> list[tuple[int, int]]:
        """The stretches of a sequence whose tokens all see each other, in the layers that are `two_way`."""
        indices = [self.slots(placed).indices for placed in images] if self.two_way else []
        runs = (run for own in indices for run in np.split(own, np.flatnonzero(np.diff(own) > 1) + 1))
        return [(int(run[0]), int(run[-1]) + 1) for run in runs]

    def positions(self, length: int, images: Images) -> np.ndarray:
        """The position ids of a sequence: [length], or [3, length] for a model that counts rows and columns."""
        if self._rotary is None:
            return np.arange(length)
        positions = np.tile(np.arange(max([length, *(placed.end for placed in images)])), (3, 1))
        for image, start, end in images:
            positions[:, start:end] = positions[0, start] + self._grid(image.size)
            positions[:, end:] = positions[:, start:end].max() + 1 + np.arange(positions.shape[1] - end)
        return positions[:, :length]

    @contextmanager
    def showing(self, slots: Sequence[Slots]) -> Iterator[None]:
        """Encode the images, each once. A forward of one row of tokens inside gets them at their indices."""
        if not (slots := sorted((each for each in slots if len(each.indices)), key=lambda each: each.indices[0])):
            yield
            return
        encoded = {image: self._features(image) for image in dict.fromkeys(each.image for each in slots)}
        features = torch.cat([encoded[each.image][each.features] for each in slots])
        indices = torch.from_numpy(np.concatenate([each.indices for each in slots])).to(features.device)

        def merge(_: nn.Module, args: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            if (embeddings := given.get("inputs_embeds")) is None:
                embeddings = self._model.get_input_embeddings()(given["input_ids"])
            first, *deep = features.to(embeddings.dtype).unbind(1)
            given = given | {"input_ids": None, "inputs_embeds": embeddings.index_copy(1, indices, first[None])}
            if deep:
                nowhere = torch.zeros(embeddings.shape[:2], dtype=torch.bool, device=indices.device)
                given |= {"visual_pos_masks": nowhere.index_fill(1, indices, True), _DEEP: deep}
            return args, given

        with self._text.register_forward_pre_hook(merge, with_kwargs=True):
            yield

    @contextmanager
    def holding_still(self) -> Iterator[None]:
        """Inside, the weights do not change and no gradient is needed. So a trained tower's features are kept too."""
        frozen, self.frozen = self.frozen, True
        try:
            yield
        finally:
            self.frozen = frozen
            if not frozen:
                self.forget()

    def knows(self, image: Image) -> bool:
        """Whether its features are kept, so that showing it needs no pixels."""
        return (image.digest, self._embedding.dtype) in self._kept

    def learn(self, image: Image, inputs: Mapping[str, Tensor]) -> None:
        """Keep its features, from what the processor has made of it elsewhere. Only inside `holding_still`."""
        self._features(image, inputs)

    def forget(self) -> None:
        """Drop the kept features, since the tower has other weights."""
        self._kept.clear()

    @property
    def _embedding(self) -> Any:
        return self._model.get_input_embeddings().weight

    def _features(self, image: Image, inputs: Mapping[str, Tensor] | None = None) -> Tensor:
        """[placeholders, layers that take features, width]."""
        if not self.frozen:
            return self._encode(image)
        weight = self._embedding
        if (key := (image.digest, weight.dtype)) not in self._kept:
            with torch.no_grad():
                self._kept[key] = self._encode(image, inputs).cpu()
        return self._kept[key].to(weight.device)

    def _encode(self, image: Image, inputs: Mapping[str, Tensor] | None = None) -> Tensor:
        given = self._until_text(inputs or self.processor.inputs(image))
        expansion = self.processor.expansion(image.size)
        first = given["inputs_embeds"][0, expansion.start + expansion.slots]
        return torch.stack([first, *(given.get(_DEEP) or ())], 1)

    def _until_text(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        """What the model gives its text model."""
        given: dict[str, Any] = {}

        def stop(_: nn.Module, args: Any, arguments: dict[str, Any]) -> None:
            given.update(arguments)
            raise _Reached

        embedding = self._model.get_input_embeddings()
        with (
            # Or each image would give the whole embedding a gradient of zeros.
            embedding.register_forward_hook(lambda _, args, output: output.detach()),
            self._text.register_forward_pre_hook(stop, with_kwargs=True),
            suppress(_Reached),
        ):
            self.own_forward(inputs)
        return given

    def own_forward(self, inputs: Mapping[str, Tensor], part: nn.Module | None = None) -> Any:
        """The model, or a part of it, on a processor's output."""
        device = self._embedding.device
        try:
            return (part or self._model)(**{name: each.to(device) for name, each in inputs.items()}, use_cache=False)
        finally:
            if self._rotary is not None:
                self._rotary.rope_deltas = None  # type: ignore[assignment]  # or it would shift later text by them

    def _grid(self, size: tuple[int, int]) -> np.ndarray:
        """The positions of an image's tokens, counted from the first."""
        if size not in self._grids:
            expansion, index = self.processor.expansion(size), self._rotary.get_rope_index  # type: ignore[union-attr]
            ids = torch.from_numpy(expansion.core).long()[None]
            offered = {"mm_token_type_ids": (ids == self.processor.placeholder).int(), "image_grid_thw": expansion.grid}
            taken = inspect.signature(index).parameters  # type: ignore[arg-type]
            positions = index(ids, **{name: each for name, each in offered.items() if name in taken})[0]  # type: ignore[operator]
            self._grids[size] = positions[-3:, 0].numpy()
        return self._grids[size]


def _is_dense(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.dim() == 4
