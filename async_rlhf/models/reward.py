"""A reward model: a causal backbone with a linear head that is read at the last token, or any sequence classifier."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from async_rlhf.config import Config
from async_rlhf.models.decoders import ValueNetwork
from async_rlhf.models.device import Device
from async_rlhf.models.formats import Source, reads_same_ids, reward_label
from async_rlhf.models.loading import load_backbone, load_classifier
from async_rlhf.models.network import FrozenRole, Network
from async_rlhf.models.packing import Row
from async_rlhf.models.ranks import Ranks
from async_rlhf.models.tokenizer import load_tokenizer, stop_token_ids
from async_rlhf.samples import Floats, Trajectory

MAX_PADDING = 0.1  # the share of a classifier's batch that may be padding


class ClassifierNetwork(Network):
    """A classifier with its own way to pool. It takes rows of similar length, side by side."""

    @torch.no_grad()
    def score(self, rows: Sequence[Row]) -> list[Floats]:
        scores = [np.empty(0, np.float32)] * len(rows)
        with self.computing():
            for batch in self.in_step(self._batches(rows)):
                logits = self.run(partial(self._logits, [rows[index] for index in batch]))
                for index, values in zip(batch, logits.float().cpu().numpy(), strict=False):
                    scores[index] = values
        return scores

    def _batches(self, rows: Sequence[Row]) -> list[list[int]]:
        budget, most = self.limits(training=False)
        if getattr(self.model.config, "pad_token_id", None) is None or self.model.config.model_type == "xlnet":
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

    def _logits(self, rows: Sequence[Row]) -> Tensor:
        settings = self.model.config
        # A rank without rows computes one token. Encoder-decoders insist on an end token.
        rows = rows or [Row.of_last_token([settings.eos_token_id if settings.is_encoder_decoder else 0])]
        tokens = torch.full((len(rows), len(rows[0])), getattr(settings, "pad_token_id", None) or 0)
        mask = torch.zeros_like(tokens)
        for number, row in enumerate(rows):
            tokens[number, : len(row)], mask[number, : len(row)] = torch.tensor(row.prompt), 1
        return self.model(input_ids=tokens.to(self.device.torch), attention_mask=mask.to(self.device.torch)).logits


class RewardModel(FrozenRole):
    network: ValueNetwork | ClassifierNetwork

    def __init__(self, config: Config, device: Device) -> None:
        source, ranks = Source.read(config, "reward"), Ranks(device, config.ds.tensor_parallel_size)
        self._label = reward_label(source, config)
        self._mean, self._std = source.normalisation(config)
        self.offloads = config.reward.offload or config.ds.enable_sleep
        self._tokenizer = load_tokenizer(source.path, config)
        self._tokenizer.truncation_side = "left"
        self._policy_tokenizer = load_tokenizer(config.actor.model_name_or_path, config)
        self._limit = source.context_length or np.iinfo(np.int32).max

        if head := source.head_name(config):
            model = load_backbone(source, config, ranks, device.compute_dtype, head).requires_grad_(False)
            self.network = ValueNetwork(model, config, ranks, head)
        else:
            model = load_classifier(source, config, ranks, device.compute_dtype).requires_grad_(False)
            self.network = ClassifierNetwork(model, config, ranks)
            # RoBERTa and its kin count positions from after the pad token's.
            pad = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", -1)
            self._limit = min(self._limit - pad - 1, self._tokenizer.model_max_length)
        self._reads_ids = head is not None and reads_same_ids(self._tokenizer, self._policy_tokenizer)
        # OpenRLHF trains its reward models on texts that close with the end token.
        closes = source.is_openrlhf and self._tokenizer.eos_token_id is not None
        self._ends = stop_token_ids(config.actor.model_name_or_path, self._policy_tokenizer) if closes else frozenset()

    def forward(self, trajectories: Sequence[Trajectory]) -> list[tuple[float, bool]]:
        """Collective: for this rank's share of the samples, the reward, and whether the beginning was cut off."""
        encoded = [self._as_sampled(t) if self._reads_ids else self._as_text(t) for t in trajectories]
        outputs = self.network.score([row for row, _ in encoded])
        return [(self._reward(output), cut) for output, (_, cut) in zip(outputs, encoded, strict=True)]

    def _as_sampled(self, trajectory: Trajectory) -> tuple[Row, bool]:
        if len(trajectory) <= self._limit:
            return Row.of_last_token(trajectory.prompt_ids, trajectory.response_ids), False
        return Row.of_last_token(np.concatenate([trajectory.prompt_ids, trajectory.response_ids])[-self._limit :]), True

    def _as_text(self, trajectory: Trajectory) -> tuple[Row, bool]:
        sampled = [*trajectory.prompt_ids.tolist(), *trajectory.response_ids.tolist()]
        text = self._policy_tokenizer.decode(sampled, skip_special_tokens=True)
        end = [self._tokenizer.eos_token_id] if sampled[-1] in self._ends else []
        # A policy that writes "[SEP]" has written five characters, and no special token.
        encode = partial(self._tokenizer.encode, text, split_special_tokens=True, verbose=False)
        ids = encode()
        if ids[-1:] == end:
            end = []
        if cut := len(ids) + len(end) > self._limit:
            ids = encode(truncation=True, max_length=self._limit - len(end))
        return Row.of_last_token(ids + end or [self._tokenizer.eos_token_id or 0]), cut

    def _reward(self, output: Floats) -> float:
        logits = torch.tensor(output).flatten()
        if self._label is None:
            return (logits.item() - self._mean) / self._std
        independent = len(logits) == 1 or self.network.model.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(0))[self._label].item()
