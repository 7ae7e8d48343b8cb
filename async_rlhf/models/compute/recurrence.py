"""The recurrent and convolutional layers of a hybrid model, in a pack.

Such a layer carries a state from token to token, which must not pass from one sample into the next. So it is given
the pack's sequences whole, side by side, and each token's output is put back where it was. All else stays packed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from async_rlhf.models.compute.attention_kernels import copies
from async_rlhf.models.compute.pack import Pack, Segment
from async_rlhf.models.vision.towers import text_model

ATTENTION_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
MAX_PADDING = 0.25  # of a batch of sequences
# With more tokens than this many per token of the pack, the layer's activations are computed again, a batch at a time.
MAX_KEPT = 1.5
_MIXER_NAMES = ("linear_attn", "conv", "mamba")

Forward = Callable[..., Any]


class SequenceBatch(NamedTuple):
    """Some of a pack's sequences, side by side, for a recurrent layer."""

    indices: Tensor  # [sequences, length]. They are padded at the end, where that reaches no real token
    outputs: Tensor  # which of these, counted through, are the pack's own tokens
    targets: Tensor  # where those go among this rank's tokens


def recurrent_layers(model: PreTrainedModel) -> list[tuple[str, nn.Module | None, nn.Module | None]]:
    """Of each layer without attention: its type, its block, and the part that mixes tokens, where these are found."""
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    blocks = dict(enumerate(getattr(text_model(model), "layers", ())))
    return [
        (kind, block := blocks.get(number), next(filter(None, (getattr(block, n, None) for n in _MIXER_NAMES)), None))
        for number, kind in enumerate(kinds)
        if kind not in ATTENTION_TYPES
    ]


def prepare_recurrence(block: nn.Module, mixer: nn.Module) -> None:
    """Have the mixer follow the pack that its block is given, which not all blocks pass on."""
    mixer.forward = by_sequence = _BySequence(mixer.forward)
    block.forward = partial(by_sequence.within, block.forward)


class _BySequence:
    """The forward of a recurrent layer's mixer, which runs it over a pack's sequences."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._pack: Pack | None = None

    def within(self, block: Forward, *args: Any, **kwargs: Any) -> Any:
        self._pack = kwargs.get("pack")
        try:
            return block(*args, **kwargs)
        finally:
            self._pack = None

    @torch.compiler.disable  # each pack would need a graph of its own
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (pack := self._pack) is None:
            return self._forward(*args, **kwargs)
        hidden = (args[0] if args else kwargs["hidden_states"])[0]
        states = pack.split.all_tokens(hidden) if pack.split else hidden
        if "sequences" not in pack.layouts:
            pack.layouts["sequences"] = _batches(pack)
        batches: Any = pack.layouts["sequences"]

        def mix(states: Tensor, batch: SequenceBatch) -> Tensor:
            return self._forward(copies(states, batch.indices)).flatten(0, 1).index_select(0, batch.outputs)

        keeps = sum(batch.indices.numel() for batch in batches) <= MAX_KEPT * len(hidden)
        compute = mix if keeps else partial(checkpoint, mix, use_reentrant=False)
        outputs = torch.cat([compute(states, batch) for batch in batches])
        targets = torch.cat([batch.targets for batch in batches])
        return outputs.new_zeros(len(hidden), outputs.shape[1]).index_copy(0, targets, outputs)[None]


def _batches(pack: Pack) -> list[SequenceBatch]:
    """The sequences that this rank's tokens lie in, up to the last of those. Similar lengths go together."""
    sequences: list[Segment] = []
    for indices, own in pack.segments:
        start, end = len(indices) - own + np.searchsorted(indices[-own:], [pack.own.start, pack.own.stop])
        if end > start:
            sequences.append((indices[:end], end - start))
    groups: list[list[Segment]] = []
    # A rank that has only padding computes a token all the same, so that the layer gets a gradient there too.
    for sequence in sorted(sequences or [(np.zeros(1, np.int64), 0)], key=lambda each: -len(each[0])):
        longest = len(groups[-1][0][0]) if groups else np.inf
        if len(sequence[0]) < (1 - MAX_PADDING) * longest or (len(groups[-1]) + 1) * longest > pack.tokens.shape[1]:
            groups.append([])
        groups[-1].append(sequence)

    parts = []
    for group in groups:
        indices = np.zeros((len(group), len(group[0][0])), np.int64)
        is_own = np.zeros(indices.shape, bool)
        for number, (seen, own) in enumerate(group):
            indices[number, : len(seen)], is_own[number, len(seen) - own : len(seen)] = seen, True
        parts += [indices.flatten(), np.flatnonzero(is_own), indices[is_own] - pack.own.start]
    tensors = pack.tensor(parts).split([len(part) for part in parts])  # a copy to a GPU waits, so there is one
    return [
        SequenceBatch(indices.view(len(group), -1), outputs, targets)
        for group, indices, outputs, targets in zip(groups, tensors[::3], tensors[1::3], tensors[2::3], strict=True)
    ]
