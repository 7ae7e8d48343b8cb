"""A frozen policy that the actor is compared with: the reference of the KL term, or a teacher."""

from collections.abc import Sequence
from dataclasses import replace

from async_rlhf.config import Config
from async_rlhf.models.compute.decoders import PolicyNetwork
from async_rlhf.models.compute.network import FrozenRole
from async_rlhf.models.compute.packing import ModelInput
from async_rlhf.models.compute.replay import Replay
from async_rlhf.models.device import Device
from async_rlhf.models.io.formats import ModelFiles
from async_rlhf.models.io.loading import load_policy
from async_rlhf.models.parallel.ranks import Ranks
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.episodes import score_episodes
from async_rlhf.models.vision.images import Vision
from async_rlhf.types import Floats, Ints, Trajectory

UNKNOWN_LOG_PROB = -20.0  # as good as never, and yet finite


class Reference(FrozenRole):
    """A frozen language model that gives the log-probability of each action."""

    network: PolicyNetwork

    def __init__(self, config: Config, device: Device, role: str = "ref") -> None:
        files, ranks = ModelFiles.read(config, config.model_section(role)), Ranks(device, config)
        model = load_policy(files, config, ranks, device.compute_dtype).requires_grad_(False)
        self.network = PolicyNetwork(model, config, ranks, Vision.of(model, files, config, trained=False))
        # Under the same experts as the actor, so that the KL is 0 until the weights differ. Another model has its own.
        if role == "ref" and config.ref.model_name_or_path in (None, config.actor.model_name_or_path):
            self.network.replay = Replay.of(self.network, warns=False)
        self.offloads = config.ds.enable_sleep or (role != "actor" and getattr(config, role).offload)
        self._vocabulary = model.config.get_text_config().vocab_size

    def forward(self, trajectories: Sequence[Trajectory]) -> list[Floats]:
        """Collective: the log-probability per action, for this rank's share of the samples."""
        return score_episodes(self._score, trajectories, self.network.input_of)

    def _score(self, rows: Sequence[ModelInput]) -> list[Floats]:
        # An actor that pads its vocabulary further can sample ids that this model lacks. They are read as id 0.
        known = self._known
        scores = self.network.score(
            [replace(row, prompt=known(row.prompt), rest=known(row.rest), targets=known(row.targets)) for row in rows]
        )
        for row, own in zip(rows, scores, strict=True):
            own[row.targets >= self._vocabulary] = UNKNOWN_LOG_PROB
        return scores

    def _known(self, ids: Ints) -> Ints:
        return ids * (ids < self._vocabulary)


class AdapterOffReference:
    """The reference of a LoRA run: the actor with its adapter switched off, so it needs no weights of its own."""

    def __init__(self, actor: Actor) -> None:
        if actor.adapter is None:
            raise ValueError("The actor has no adapter to switch off.")
        self._actor, self._adapter = actor, actor.adapter
        self.network = actor.network

    def forward(self, trajectories: Sequence[Trajectory]) -> list[Floats]:
        with self._adapter.switched_off():
            return self._actor.forward(trajectories)
