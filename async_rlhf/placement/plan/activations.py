"""The bytes that a micro-batch takes on its way through a model.

The factors count the tensors that transformers' blocks hold. The tests check them against the real models.
"""

import math
from dataclasses import dataclass

from async_rlhf.placement.plan.shapes import Block, Shape

FLOAT32 = 4
MAX_KEPT = 1.5  # as in models/compute/recurrence.py, which imports torch
BUSIEST = 2  # times its share of the tokens, which a rank with split experts is taken to get in any layer
_SCORE_COPIES = 4  # the softmax is taken in float32, and kept in both types
_NORMED_HEADS = ("qwen3", "gemma3", "gemma4", "olmo", "glm4_moe", "llama4")
_SANDWICHED = ("gemma2", "gemma3_text", "gemma4_text", "glm4")


@dataclass(frozen=True)
class MicroBatch:
    """The largest micro-batch of a role on one device. Its methods give bytes."""

    shape: Shape
    tokens: float  # on this device
    longest: int  # tokens in the longest sample
    expansion: float  # copies of keys and values per token: each branch of a pack has its own of its prefix
    width: int  # bytes per number in the compute type
    split: int  # among how many devices the heads and the feed-forward blocks are split
    adapted: bool  # by LoRA, which adds to each product, or for experts to a copy of their weights
    sequence: int  # among how many devices the tokens are split
    eager: bool  # whether attention holds a score for each pair of a sample's tokens
    fused: bool = True  # whether norms and gates are, where the model's can be. Compiled blocks keep their own.
    recomputed: bool = False  # whether each block is computed again for its backward pass
    experts: int = 1  # among how many devices the experts are split

    @property
    def stream(self) -> float:
        """The hidden states between two blocks."""
        return self.tokens * self.shape.hidden * self.width

    @property
    def norm(self) -> float:
        """What a norm keeps: its input in float32, and its output before and after scaling."""
        return self.tokens * self.shape.hidden * (FLOAT32 + 2 * self.width)

    def kept(self, block: Block) -> float:
        """What a block keeps for the backward pass."""
        scores = _SCORE_COPIES * self._scores(block) * self.tokens * self.sequence / self.longest
        return self._kept_by_mixer(block) + self._kept_by_feed_forward(block) + scores

    def backward(self, block: Block) -> float:
        """What a block's backward pass holds at its worst, beyond what the block has kept."""
        dense = (3 if self._inner_copies(block) == 2 else 2) * self.width * block.inner_width / self.split
        routed = 2 * self.width * self._routes(block) * max(self.shape.hidden, block.expert_width)
        routed += 1.5 * self._arrived(block)
        feed_forward = self.tokens * max(dense, routed, 3 * FLOAT32 * self.shape.hidden)
        attention = (_SCORE_COPIES + 1) * self._scores(block) + self._traded(block) + self._recurring(block)
        attention -= self._kept_by_feed_forward(block)
        return 2 * self.stream + self._masks + self._merged(block) + max(feed_forward, attention)

    def forward(self, block: Block) -> float:
        """What a block holds at its worst when nothing is kept."""
        hidden, width = self.shape.hidden, self.width
        heads = width * (4 * block.query_width + (1 + self.expansion) * self._keys(block)) / self.split
        attention = self.tokens * heads + self._traded(block) + (_SCORE_COPIES + 2) * self._scores(block)
        dense = (5 if self.adapted else 3) * width * block.inner_width / self.split
        copies = self._expert_copies + (self.shape.kind == "gpt_oss")  # its experts' biases, gathered by token
        routed = width * self._routes(block) * max(3.5 * hidden, hidden + copies * block.expert_width)
        recurrent = 18 * FLOAT32 * block.recurrent_width * max(self.tokens, self.longest) + self._traded(block)
        widest = max(attention, recurrent, self.tokens * max(dense, routed), self.norm)
        return 4 * self.stream + self._masks + 2 * self._merged(block) + widest

    def _kept_by_mixer(self, block: Block) -> float:
        attention = self.width * (2 * block.query_width + self.expansion * self._keys(block))
        if self.shape.kind.startswith(_NORMED_HEADS):
            attention += (self._norm_bytes(block) - self.width) * (block.query_width + block.key_value_width / 2)
        recurrent = MAX_KEPT * 24 * FLOAT32 * block.recurrent_width
        gathered = self.sequence * self.stream if block.recurrent_width and self.sequence > 1 else 0
        return self._norms(block) + self.tokens * (attention / self.split + recurrent) + gathered

    def _keys(self, block: Block) -> float:
        """The width of the keys and values that attention gets. Ranks that share a key head each have a copy."""
        if not block.heads or self.sequence == 1:
            return block.key_value_width
        groups = max(round(2 * block.query_width / block.key_value_width), 1)
        return block.key_value_width * groups / math.gcd(math.ceil(block.heads / self.split / self.sequence), groups)

    def _traded(self, block: Block) -> float:
        """What is on its way between the ranks that split the tokens: sent, received, and put in order."""
        if block.recurrent_width and self.sequence > 1:
            return 3 * self.sequence * self.stream
        return 2 * self.tokens * self.width * (block.query_width + self._keys(block)) / self.split * (self.sequence > 1)

    def _recurring(self, block: Block) -> float:
        """A recurrent layer takes a sample whole, however its tokens are split. This is the part that is not kept."""
        return 24 * FLOAT32 * block.recurrent_width * max(self.longest - MAX_KEPT * self.tokens, 0)

    def _kept_by_feed_forward(self, block: Block) -> float:
        routed = self._routes(block) * (2 * self.shape.hidden + self._expert_copies * block.expert_width)
        routed += block.routes * self.shape.hidden * (self.experts > 1)  # the outputs that came back
        inner = self.tokens * self.width * (self._inner_copies(block) * block.inner_width / self.split + routed)
        return self._norms(block) + inner + self._merged(block)

    def _merged(self, block: Block) -> float:
        return self.width * block.expert_parameters / self.experts if self.adapted else 0

    def _arrived(self, block: Block) -> float:
        """The hidden states that come to split experts, for each token of the device's own."""
        return self.width * self._routes(block) * self.shape.hidden if self.experts > 1 else 0

    def _routes(self, block: Block) -> float:
        """How many times a token passes through this device's experts, for each token of its own."""
        return block.routes * min(BUSIEST, self.experts)

    def _inner_copies(self, block: Block) -> int:
        """How many tensors of its inner width a feed-forward part keeps."""
        if not (self.fused and block.fused_gate):
            return 4
        return 3 if self.recomputed or self.split > 1 else 2

    def _norm_bytes(self, block: Block) -> int:
        """What a block's norm keeps for each number. A fused one keeps only its input and its output."""
        return 2 * self.width + (0 if self.fused and block.fused_norms else FLOAT32)

    def _norms(self, block: Block) -> float:
        """What the norms of half a block keep. Some models also normalise its output."""
        return self.tokens * self.shape.hidden * self._norm_bytes(block) * (2 if self.shape.kind in _SANDWICHED else 1)

    @property
    def _expert_copies(self) -> int:
        """How many tensors of its width an expert keeps. gpt-oss clamps and scales its gate."""
        return 8 if self.shape.kind == "gpt_oss" else 4

    def _scores(self, block: Block) -> float:
        """A number for each head and each pair of one sample's tokens, where no fused kernel spares them."""
        return self.width * math.ceil(block.heads / self.split / self.sequence) * self.longest**2 if self.eager else 0

    @property
    def _masks(self) -> float:
        """A model that cannot be packed makes its own: one for full attention, and one for a window."""
        return 0 if self.shape.packs else 2 * self.width * self.longest**2
