"""A vision model's processor: which tokens stand for an image, and which pixels its tower is given.

The driver needs the tokens alone, and they depend on nothing but the image's size. Workers make the pixels.
"""

from __future__ import annotations

import difflib
import functools
import inspect
import io
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageOps

from async_rlhf.errors import DataError, OptionsError
from async_rlhf.models.io.formats import ModelFiles
from async_rlhf.text.tokenizer import first_line, load_tokenizer, processor_home
from async_rlhf.types import Image, Images, Ints, PlacedImage

if TYPE_CHECKING:
    from async_rlhf.config import Config

TRIAL_SIZE = (96, 64)
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # for some others, such as EPS, PIL starts a program
# Tokens do not depend on the pixels' values, and these take most of a processor's time.
_QUICK: dict[str, Any] = {"do_rescale": False, "do_normalize": False, "resample": PIL.Image.Resampling.NEAREST}


class Expansion(NamedTuple):
    """What the processor makes of the mark of one image."""

    text: str
    ids: Ints
    start: int  # of its first placeholder in `ids`
    slots: np.ndarray  # all placeholders, counted from there. Marks of tiles and rows may lie between them
    grid: Any  # its patches in time, height and width, for the models that give tokens positions in those

    @property
    def core(self) -> Ints:
        """The tokens that a `PlacedImage` spans."""
        return self.ids[self.start : self.start + self.slots[-1] + 1]


class ImageProcessor:
    """A vision model's processor. All methods block, and may be called from any thread."""

    def __init__(self, config: Config, files: ModelFiles | None = None) -> None:
        """The processor of `files`, or else the actor's."""
        files = files or ModelFiles.read(config, "actor")
        if not files.has_tower:
            raise files.refuse("has no vision tower. Name a vision model, or leave out --data.max_images_per_prompt.")
        self._tokenizer = load_tokenizer(files.path, config)
        self._processor = _load(files, self._tokenizer)
        self.image_processor = self._processor.image_processor
        self.arguments = _checked(config.data.processor_kwargs, self._processor)
        self._lock = threading.Lock()  # a processor changes its tokenizer's state
        self.placeholder: int = files.settings.image_token_id
        self.mark: str = self._processor.image_token  # stands for an image in a text, as a chat template writes it
        # Qwen's templates put these around the mark. Other processors add theirs when they expand it.
        around = [getattr(files.settings, f"vision_{end}_token_id", None) for end in ("start", "end")]
        self.plain_mark = self.mark if None in around else self.mark.join(self._tokenizer.convert_ids_to_tokens(around))
        self.reserved = [self.placeholder, self._tokenizer.convert_tokens_to_ids(self.mark)]  # no text may hold these
        self.expansion = functools.lru_cache(maxsize=4096)(self._expand)  # by an image's size
        try:
            self.expansion(TRIAL_SIZE)
        except DataError as error:
            raise files.refuse(f"cannot be given images: {error} Check --data.processor_kwargs.") from error

    def expand(self, text: str, images: Sequence[Image]) -> str:
        first, *rest = text.split(self.mark)
        if len(rest) != len(images):
            raise DataError(f"The text has {len(rest)} mark(s) of an image, for {len(images)} image(s).")
        return first + "".join(self.expansion(each.size).text + after for each, after in zip(images, rest, strict=True))

    def locate(self, ids: Sequence[int] | Ints, images: Sequence[Image]) -> Images:
        """Where the images lie in expanded tokens. These must hold no placeholder that the policy sampled."""
        ids, placed, start = np.asarray(ids), list[PlacedImage](), 0
        for image in images:
            core = self.expansion(image.size).core
            indices = start + np.flatnonzero(ids[start:] == self.placeholder)
            found = next((int(at) for at in indices if np.array_equal(ids[at : at + len(core)], core)), None)
            if found is None:
                raise DataError(f"The tokens lack those of image {len(placed) + 1}, or hold only a part of them.")
            placed.append(PlacedImage(image, found, start := found + len(core)))
        return tuple(placed)

    def extent(self, placed: PlacedImage) -> range:
        """The image's tokens with those that open and close it."""
        expansion, around = self.expansion(placed.image.size), int(self.plain_mark != self.mark)
        start = placed.start - expansion.start
        return range(max(start - around, 0), start + len(expansion.ids) + around)

    def inputs(self, image: Image, after: str = "") -> Mapping[str, Any]:
        """The arguments of the model's own forward for this image and the text after it, as tensors."""
        return self.process(open_image(image), after)

    def process(self, picture: PIL.Image.Image, after: str = "", **changes: Any) -> Mapping[str, Any]:
        try:
            with self._lock:
                return self._processor(
                    text=[self.mark + after],
                    images=[[picture]],
                    add_special_tokens=False,
                    return_tensors="pt",
                    **deepcopy(self.arguments) | changes,
                )
        except Exception as error:  # each processor has its own ways to refuse
            width, height = picture.size
            raise DataError(
                f"The processor refuses an image of {width} x {height} pixels: {first_line(error).rstrip('.')}."
            ) from error

    def _expand(self, size: tuple[int, int]) -> Expansion:
        known = self.image_processor.valid_kwargs.__annotations__
        inputs = self.process(PIL.Image.new("RGB", size), **{name: _QUICK[name] for name in _QUICK.keys() & known})
        ids = inputs["input_ids"][0].numpy().astype(np.int32)
        if not len(slots := np.flatnonzero(ids == self.placeholder)):
            raise DataError(f"The processor makes no tokens of an image of {size[0]} x {size[1]} pixels.")
        text = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return Expansion(text, ids, int(slots[0]), slots - slots[0], inputs.get("image_grid_thw"))


def open_image(image: Image) -> PIL.Image.Image:
    """The picture as a person sees it: upright, in RGB, and on white where it is transparent."""
    picture = upright_in_8_bits(PIL.Image.open(io.BytesIO(image.file), formats=FORMATS))
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def upright_in_8_bits(picture: PIL.Image.Image) -> PIL.Image.Image:
    picture.load()
    with suppress(Exception):  # the pixels are whole, and a viewer would show them despite a damaged EXIF block
        picture = PIL.ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):  # PIL would clip it to 8 bits, and so make it white
        return PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    return picture


def trial_image() -> Image:
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3, 3), np.uint8)
    PIL.Image.fromarray(pixels).resize(TRIAL_SIZE).save(file := io.BytesIO(), "PNG")
    return Image(b"trial", TRIAL_SIZE, file.getvalue())


def _load(files: ModelFiles, tokenizer: Any) -> Any:
    """The processor without its parts for video and audio, which need torchvision."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

    home = processor_home(files.path)
    try:
        kind: Any = PROCESSOR_MAPPING[type(files.settings)]
        stored, accepted = kind.get_processor_dict(home)[0], inspect.signature(kind.__init__).parameters
        arguments = {name: value for name, value in stored.items() if name in accepted}
        arguments |= dict.fromkeys(kind.get_attributes())
        arguments |= {"image_processor": AutoImageProcessor.from_pretrained(home), "tokenizer": deepcopy(tokenizer)}
        return type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})(**arguments)
    except (ImportError, OSError, KeyError, ValueError, TypeError, AttributeError) as error:
        lacks_package = isinstance(error, ImportError) or "torchvision" in str(error)
        remedy = "Install torchvision." if lacks_package else "Copy the processor's files from the original model."
        raise files.refuse(f"has no processor for images that loads: {first_line(error)} {remedy}") from error


def _checked(arguments: Mapping[str, Any], processor: Any) -> dict[str, Any]:
    """The arguments, unless the processor does not know one. It would ignore that in silence."""
    known = {*processor.image_processor.valid_kwargs.__annotations__, *inspect.signature(processor).parameters}
    known -= {"images", "text", "videos", "audio", "kwargs", "return_tensors"}
    if unknown := sorted(arguments.keys() - known):
        close = difflib.get_close_matches(unknown[0], known, n=1)
        raise OptionsError(
            f"The model's processor does not read {unknown[0]!r} of --data.processor_kwargs. "
            + (f"Did you mean {close[0]!r}?" if close else f"It reads {', '.join(sorted(known))}.")
        )
    return dict(arguments)
