"""The size of a vision tower, and the bytes that images take on their way through it."""

from typing import NamedTuple, Self

from async_rlhf.placement.plan.blocks import Sizes


class Tower(NamedTuple):
    layers: int  # 0 for a model without one
    hidden: int
    inner: int
    patches: int  # for each token that the text model gets

    @classmethod
    def of(cls, model: Sizes, part: str) -> Self:
        tower = Sizes(model.get(part) or {})
        hidden = tower.size("embed_dim", "hidden_size", default=0)
        side = Sizes(model | tower).size("spatial_merge_size", "scale_factor", "pooling_kernel_size", default=2)
        patches = side**2
        if tokens := model.size("mm_tokens_per_image", default=0):
            patches = (tower.size("image_size", default=896) // tower.size("patch_size", default=14)) ** 2 // tokens
        layers = tower.size("num_hidden_layers", "depth", default=12 if tower else 0)
        return cls(layers, hidden, tower.size("intermediate_size", default=4 * hidden), patches)

    @property
    def parameters(self) -> int:
        return self.layers * self.hidden * (4 * self.hidden + 2 * self.inner)

    def layer(self, tokens: float, width: int) -> float:
        """What one layer keeps for the backward pass, of images that make so many tokens."""
        return tokens * self.patches * width * (12 * self.hidden + 4 * self.inner)

    def kept(self, tokens: float, width: int, *, recomputes: bool) -> float:
        each = tokens * self.patches * width * self.hidden if recomputes else self.layer(tokens, width)
        return self.layers * each + self.layer(tokens, width)  # the last is for the pixels and the projector
