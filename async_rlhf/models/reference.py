"""The policy as it was before training, which the KL term is measured against."""

from collections.abc import Sequence

from async_rlhf.config import Config
from async_rlhf.models.actor import Actor
from async_rlhf.models.decoders import PolicyNetwork
from async_rlhf.models.device import Device
from async_rlhf.models.formats import Source
from async_rlhf.models.loading import load_policy
from async_rlhf.models.network import FrozenRole
from async_rlhf.models.packing import Row
from async_rlhf.models.ranks import Ranks
from async_rlhf.samples import Floats, Trajectory


class Reference(FrozenRole):
    network: PolicyNetwork

    def __init__(self, config: Config, device: Device) -> None:
        ranks = Ranks(device, config.ds.tensor_parallel_size)
        model = load_policy(Source.read(config, "actor"), config, ranks, device.compute_dtype)
        self.network = PolicyNetwork(model.requires_grad_(False), config, ranks)
        self.offloads = config.ref.offload or config.ds.enable_sleep

    def forward(self, trajectories: Sequence[Trajectory]) -> list[Floats]:
        """Collective: the log-probability per action, for this rank's share of the samples."""
        return self.network.score([Row.of_actions(trajectory) for trajectory in trajectories])


class AdapterOffReference:
    """With LoRA the actor still holds the original weights, so the reference needs none of its own."""

    def __init__(self, actor: Actor) -> None:
        if actor.adapter is None:
            raise ValueError("The actor has no adapter to switch off.")
        self._actor, self._adapter = actor, actor.adapter

    def forward(self, trajectories: Sequence[Trajectory]) -> list[Floats]:
        with self._adapter.switched_off():
            return self._actor.forward(trajectories)
