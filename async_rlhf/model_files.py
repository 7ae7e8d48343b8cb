"""The files of a model, which lie in a folder or come from the hub."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

# In the order in which transformers looks for them.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def find_file(path: str, name: str) -> Path | None:
    """Where that file of a folder or a hub model is on this machine. Blocking.

    The hub is asked only if its cache has neither the file nor a note that there is none.
    """
    from huggingface_hub import try_to_load_from_cache
    from transformers.utils import cached_file

    with suppress(OSError, ValueError):
        file = (None if Path(path).is_dir() else try_to_load_from_cache(path, name)) or cached_file(path, name)
        return Path(file) if isinstance(file, str) else None
    return None


def has_own_weights(folder: Path) -> bool:
    """Whether a folder holds a whole model's weights, and not just an adapter's."""
    return any((folder / name).is_file() for name in _WEIGHTS)


def weight_files(path: str, *, adapter: bool = False) -> list[Path]:
    """The files with the tensors of a model, or of an adapter. Raises FileNotFoundError."""
    names = _ADAPTER_WEIGHTS if adapter else _WEIGHTS
    first = next(filter(None, (find_file(path, name) for name in names)), None)
    if first is None:
        raise FileNotFoundError(f"{names[0]} is missing.")
    if first.suffix != ".json":
        return [first]
    shards = {
        name: find_file(path, name) for name in sorted(set(json.loads(first.read_bytes())["weight_map"].values()))
    }
    if missing := [name for name, file in shards.items() if file is None]:
        raise FileNotFoundError(f"{missing[0]} is missing.")
    return list(filter(None, shards.values()))


def open_tensors(files: Sequence[Path]) -> dict[str, Any]:
    """`tensors[name][...]` reads one."""
    from safetensors import safe_open

    tensors: dict[str, Any] = {}
    for file in files:
        if file.suffix == ".bin":
            from transformers.modeling_utils import load_state_dict

            tensors |= load_state_dict(str(file))
        else:
            opened = safe_open(file, "pt")
            tensors |= {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
    return tensors
