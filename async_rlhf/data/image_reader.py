"""Turns an image, in any form that it is given in, into a file that is known to open."""

import base64
import functools
import hashlib
import io
import os
import ssl
import string
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
import PIL.Image

from async_rlhf.data.rows import BadRow, quoted
from async_rlhf.models.vision.processor import FORMATS, open_image, upright_in_8_bits
from async_rlhf.tls import client_context
from async_rlhf.types import Image

MAX_PIXELS = 64_000_000
MAX_BYTES = 32 * 2**20
_AT_ONCE = 4  # images that are being decoded, of which each may take half a gigabyte
_LARGE = 16_000_000  # pixels
_REMEMBERED = 4096
_SHORTEST_BASE64 = 44  # characters; no image is smaller
_FIELDS = ("bytes", "image", "image_url", "url", "path", "base64")
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
_TO_8_BITS = "Scale it to whole numbers from 0 to 255, as uint8."
_UNKNOWN_FORMAT = f"an image is not a file of one of the formats {', '.join(FORMATS)}"


def raw_image(value: Any) -> Any:
    """The raw image in a cell or a message's part: a path, a URL, bytes or a picture, or None. No file is opened.

    A picture is copied, since its owner may close it or draw on it before it is encoded.
    """
    if isinstance(value, Mapping):
        found = (raw_image(value[name]) for name in _FIELDS if name in value)
        return next((raw for raw in found if raw is not None), None)
    if isinstance(value, PIL.Image.Image | np.ndarray):
        if isinstance(value, np.ndarray) and value.dtype not in (np.uint8, np.uint16, np.bool_):
            raise BadRow(f"an image is an array of {value.dtype}, in which no number is known to be white", _TO_8_BITS)
        with _decoding():
            picture = PIL.Image.fromarray(value) if isinstance(value, np.ndarray) else value
            if getattr(picture, "tile", None) and picture.format not in (*FORMATS, "MPO"):  # it is yet to be decoded
                raise BadRow(_UNKNOWN_FORMAT)
            _check_pixels(picture)
            return picture.copy()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str):
        return value.strip() or None
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value) or None
    if value is None or isinstance(value, Image):
        return value
    raise BadRow(f"an image is of type {type(value).__name__}, not a path, a URL, base64, bytes or a PIL image")


def is_data_url(raw: Any) -> bool:
    return isinstance(raw, str) and raw[:5].lower() == "data:"


def is_address(raw: Any) -> bool:
    return isinstance(raw, str) and raw[:8].lower().startswith(("http://", "https://"))


def data_url(image: Image) -> str:
    kind = PIL.Image.open(io.BytesIO(image.file), formats=FORMATS).get_format_mimetype()
    return f"data:{kind};base64,{base64.b64encode(image.file).decode()}"


class ImageReader:
    """Reads raw images, and checks that they decode. All methods block, and may be called from any thread."""

    def __init__(self) -> None:
        self._decoders = threading.Semaphore(_AT_ONCE)
        self._sizes: dict[bytes, tuple[int, int]] = {}  # by digest, since a chat sends its images with every turn

    def read(self, raw_images: Sequence[Any], folder: Path | None = None) -> tuple[Image, ...]:
        """The images for what `raw_image` gave. None is decoded until all have passed the cheap checks.

        A relative path is looked for in `folder` and in the working directory.
        """
        files = [raw if isinstance(raw, Image) else self._file(raw, folder) for raw in raw_images]
        return tuple(each if isinstance(each, Image) else self._decoded(*each) for each in files)

    def _file(self, raw: Any, folder: Path | None) -> tuple[bytes, bytes]:
        """The digest and the bytes of a raw image's file."""
        if isinstance(raw, PIL.Image.Image):
            file = _as_png(raw)
        elif len(file := raw if isinstance(raw, bytes) else self._named(raw, folder)) > MAX_BYTES:
            raise BadRow(f"an image's file has more than {MAX_BYTES >> 20} MiB, which is the limit")
        if (digest := hashlib.blake2b(file, digest_size=16).digest()) not in self._sizes:
            with _decoding():
                _check_pixels(picture := PIL.Image.open(io.BytesIO(file), formats=FORMATS))
                _check_whole(picture)
        return digest, file

    def _decoded(self, digest: bytes, file: bytes) -> Image:
        if (size := self._sizes.get(digest)) is None:
            with self._decoders, _decoding():
                size = open_image(Image(digest, (0, 0), file)).size  # just as a worker will
            if len(self._sizes) >= _REMEMBERED:
                self._sizes.clear()
            self._sizes[digest] = size
        return Image(digest, size, file)

    def _named(self, text: str, folder: Path | None) -> bytes:
        if is_data_url(text):
            return _from_base64(text.partition(",")[2])
        if is_address(text):
            from async_rlhf.data.downloads import download

            return download(text, MAX_BYTES, self._tls)
        scheme, has_scheme, _ = text[:16].lower().partition("://")
        if has_scheme and scheme != "file":
            raise BadRow("an image's URL is not one of http, https, file or data")
        return _from_disk(unquote(urlsplit(text).path) if has_scheme else text, folder)

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        return client_context()


def _from_disk(text: str, folder: Path | None) -> bytes:
    """The bytes of the file that the text names. Text that names no file may be base64."""
    name = os.path.expanduser(text)
    paths = list(dict.fromkeys(os.path.abspath(os.path.join(each, name)) for each in (folder or "", "")))
    if not (found := list(filter(os.path.isfile, paths))):
        if len(text) >= _SHORTEST_BASE64 and "." not in text:
            return _from_base64(text)
        shown = [quoted(path.partition("?")[0], 300) for path in paths]  # a URL without its scheme may hold a token
        raise BadRow("an image's file does not exist", f"There is no {' and no '.join(shown)}.")
    if not os.path.samefile(found[0], found[-1]):
        both = " and ".join(quoted(path, 300) for path in found)
        raise BadRow("an image's path fits two files", f"They are {both}. Write the whole path, or start elsewhere.")
    try:
        with open(found[0], "rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadRow("an image's file cannot be read", f"{quoted(found[0], 300)}: {error.strerror}.") from None


def _from_base64(text: str) -> bytes:
    try:
        letters = text.encode("ascii").translate(None, string.whitespace.encode()).rstrip(b"=")
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
    except ValueError:
        raise BadRow("an image is neither a file that exists nor valid base64") from None


def _as_png(picture: PIL.Image.Image) -> bytes:
    with _decoding():
        picture = upright_in_8_bits(picture)
        if picture.mode not in _PNG_MODES:
            picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
        picture.save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()


def _check_pixels(picture: PIL.Image.Image) -> None:
    if picture.width * picture.height > MAX_PIXELS:
        raise PIL.Image.DecompressionBombError
    if picture.mode in ("F", "I"):
        raise BadRow("an image has floats or 32-bit numbers, of which none is known to be white", _TO_8_BITS)


def _check_whole(picture: PIL.Image.Image) -> None:
    """Find out that a large PNG or JPEG is cut off, without the memory for its pixels."""
    if picture.width * picture.height > _LARGE:
        if picture.draft(None, (1, 1)):  # a JPEG, which is then decoded at an eighth of its size
            picture.load()
        else:
            picture.verify()


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except BadRow:
        raise
    except PIL.UnidentifiedImageError:
        raise BadRow(_UNKNOWN_FORMAT) from None
    except PIL.Image.DecompressionBombError:
        raise BadRow(f"an image has more than {MAX_PIXELS:,} pixels, which is the limit") from None
    except Exception as error:  # PIL's decoders share no base class
        raise BadRow("an image is broken or cut off", f"PIL says {quoted(error, 200)}.") from None
