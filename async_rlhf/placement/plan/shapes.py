"""The sizes of a model that the memory estimate needs."""

from dataclasses import dataclass
from typing import NamedTuple

from async_rlhf.placement.mixtures import Mixture


@dataclass(frozen=True)
class Block:
    """One of a model's repeated layers. A width counts numbers per token."""

    parameters: int
    largest_tensor: int
    adapter_width: int  # LoRA's parameters per unit of rank, if it is on every matrix
    inner_width: int  # of the feed-forward part that every token passes through
    packable_parameters: int = 0  # those that --ds.load_in_4bit holds in 4 bits
    heads: int = 0
    query_width: int = 0
    key_value_width: int = 0  # of the keys and the values together
    cache_width: int = 0  # what vLLM keeps of them, which latent attention compresses
    recurrent_width: int = 0  # of the values of a recurrent or convolutional part
    experts: int = 0
    routes: int = 0  # the experts that one token passes through
    expert_width: int = 0
    expert_parameters: int = 0  # of all experts
    fused_norms: bool = False  # whether models/compute/fused.py knows its norms,
    fused_gate: bool = False  # and its feed-forward part


class Tower(NamedTuple):
    """A vision tower with its projector. All its sizes are 0 in a model that has none."""

    parameters: int = 0
    layers: int = 0
    hidden: int = 0
    inner: int = 0
    patches: int = 0  # for each token that the text model gets

    def layer(self, tokens: float, width: int) -> float:
        """The bytes that one layer keeps for the backward pass, for images that make this many tokens."""
        return tokens * self.patches * width * (12 * self.hidden + 4 * self.inner)

    def kept(self, tokens: float, width: int, *, recomputes: bool) -> float:
        each = tokens * self.patches * width * self.hidden if recomputes else self.layer(tokens, width)
        return self.layers * each + self.layer(tokens, width)  # the last is for the pixels and the projector


@dataclass(frozen=True)
class Shape:
    """The sizes of a whole model."""

    kind: str  # transformers' model type of its text model
    hidden: int
    vocabulary: int
    blocks: tuple[Block, ...]
    embedding_parameters: int  # all of the text model's that are neither in a block nor in the head
    head_parameters: int  # 0 for a head that is tied to the embedding
    tower_parameters: int  # with those of an audio tower, which may be loaded and is never used
    vision: Tower
    packs: bool  # whether a micro-batch may hold several samples, and be split over ranks
    eager: bool  # whether attention holds a score for each pair of a sample's tokens
    context: int | None
    mixture: Mixture | None = None

    @property
    def text_parameters(self) -> int:
        return self.embedding_parameters + sum(block.parameters for block in self.blocks) + self.head_parameters

    @property
    def parameters(self) -> int:
        return self.text_parameters + self.tower_parameters

    @property
    def largest_tensor(self) -> int:
        return max(self.embedding_parameters, *(block.largest_tensor for block in self.blocks))
