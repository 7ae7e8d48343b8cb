"""The policy that is trained."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from async_rlhf.algorithms.algorithm import Wanted
from async_rlhf.algorithms.outputs import Output
from async_rlhf.config import Config
from async_rlhf.models.adapters.targets import pool_targets
from async_rlhf.models.compute.decoders import Decoder, PolicyNetwork
from async_rlhf.models.compute.replay import Replay
from async_rlhf.models.device import Device
from async_rlhf.models.io.export import with_checkpoint_names
from async_rlhf.models.io.formats import ModelFiles
from async_rlhf.models.io.loading import load_policy
from async_rlhf.models.io.weights import Part, Weights, in_part, may_be_float32, plain_weights
from async_rlhf.models.parallel.ranks import Ranks, whole
from async_rlhf.models.roles.episodes import score_episodes
from async_rlhf.models.roles.trained import TrainedRole, prepare_for_training
from async_rlhf.models.vision.images import Vision
from async_rlhf.types import Experience, Floats, Trajectory

if TYPE_CHECKING:
    from async_rlhf.models.adapters.lora import Adapter


class Actor(TrainedRole):
    """A causal language model that is trained, and that gives its weights to the engines."""

    name = "actor"

    def __init__(self, config: Config, device: Device, total_updates: int | None) -> None:
        files, ranks = ModelFiles.read(config, "actor"), Ranks(device, config)
        model = load_policy(files, config, ranks, device.compute_dtype if config.uses_lora else torch.float32)
        adapter = self._prepare(model, config, files)
        network = PolicyNetwork(model, config, ranks, Vision.of(model, files, config, trained=True))
        network.replay = Replay.of(network, warns=True)
        self._train(network, adapter, total_updates)

    def _prepare(self, model: PreTrainedModel, config: Config, files: ModelFiles) -> "Adapter | None":
        """Choose what is trained, before the model is sharded."""
        if config.uses_lora and config.ds.lora.text_only:
            config = config.updated({"ds.lora.target_modules": pool_targets(model, config.ds.lora.target_modules)})
        return prepare_for_training(model, config, files)

    def _train(self, network: Decoder, adapter: "Adapter | None", total_updates: int | None) -> None:
        config, head = network.config, network.model.get_output_embeddings()
        ema_beta = config.train.ema_beta if config.train.enable_ema else None
        super().__init__(network, adapter, config.actor, total_updates, head=head, ema_beta=ema_beta)

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Inside, the network computes under this actor's options. In a pool it has other actors too."""
        other, self.network.config = self.network.config, self.config
        try:
            yield
        finally:
            self.network.config = other

    def start_over(self, config: Config, total_updates: int | None) -> None:
        """Keep the trained weights, and take other options and a new optimizer. Any gradient is dropped."""
        self.config, lent = config, self._lent
        with self.attached():
            self.use_average(False)
            self.optimizer.take_gradients()
            self._train(self.network, self.adapter, total_updates)
        self._lent = lent

    def forward_in_detail(self, trajectories: Sequence[Trajectory]) -> list[dict[str, Floats]]:
        """Collective: `forward`, with the rest of what a loss needs of the weights before an update."""
        entropy = not self.config.kind.off_policy  # only `_known_output` reads it
        score = partial(self.network.score, wanted=Wanted(entropy=entropy, kept_mass=True))
        names = ("actor", *["actor.entropy"] * entropy, "actor.kept_mass")
        return [dict(zip(names, own.T.copy(), strict=True)) for own in score_episodes(score, trajectories, self._input)]

    def weights(self, dtype: torch.dtype, *, checkpoint_names: bool, part: Part = "all") -> Weights:
        """Collective: the weights for an engine, as whole tensors. They may be the model's own, so do not change them.

        `checkpoint_names` is for vLLM. It gets what it may hold in float32 unrounded, and narrows the rest itself.
        """
        self.network.restore()
        model = self.network.model
        named = ((name.replace(".base_layer", ""), parameter) for name, parameter in model.named_parameters())
        exact = {name: p for name, p in named if checkpoint_names and may_be_float32(name, p)}
        exact_ids = set(map(id, exact.values()))

        def read(tensor: Tensor) -> Tensor:
            # Narrowed first, which halves the gather. LoRA's factors must keep their precision until they are merged.
            narrow = self.adapter is None and isinstance(tensor, nn.Parameter) and id(tensor) not in exact_ids
            return whole(tensor.detach().to(dtype) if narrow else tensor)

        weights = plain_weights(model, self.adapter, dtype, read, exact, in_part(model, part))
        return with_checkpoint_names(model, weights) if checkpoint_names else weights

    def shared_model(self) -> PreTrainedModel | None:
        """The model itself, for an engine in this process. From now on its weights are never offloaded."""
        if self._ranks.size > 1:
            return None
        self.network.restore()
        self._lent = True
        return self.network.model

    def _known_output(self, experiences: Sequence[Experience]) -> Output | None:
        scores = [(each.old_log_probs, each.old_entropy, each.old_kept_mass) for each in experiences]
        parts = [[array for array in column if array is not None] for column in zip(*scores, strict=True)]
        if min(map(len, parts)) < len(experiences):
            return None
        return Output(*(torch.from_numpy(np.concatenate(part)).to(self.network.device.torch) for part in parts))
