"""The value model that is trained."""

from async_rlhf.config import Config
from async_rlhf.models.device import Device
from async_rlhf.models.io.export import ExportLayout
from async_rlhf.models.io.formats import critic_files
from async_rlhf.models.roles.value import ValueLayout, ValueRole


class Critic(ValueRole):
    """PPO's value model. It predicts the return before each action."""

    name = "critic"

    def __init__(self, config: Config, device: Device, total_updates: int | None) -> None:
        files = critic_files(config)
        has_head = files.outputs == 1 and files.path != config.actor.model_name_or_path
        super().__init__(config, device, total_updates, config.critic, files, has_head=has_head)

    def _export_layout(self) -> ExportLayout:
        return ValueLayout(self.network.model, self._files, self._head, {"architectures": ["CriticModel"]})
