"""Write a model in transformers' format from a stream of tensors, so that it is never whole in memory."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

SHARD_BYTES = 5 * 2**30


def with_checkpoint_names(
    model: PreTrainedModel, weights: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Undo what transformers does to a checkpoint as it loads it, such as fusing the experts."""
    if not getattr(model, "_weight_conversions", None):
        yield from weights
        return
    # A conversion may join the weights of sibling layers, so those go through it together.
    for _, siblings in groupby(weights, key=lambda item: item[0].rsplit(".", 2)[0]):
        for name, tensor in revert_weight_conversion(model, dict(siblings)).items():
            yield name, tensor.contiguous()


def write_weights(weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    parts: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    pending_bytes = total_bytes = 0

    def flush() -> None:
        save_file(pending, folder / f"part-{len(parts)}", {"format": "pt"})
        parts.append(list(pending))
        pending.clear()

    for name, tensor in weights:
        if pending and pending_bytes + tensor.nbytes > SHARD_BYTES:
            flush()
            pending_bytes = 0
        # safetensors refuses views into a larger tensor, which an unfused expert is.
        is_view = tensor.untyped_storage().nbytes() != tensor.nbytes
        pending[name] = tensor.to("cpu", copy=is_view).contiguous()
        pending_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush()

    if len(parts) == 1:
        (folder / "part-0").replace(folder / "model.safetensors")
        return
    files: dict[str, str] = {}
    for number, names in enumerate(parts):
        file = f"model-{number + 1:05d}-of-{len(parts):05d}.safetensors"
        (folder / f"part-{number}").replace(folder / file)
        files |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
