"""Small copies of the logged samples' images, for the report. A sample's line holds only their digests. Blocking."""

import base64
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from async_rlhf.models.vision.processor import open_image
from async_rlhf.tracking import files

SIDE = 160  # pixels
PER_SAMPLE = 4
MAX_BYTES = 32_000  # noise of that size takes half as much


def with_digests(folder: Path, record: Mapping[str, Any]) -> Mapping[str, Any]:
    """A sample's record as it is written. Its first images get thumbnails in the run's folder."""
    if not (images := record.get("images")):
        return record
    for image in images[:PER_SAMPLE]:
        if not (path := _path(folder, image.digest.hex())).exists():
            path.parent.mkdir(0o700, exist_ok=True)
            picture = open_image(image)
            picture.thumbnail((SIDE, SIDE))
            picture.info.clear()  # a photo's comment is not for the report's readers
            with files.replacing(path, private=True) as file:
                picture.save(file, "JPEG", quality=80)
    return {**record, "images": [image.digest.hex() for image in images]}


def data_urls(folder: Path, sample: Mapping[str, Any]) -> Iterator[str]:
    """The data URLs of a sample's thumbnails, as far as they are still there."""
    for digest in sample.get("images", ())[:PER_SAMPLE]:
        if re.fullmatch("[0-9a-f]+", str(digest)):
            with suppress(OSError):
                if (path := _path(folder, digest)).stat().st_size <= MAX_BYTES:
                    yield f"data:image/jpeg;base64,{base64.b64encode(path.read_bytes()).decode()}"


def _path(folder: Path, digest: str) -> Path:
    return folder / files.THUMBNAILS / f"{digest}.jpg"
