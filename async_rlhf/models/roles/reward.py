"""A reward model: a causal backbone with a linear head that is read at the last token, or any sequence classifier."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from async_rlhf.config import Config
from async_rlhf.models.compute.decoders import ValueNetwork
from async_rlhf.models.compute.network import FrozenRole, Network
from async_rlhf.models.compute.packing import ModelInput
from async_rlhf.models.device import Device
from async_rlhf.models.io.formats import ModelFiles, judges_images, reward_label
from async_rlhf.models.io.loading import load_backbone, load_classifier
from async_rlhf.models.parallel.ranks import Ranks
from async_rlhf.models.roles.reward_input import Input, RewardEncoder
from async_rlhf.models.vision.images import Vision
from async_rlhf.text.tokenizer import load_tokenizer
from async_rlhf.types import Chat, Failure, Floats, Trajectory

MAX_PADDING = 0.1  # the share of a classifier's batch that may be padding


class ClassifierNetwork(Network):
    """A sequence classifier that pools in its own way. It takes padded batches of rows of similar length."""

    @torch.no_grad()
    def score(self, rows: Sequence[ModelInput]) -> list[Floats]:
        scores = [np.empty(0, np.float32)] * len(rows)
        with self.computing():
            for batch in self.in_step(self._batches(rows)):
                logits = self.run(partial(self._logits, [rows[index] for index in batch]))
                for index, values in zip(batch, logits.float().cpu().numpy(), strict=False):
                    scores[index] = values
        return scores

    def _batches(self, rows: Sequence[ModelInput]) -> list[list[int]]:
        budget, most = self.limits(training=False)
        if _pad_id(self.model.config) is None or self.model.config.model_type == "xlnet":
            most = 1  # it cannot be padded on the right
        batches: list[list[int]] = []
        for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
            if batches:
                lengths = [len(rows[member]) for member in (*batches[-1], index)]
                padded = lengths[0] * len(lengths)
                if padded <= budget and sum(lengths) >= (1 - MAX_PADDING) * padded and len(batches[-1]) != most:
                    batches[-1].append(index)
                    continue
            batches.append([index])
        return batches

    def _logits(self, rows: Sequence[ModelInput]) -> Tensor:
        settings = self.model.config
        self.computed += sum(map(len, rows))
        # A rank without rows computes one token. Encoder-decoders insist on an end token.
        rows = rows or [ModelInput.of_last_token([settings.eos_token_id if settings.is_encoder_decoder else 0])]
        tokens = torch.full((len(rows), len(rows[0])), _pad_id(settings) or 0)
        mask = torch.zeros_like(tokens)
        for number, row in enumerate(rows):
            tokens[number, : len(row)], mask[number, : len(row)] = torch.tensor(row.prompt), 1
        return self.model(input_ids=tokens.to(self.device.torch), attention_mask=mask.to(self.device.torch)).logits


class RewardModel(FrozenRole):
    """A frozen model that gives each sample a reward."""

    network: ValueNetwork | ClassifierNetwork

    def __init__(self, config: Config, device: Device) -> None:
        files, ranks = ModelFiles.read(config, "reward"), Ranks(device, config)
        self._label = reward_label(files, config)
        self._mean, self._std = files.normalisation(config)
        self.offloads = config.reward.offload or config.ds.enable_sleep
        tokenizer = load_tokenizer(files.path, config)
        limit = files.context_length or np.iinfo(np.int32).max

        if head := files.head_name(config):
            model = load_backbone(files, config, ranks, device.compute_dtype, head).requires_grad_(False)
            vision = Vision.of(model, files, config, trained=False) if judges_images(files, config) else None
            self.network = ValueNetwork(model, config, ranks, head, vision=vision)
        else:
            model = load_classifier(files, config, ranks, device.compute_dtype).requires_grad_(False)
            self.network = ClassifierNetwork(model, config, ranks)
            # RoBERTa and its kin count positions from after the pad token's.
            pad = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", -1)
            limit = min(limit - pad - 1, tokenizer.model_max_length)
        self.tokenizer, self.max_tokens = tokenizer, int(limit)
        self._encoder = RewardEncoder(config, files, tokenizer, limit, has_linear_head=head is not None)
        # A causal classifier of transformers is read at its last token that is no pad token, and that may be its EOS.
        self._unread = _pad_id(files.settings) if head and files.is_classifier else None

    def forward(
        self, trajectories: Sequence[Trajectory], chats: Sequence[Chat | None] | None = None
    ) -> list[tuple[float | Failure, bool]]:
        """Collective: for this rank's share of the samples, the reward, and whether the beginning was cut off.

        `chats` has each sample's prompt, if that is a chat.
        """
        pairs = zip((each.last for each in trajectories), chats or [None] * len(trajectories), strict=True)
        inputs = self._encoder.encode(list(pairs))
        outputs = iter(self.network.score([self._row(item) for item in inputs if isinstance(item, Input)]))
        return [
            (self._reward(next(outputs)), item.cut) if isinstance(item, Input) else (item, False) for item in inputs
        ]

    def score_texts(self, texts: Sequence[str], max_len: int) -> list[tuple[float, bool]]:
        """Do as `forward` does for whole texts, which spell out their special tokens."""
        inputs = self._encoder.encode_texts(texts, max_len)
        outputs = self.network.score([self._row(item) for item in inputs])
        return [(self._reward(output), item.cut) for output, item in zip(outputs, inputs, strict=True)]

    def _row(self, item: Input) -> ModelInput:
        end = len(item.ids)
        while end > 1 and item.ids[end - 1] == self._unread:
            end -= 1
        shared = min(item.shared, end) or end
        return ModelInput.of_last_token(item.ids[:shared], item.ids[shared:end], item.images)

    def _reward(self, output: Floats) -> float:
        logits = torch.tensor(output).flatten()
        if self._label is None:
            return (logits.item() - self._mean) / self._std
        independent = len(logits) == 1 or self.network.model.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(0))[self._label].item()


def _pad_id(settings: Any) -> int | None:
    """The pad token's id, if there is one. Some configs write -1 for none."""
    pad = getattr(settings.get_text_config(), "pad_token_id", None)
    return pad if isinstance(pad, int) and pad >= 0 else None
