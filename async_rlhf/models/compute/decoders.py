"""Causal models that compute packs: one with the output head of a policy, and one with a head of values."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from async_rlhf.algorithms.algorithm import Wanted
from async_rlhf.algorithms.outputs import Output
from async_rlhf.config import Config
from async_rlhf.errors import OptionsError
from async_rlhf.models.compute import shortcuts
from async_rlhf.models.compute.allowed import AllowedBits
from async_rlhf.models.compute.attention import packed_attention
from async_rlhf.models.compute.expert_load import ExpertLoad
from async_rlhf.models.compute.head import (
    BARRED_LOGIT,
    HeadOutput,
    LogitTransform,
    Picks,
    likeliest,
    log_probs_from_hidden,
    log_probs_from_logits,
    sliced_logits,
)
from async_rlhf.models.compute.network import Network
from async_rlhf.models.compute.pack import Pack
from async_rlhf.models.compute.packing import ModelInput, micro_batches
from async_rlhf.models.compute.picks import SamplerPicks, without_barred
from async_rlhf.models.compute.replay import Replay
from async_rlhf.models.compute.routers import has_experts
from async_rlhf.models.parallel.ranks import Ranks
from async_rlhf.models.parallel.ulysses import SequenceSplit
from async_rlhf.models.vision.images import Vision
from async_rlhf.models.vision.towers import reaching_tower
from async_rlhf.text.tokenizer import first_line
from async_rlhf.types import Floats, TokenSequence

logger = logging.getLogger(__name__)

EXPERT_TRIALS = 3
VALUES_ALONE = Wanted()


class Decoder(Network):
    """A causal model that computes micro-batches.

    It uses packs where they are right. Otherwise each sample gets the model's own computation, alone.
    """

    def __init__(self, model: PreTrainedModel, config: Config, ranks: Ranks, vision: Vision | None = None) -> None:
        super().__init__(model, config, ranks, sees=vision is not None)
        self.packs, self.vision = False, vision
        self.replay: Replay | None = None
        self.load = ExpertLoad(model)
        with torch.no_grad(), self.computing():
            row = shortcuts.probe_rows(model)[-1]
            try:
                hidden = self.run(lambda: shortcuts.plain_hidden(model, row, self.device.torch))
            except (TypeError, ValueError, AttributeError) as error:
                raise OptionsError(
                    f"{model.name_or_path!r} gives no hidden states for text alone: {first_line(error)} "
                    "Name a causal language model."
                ) from error
            tolerance = 1e-4 if self.device.compute_dtype == torch.float32 else 0.05
            self._choose_shortcuts(hidden, tolerance)
            if vision:
                self._check_sight(vision, tolerance)

    def _choose_shortcuts(self, hidden: Tensor, tolerance: float) -> None:
        fault = shortcuts.ruled_out_by_config(self.model, self.config.data.max_len)
        split = self.sharding.split if self.sharding else None
        fault = fault or self._try_packs(hidden, tolerance, split)
        # A pack is causal by construction, so one that agrees with the model proves the model causal.
        if self.ranks.max(int(fault is not None)):
            self._check_causal(hidden, tolerance)
        self.packs = self._accept(fault, "computes one sample at a time" + " and splits none" * bool(split))
        self.split = split if self.packs else None

    def _try_packs(self, hidden: Tensor, tolerance: float, split: SequenceSplit | None) -> str | None:
        """Check packs against the model.

        A leak shows with any tokens. A token that goes to another expert is chance, so experts get more trials.
        """
        by_chance = self.device.compute_dtype != torch.float32 and has_experts(self.model)
        for seed in range(EXPERT_TRIALS if by_chance else 1):
            if seed:
                row = shortcuts.probe_rows(self.model, seed)[-1]
                hidden = self.run(partial(shortcuts.plain_hidden, self.model, row, self.device.torch))
            fault = self.run(partial(shortcuts.packing_fault, self.model, hidden, tolerance, split, seed))
            if not self.ranks.max(int(fault is not None)):
                break
        return fault

    def _check_sight(self, vision: Vision, tolerance: float) -> None:
        fault = self.run(lambda: shortcuts.image_fault(self.model, vision, tolerance, packs=self.packs))
        if self.ranks.max(int(fault is not None)):
            raise OptionsError(
                f"{self.model.name_or_path!r} cannot be given images here: {fault or 'another rank found a fault'}. "
                "Name another model, or leave out --data.max_images_per_prompt."
            )

    def _check_causal(self, hidden: Tensor, tolerance: float) -> None:
        if self.ranks.max(int(self.run(lambda: shortcuts.looks_ahead(self.model, hidden, tolerance)))):
            raise OptionsError(
                f"{self.model.name_or_path!r} lets a token see the tokens after it, so it would be trained on other "
                "numbers than it generates with. Name a causal model."
            )

    def _accept(self, fault: str | None, consequence: str) -> bool:
        """Whether to take a shortcut: only if no rank has found a fault in it. Otherwise the user is warned."""
        if fault and self.ranks.rank == 0:
            logger.warning("%s %s, which is slower: %s.", self.model.name_or_path, consequence, fault)
        return not self.ranks.max(int(fault is not None))

    @contextmanager
    def computing(self) -> Iterator[None]:
        with super().computing(), packed_attention(self.model) if self.packs else nullcontext():
            yield

    def input_of(self, sequence: TokenSequence) -> ModelInput:
        """The row that reads before each of a sequence's actions."""
        return ModelInput.of_actions(sequence, routed=self.replay is not None)

    def batches(self, rows: Sequence[ModelInput], *, training: bool) -> list[list[int]]:
        """Collective: this rank's micro-batches, as indices into `rows`."""
        tokens, samples = self.limits(training=training)
        return self.in_step(micro_batches(rows, tokens, samples if self.packs else 1))

    def pieces(self, rows: Sequence[ModelInput]) -> list[list[int]]:
        """One episode's rows, cut into as few parts as fit a micro-batch of an update."""
        return micro_batches(rows, self.limits(training=True)[0], None if self.packs else 1)

    def compute(self, rows: Sequence[ModelInput], wanted: Wanted = VALUES_ALONE, *, unit_size: int = 1) -> Output:
        """Compute one micro-batch. Without packs it is one unit, and takes `unit_size` forwards on every rank."""
        if self.packs or unit_size == 1:
            return self._forward(rows, wanted)
        parts = [self._forward(rows[number : number + 1], wanted) for number in range(unit_size)]
        return Output._make(None if each[0] is None else torch.cat(each) for each in zip(*parts, strict=True))

    def _forward(self, rows: Sequence[ModelInput], wanted: Wanted) -> Output:
        """One forward of a pack. Without rows, a spare token is computed, to keep the ranks in step."""
        pack = Pack(rows or [ModelInput.of_last_token([0])], self.device.torch, self.vision, self.split)
        self.computed += pack.computed if rows else 0
        inputs = shortcuts.model_inputs(pack, self.vision, packs=self.packs)
        if wanted.imbalance:
            inputs["output_router_logits"] = True

        def forward() -> Output:
            with self._showing(pack), self.replay.following(pack, rows) if self.replay else nullcontext():
                result, own = self._read(pack, inputs, wanted)
            if rows:
                self.load.add(pack)
            output = Output._make(None if each is None else pack.gather(each) for each in own)
            return output._replace(imbalance=self._imbalance(result.router_logits, pack) if wanted.imbalance else None)

        return self.run(forward)

    @contextmanager
    def _showing(self, pack: Pack) -> Iterator[None]:
        if not self.vision:
            yield
            return
        with self.vision.showing(pack.slots), reaching_tower(self.model):
            yield

    @torch.no_grad()
    def score(self, rows: Sequence[ModelInput], wanted: Wanted = VALUES_ALONE) -> list[Floats]:
        """Collective: the values at each row's reads. If more is `wanted`, each part of the output is a column."""
        shape = () if wanted == VALUES_ALONE else (1 + wanted.entropy + wanted.kept_mass,)
        scores = [np.empty((0, *shape), np.float32)] * len(rows)
        read = [index for index, row in enumerate(rows) if len(row.reads)]
        with self.computing():
            for batch in self.batches([rows[index] for index in read], training=False):
                indices = [read[number] for number in batch]
                output = self.compute([rows[index] for index in indices], wanted)
                columns = [each for each in output if each is not None]
                values, start = (torch.stack(columns, 1) if shape else output.values).cpu().numpy(), 0
                for index in indices:
                    scores[index] = values[start : (start := start + len(rows[index].reads))]
        return scores

    def _read(self, pack: Pack, inputs: dict[str, Any], wanted: Wanted) -> tuple[Any, Output]:
        """The model's own result, and the head's output at this rank's reads."""
        raise NotImplementedError

    def _imbalance(self, router_logits: Sequence[Tensor], pack: Pack) -> Tensor:
        """The Switch Transformer's loss, taken over each row's own tokens so that batching does not change it."""
        top_k = self.model.config.get_text_config().num_experts_per_tok
        probs = torch.stack([logits.flatten(0, -2).float().softmax(-1) for logits in router_logits])
        picks = torch.zeros_like(probs).scatter_(-1, probs.topk(top_k).indices, 1.0).mean(0)
        picked, wanted = pack.row_means(torch.cat([picks, probs.mean(0)], dim=1)).chunk(2, dim=1)
        return probs.shape[-1] * (picked * wanted).sum(1)


class PolicyNetwork(Decoder):
    """A language model. It gives the log-probability of each read's target, at the temperature that sampled it.

    Where a grammar held the sampler, all that it gives is renormalised over the tokens that were allowed.
    """

    def _choose_shortcuts(self, hidden: Tensor, tolerance: float) -> None:
        super()._choose_shortcuts(hidden, tolerance)
        fault = self.run(lambda: shortcuts.head_fault(self.model, hidden, tolerance))
        self.slices_head = self._accept(fault, "computes the logits of every token")
        table, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        if isinstance(table, nn.Embedding) and self.slices_head and not (self.sharding or self.device.is_gpu):
            # Its few rows are added to the head's gradient, where a dense one would be another whole table.
            table.sparse = table.weight is head.weight

    def _read(self, pack: Pack, inputs: dict[str, Any], wanted: Wanted) -> tuple[Any, Output]:
        temperature, sampler, allowed = self._temperature(pack), SamplerPicks(pack, wanted), pack.allowed()
        if self.slices_head:
            result = shortcuts.backbone(self.model)(**inputs)
            hidden = result.last_hidden_state[0].index_select(0, pack.reads).to(self.device.compute_dtype)
            head = self._sliced_head(
                hidden, pack.targets, temperature, entropy=wanted.entropy, picks=sampler.picks, allowed=allowed
            )

            def unbarred(own: Tensor, bars: Picks) -> Tensor:
                heat = temperature[own] if isinstance(temperature, Tensor) else temperature
                return self._sliced_head(hidden[own], pack.targets[own], heat, entropy=False, bars=bars).log_probs

        else:
            result = self.model(**inputs)
            logits, gradient = result.logits[0, pack.reads].float() / temperature, wanted.entropy_gradient
            if allowed:
                AllowedBits.of(allowed, logits.shape[1], logits.device).bar_(logits, BARRED_LOGIT)
            head = log_probs_from_logits(
                logits, pack.targets, entropy=wanted.entropy, entropy_gradient=gradient, picks=sampler.picks
            )

            def unbarred(own: Tensor, bars: Picks) -> Tensor:
                left = logits[own]
                left[pack.tensor(bars[:1]), pack.tensor(bars[1:])] = BARRED_LOGIT
                return log_probs_from_logits(left, pack.targets[own], entropy=False).log_probs

        output = without_barred(sampler.output(head), pack, unbarred)
        if wanted.likeliest:
            slices = (
                sliced_logits(hidden, *self._head(temperature), self.device.logit_slice)
                if self.slices_head
                else [logits]
            )
            output = output._replace(likeliest=likeliest(slices, wanted.likeliest))
        return result, output

    def _head(self, temperature: float | Tensor) -> tuple[Any, LogitTransform]:
        return self.model.get_output_embeddings(), LogitTransform.of(self.model.config).at(temperature)

    def _sliced_head(self, hidden: Tensor, targets: Tensor, temperature: float | Tensor, **asked: Any) -> HeadOutput:
        head, transform = self._head(temperature)
        return log_probs_from_hidden(hidden, head, targets, transform, slice_size=self.device.logit_slice, **asked)

    def _temperature(self, pack: Pack) -> float | Tensor:
        """The run's temperature, or a column with each read's if an agent chose another."""
        usual = self.config.rollout.temperature
        if not pack.has("temperatures"):
            return usual
        return torch.from_numpy(pack.array("temperatures", usual)[:, None]).to(self.device.torch)


class ValueNetwork(Decoder):
    """A backbone that carries a linear head under the name `head`. Gives (output - mean) / std per read."""

    def __init__(
        self,
        model: PreTrainedModel,
        config: Config,
        ranks: Ranks,
        head: str,
        normalisation: tuple[float, float] = (0.0, 1.0),
        vision: Vision | None = None,
    ) -> None:
        super().__init__(model, config, ranks, vision)
        self.head, (self._mean, self._std) = head, normalisation
        self._vocabulary = model.config.get_text_config().vocab_size

    def _read(self, pack: Pack, inputs: dict[str, Any], wanted: Wanted) -> tuple[Any, Output]:
        # A policy can sample the ids that pad its vocabulary. They are no tokens, and are read as id 0.
        output = self.model(**inputs | {"input_ids": pack.tokens.masked_fill(pack.tokens >= self._vocabulary, 0)})
        hidden = output.last_hidden_state[0].index_select(0, pack.reads)
        head: nn.Linear = getattr(self.model, self.head)
        with torch.autocast(self.device.torch.type, enabled=False):
            values = F.linear(hidden.float(), head.weight.float()).squeeze(-1)
        return output, Output((values - self._mean) / self._std)
