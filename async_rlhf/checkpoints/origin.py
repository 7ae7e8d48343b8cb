"""The record in an exported model of the run and the step that it came from. Every function blocks."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from async_rlhf.checkpoints import disk

FORMAT = 1
FILE = ".async_rlhf.json"
WEIGHTS = r"(model|pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
_BLOCKS, _BLOCK_BYTES = 16, 2**16


class Origin(NamedTuple):
    run: str | None = None  # the run's id
    step: int | None = None


def write_origin(folder: Path, origin: Origin) -> None:
    fields = {"format": FORMAT, **origin._asdict(), "weights": weight_digests(folder)}
    (folder / FILE).write_text(json.dumps(fields, indent=2) + "\n")


def read_origin(folder: Path) -> Origin | None:
    """None without a record. A record that does not fit the weights beside it names no run and no step."""
    try:
        fields = json.loads((folder / FILE).read_bytes())
        fits = fields["format"] == FORMAT and not differ(fields["weights"], weight_digests(folder))
        return Origin(fields["run"], fields["step"]) if fits else Origin()
    except (OSError, ValueError, KeyError, TypeError):
        return None


def weight_digests(folder: Path) -> dict[str, str]:
    """Tells models apart in no time, by blocks from all over each file. Training changes nearly every block."""
    digests = {}
    for path in disk.matching(folder, WEIGHTS):
        if path.suffix != ".json":
            size, digest = path.stat().st_size, hashlib.blake2b(digest_size=16)
            with path.open("rb") as file:
                for block in range(_BLOCKS):
                    file.seek(size * block // _BLOCKS)
                    digest.update(file.read(_BLOCK_BYTES))
            digests[path.name] = digest.hexdigest()
    return digests


def differ(recorded: Mapping[str, str], present: Mapping[str, str]) -> bool:
    """An export that was cut short may lack some of its files."""
    return not present.items() <= recorded.items()
