"""The value model that is trained."""

from collections.abc import Sequence

from torch import Tensor

from async_rlhf.algorithms.actions import Totals
from async_rlhf.algorithms.objectives import critic_loss
from async_rlhf.config import Config
from async_rlhf.models.compute.decoders import Output
from async_rlhf.models.device import Device
from async_rlhf.models.io.export import ExportLayout
from async_rlhf.models.io.formats import critic_source
from async_rlhf.models.roles.value import ValueLayout, ValueRole
from async_rlhf.types import Experience


class Critic(ValueRole):
    name = "critic"

    def __init__(self, config: Config, device: Device, total_updates: int | None) -> None:
        source = critic_source(config)
        has_head = source.outputs == 1 and source.path != config.actor.model_name_or_path
        super().__init__(config, device, total_updates, config.critic, source, has_head=has_head)

    def _loss(
        self, batch: Sequence[Experience], output: Output, totals: Totals, kl_coef: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return critic_loss(self.config, batch, output.values, totals=totals)

    def _export_layout(self) -> ExportLayout:
        return ValueLayout(self.network.model, self._source, self._head, {"architectures": ["CriticModel"]})
