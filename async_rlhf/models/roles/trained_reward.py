"""A reward model in training. Its run knows it as the actor."""

from copy import deepcopy
from typing import Any

from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from async_rlhf.config import Config
from async_rlhf.models.compute.packing import ModelInput
from async_rlhf.models.device import Device
from async_rlhf.models.io.export import ExportLayout
from async_rlhf.models.io.formats import OWN_POOLING, ModelFiles
from async_rlhf.models.roles.value import ValueLayout, ValueRole
from async_rlhf.text.tokenizer import load_tokenizer, stop_token_ids
from async_rlhf.types import TokenSequence


class TrainedRewardModel(ValueRole):
    """A backbone with a linear head that learns to give a reward, which is read at a sample's last token."""

    name = "actor"

    def __init__(self, config: Config, device: Device, total_updates: int | None) -> None:
        files = ModelFiles.read(config, "actor")
        super().__init__(config, device, total_updates, config.actor, files, has_head=files.has_reward_head)

    def _input(self, sequence: TokenSequence) -> ModelInput:
        return ModelInput.of_last_token(sequence.prompt_ids, sequence.response_ids, sequence.images)

    def _export_layout(self) -> ExportLayout:
        return RewardLayout(self.network.model, self._files, self._head, self.config)


class RewardLayout(ValueLayout):
    """The layout of an exported reward model. With a head named `score`, transformers loads it as a classifier."""

    def __init__(self, model: PreTrainedModel, files: ModelFiles, head: str, config: Config) -> None:
        path, kind = config.actor.model_name_or_path, model.config.model_type
        classifier = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(kind)
        fits = classifier and head == "score" and kind not in OWN_POOLING
        super().__init__(
            model, files, head, {"architectures": [classifier if fits else "RewardModel"], "num_labels": 1}
        )
        for stale in ("mean", "std"):  # those of the model that it started from
            vars(self.settings).pop(stale, None)

        # A classifier is read at its last token that is no pad token, so it must not take an end token for one.
        self._tokenizer = tokenizer = deepcopy(load_tokenizer(path, config))
        ends = stop_token_ids(path, tokenizer)
        self.settings.trained_end_token_ids = sorted(ends)  # so that it is given texts in the form that it learnt
        candidates = (tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.bos_token_id)
        rows = self.settings.get_text_config().vocab_size
        pad = next((token for token in candidates if token is not None and token not in ends and token < rows), None)
        tokenizer.pad_token = None if pad is None else tokenizer.convert_ids_to_tokens(pad)
        self.settings.pad_token_id = self.settings.get_text_config().pad_token_id = pad

    def tokenizer(self, config: Config) -> Any:
        return self._tokenizer
