"""A prompt's images, as the runners need them: which tokens get their features, and what that does to the others."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn

from async_rlhf.engines.partial_completion import PartialCompletion
from async_rlhf.models.vision.images import Slots, Vision
from async_rlhf.models.vision.towers import text_model

Blocks = Sequence[tuple[int, int]]  # stretches of a prompt whose tokens see each other, also ahead


def position_ids(vision: Vision, group: Sequence[PartialCompletion]) -> np.ndarray:
    """The position ids of the group's tokens, as [axis, token]. Each row notes where its next positions go on."""
    length = len(group[0].tokens)
    positions = np.atleast_2d(vision.positions(length + 1, group[0].request.images))
    for row in group:
        row.position_shift = int(positions[0, length]) - length
    return positions[:, :length]


def slots_from(vision: Vision, row: PartialCompletion, start: int, index: int) -> list[Slots]:
    """The row's placeholders in a forward that has its tokens from `start` on, with the first of them at `index`."""
    return [vision.slots(each).within(start, len(row.tokens), index) for each in row.request.images if each.end > start]


@contextmanager
def opening_masks(model: Any, layer_types: frozenset[str], blocks: Blocks) -> Iterator[None]:
    """In a forward of one whole row with eager attention, these types of layer see ahead within each block."""

    def opened(mask: Tensor) -> Tensor:
        mask = mask.clone()
        for start, end in blocks:
            mask[..., start:end, start:end].tril_()  # an additive mask hides nothing where it is 0
        return mask

    def change(_: nn.Module, args: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        masks = given["attention_mask"]
        if isinstance(masks, Mapping):
            masks = {kind: opened(mask) if kind in layer_types else mask for kind, mask in masks.items()}
        return args, given | {"attention_mask": opened(masks) if isinstance(masks, Tensor) else masks}

    if not blocks:
        yield
        return
    with text_model(model).register_forward_pre_hook(change, with_kwargs=True):
        yield
