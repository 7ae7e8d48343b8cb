"""A trained backbone with a linear head: what the critic and a reward model in training have in common."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from async_rlhf.config import Config
from async_rlhf.models.compute.decoders import ValueNetwork
from async_rlhf.models.device import Device
from async_rlhf.models.io.export import ExportLayout, stored_names, unconverted
from async_rlhf.models.io.formats import ModelFiles
from async_rlhf.models.io.loading import hidden_width, load_backbone
from async_rlhf.models.io.names import Names
from async_rlhf.models.io.weights import Weights
from async_rlhf.models.parallel.ranks import Ranks
from async_rlhf.models.roles.trained import TrainedRole, prepare_for_training
from async_rlhf.models.vision.images import Vision
from async_rlhf.options.roles import TrainedOptions


class ValueRole(TrainedRole):
    """A trained model that outputs one number for each token."""

    def __init__(
        self,
        config: Config,
        device: Device,
        total_updates: int | None,
        options: TrainedOptions,
        files: ModelFiles,
        *,
        has_head: bool,
    ) -> None:
        """Unless the files have a head, the model gets one whose weights are 0."""
        self._files, ranks = files, Ranks(device, config)
        saved_head = files.head_name(config) if has_head else None
        model = load_backbone(
            files, config, ranks, device.compute_dtype if config.uses_lora else torch.float32, saved_head
        )

        # The head is trained in full, so LoRA must not see it.
        head = nn.utils.skip_init(nn.Linear, hidden_width(model), 1, bias=False)
        with torch.no_grad():
            head.weight.copy_(getattr(model, saved_head).weight if saved_head else torch.zeros(()))
        if saved_head:
            delattr(model, saved_head)
        adapter = prepare_for_training(model, config, files)
        self._head = saved_head or config.ds.value_head_prefix
        model.add_module(self._head, head)

        vision = Vision.of(model, files, config, trained=True)
        network = ValueNetwork(model, config, ranks, self._head, files.normalisation(config), vision)
        super().__init__(network, adapter, options, total_updates, head=head)


class ValueLayout(ExportLayout):
    """OpenRLHF's layout: the backbone under its usual prefix, and the head beside it."""

    def __init__(self, model: PreTrainedModel, files: ModelFiles, head: str, settings: dict[str, Any]) -> None:
        """`settings` go into its config.json."""
        super().__init__(model, files)
        self._head = head
        self.settings = deepcopy(model.config)
        self.settings.update({"value_head_prefix": head, **settings})

    def named(self, state: Weights) -> Weights:
        prefix, tied = self.model.base_model_prefix + ".", self.model.all_tied_weights_keys
        own = Names(name for name, _ in self.model.named_parameters())
        for stored, tensor in unconverted(self.model, (item for item in state if item[0] not in tied)):
            # Under the prefix, transformers 5.17 no longer knows the old spelling of Gemma 3's and LLaVA's text.
            name = own.spell(stored) if stored.startswith("language_model.model.") else stored
            # Qwen2-VL has its tower outside the prefix, and takes all that is under it for text.
            is_outside = name.startswith("visual.") and name in stored_names(self.model)
            yield name if is_outside or name.startswith((prefix, f"{self._head}.")) else prefix + name, tensor

    def adapter_name(self, name: str) -> str:
        """Name an adapter's tensor as a sequence classifier does, and as OpenRLHF's models do."""
        return name if name.startswith(f"{self._head}.") else f"{self.model.base_model_prefix}.{name}"

    def completed(self, weights: Weights, towers: PreTrainedModel | None, dtype: torch.dtype) -> Weights:
        return weights

    def adapted_towers(self, config: Config, dtype: torch.dtype) -> None:
        return None

    def has_processor(self, config: Config) -> bool:
        return self.files.sees(config)
