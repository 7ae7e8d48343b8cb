"""What the losses on pairs share. A pair is two consecutive samples of a micro-batch, the chosen one first."""

from collections.abc import Sequence

import torch
from torch import Tensor

from async_rlhf.algorithms.actions import ActionLayout, Totals
from async_rlhf.types import Experience


class Pairs:
    """A micro-batch's scores, with an entry per pair. They are float64, since long sums of log-probs differ little."""

    def __init__(self, batch: Sequence[Experience], outputs: Tensor, totals: Totals) -> None:
        self._count = max(totals.samples // 2, 1)
        scores = ActionLayout(batch, totals, outputs.device).sample_sums(outputs.double())
        offsets = torch.tensor([each.offset for each in batch], dtype=torch.float64).to(outputs.device)
        self.chosen, self.rejected = scores[::2], scores[1::2]
        self.chosen_offset, self.rejected_offset = offsets[::2], offsets[1::2]

    def share(self, values: Tensor) -> Tensor:
        """This micro-batch's part of the update's mean, where every pair counts the same."""
        return values.sum() / self._count

    def metrics(self, loss: Tensor, chosen_reward: Tensor, rejected_reward: Tensor) -> dict[str, Tensor]:
        metrics = {
            "loss": loss,
            "accuracy": self.share((1 + (chosen_reward - rejected_reward).sign()) / 2),  # a tie is half right
            "chosen_reward": self.share(chosen_reward),
            "rejected_reward": self.share(rejected_reward),
        }
        return {name: value.detach() for name, value in metrics.items()}
