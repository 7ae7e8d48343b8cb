"""How the ranks of a role divide its work. The driver, the workers and the plan all ask here."""

import math
from typing import NamedTuple, Self

from async_rlhf.errors import OptionsError
from async_rlhf.options.tree import Options


class Parallelism(NamedTuple):
    """The ranks as a grid. The last dimension counts fastest, so the ranks that talk most are neighbours.

    With `data` 2, `sequence` 2 and `tensor` 2, ranks 0 to 3 share one half of the samples. Ranks 0 and 1 have the first
    half of each pack's tokens, and half of each layer. FSDP shards the weights over `data` and `sequence` together.

    `experts` is no further dimension. Among those shards, so many neighbours split each layer's experts, and send each
    other their tokens. A dense model ignores it.
    """

    data: int = 1  # each has other samples
    sequence: int = 1  # each has other tokens of the same pack
    tensor: int = 1  # each has another part of every layer
    experts: int = 1  # each has other experts

    @classmethod
    def of(cls, config: Options, ranks: int) -> Self:
        """The split of sequences changes nothing but memory, so a role takes as much of it as divides its ranks."""
        tensor = config.ds.tensor_parallel_size if ranks % config.ds.tensor_parallel_size == 0 else 1
        sequence = math.gcd(max(config.ds.ring_attn_size, 1), ranks // tensor)
        experts = config.ds.expert_parallel_size if ranks // tensor % config.ds.expert_parallel_size == 0 else 1
        return cls(ranks // (sequence * tensor), sequence, tensor, experts)

    @property
    def width(self) -> int:
        """How many consecutive ranks have the same samples."""
        return self.sequence * self.tensor

    @property
    def shards(self) -> int:
        return self.data * self.sequence

    @property
    def expert_shards(self) -> int:
        """The ranks that have the same experts. FSDP shards those over them."""
        return self.shards // self.experts


def check_expert_ranks(config: Options, role: str, ranks: int) -> None:
    """Refuse a mixture of experts on ranks that cannot split it as asked. A dense model may have any number."""
    experts, tensor = config.ds.expert_parallel_size, config.ds.tensor_parallel_size
    if Parallelism.of(config, ranks).experts != experts:
        asked = f"--ds.expert_parallel_size {experts}" + f" x --ds.tensor_parallel_size {tensor}" * (tensor > 1)
        raise OptionsError(
            f"{asked} must divide the {role}'s size of {ranks}, since it is a mixture of experts. Give it a multiple "
            f"of {experts * tensor} devices, or choose another --ds.expert_parallel_size."
        )
