"""Causal models that compute packs: one with the output head of a policy, and one with a head of values."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from async_rlhf.config import Config
from async_rlhf.errors import OptionsError
from async_rlhf.models.compute import shortcuts
from async_rlhf.models.compute.attention import packed_attention
from async_rlhf.models.compute.head import LogitTransform, log_probs_from_hidden, log_probs_from_logits
from async_rlhf.models.compute.network import Network
from async_rlhf.models.compute.pack import Pack
from async_rlhf.models.compute.packing import ModelInput, micro_batches
from async_rlhf.models.parallel.ranks import Ranks
from async_rlhf.models.parallel.ulysses import SequenceSplit
from async_rlhf.models.vision.images import Vision
from async_rlhf.models.vision.towers import reaching_tower
from async_rlhf.text.tokenizer import first_line
from async_rlhf.types import Floats

logger = logging.getLogger(__name__)

EXPERT_TRIALS = 3


class Output(NamedTuple):
    """What a model gives for a micro-batch."""

    values: Tensor  # per read, in float32: a log-probability, or the value head's output
    entropy: Tensor | None = None  # per read
    imbalance: Tensor | None = None  # per row: the experts' load-balancing loss

    def as_leaves(self) -> "Output":
        """The same numbers without a graph. A loss that is computed from them leaves its gradient on them."""
        return Output._make(None if each is None else each.detach().requires_grad_() for each in self)

    def backward_from(self, leaves: "Output") -> None:
        """Backpropagate the gradient that `leaves` hold. Without any it is 0, since the other ranks wait for it."""
        pairs = [
            (own, leaf.grad) for own, leaf in zip(self, leaves, strict=True) if own is not None and leaf is not None
        ]
        sum(((own * grad).sum() for own, grad in pairs if grad is not None), 0 * self.values.sum()).backward()


class Decoder(Network):
    """A causal model that computes micro-batches.

    It uses packs where they are right. Otherwise each sample gets the model's own computation, alone.
    """

    def __init__(self, model: PreTrainedModel, config: Config, ranks: Ranks, vision: Vision | None = None) -> None:
        super().__init__(model, config, ranks, sees=vision is not None)
        self.packs, self.vision = False, vision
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
        by_chance = self.device.compute_dtype != torch.float32 and shortcuts.has_experts(self.model)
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

    def batches(self, rows: Sequence[ModelInput], *, training: bool) -> list[list[int]]:
        """Collective: this rank's micro-batches, as indices into `rows`."""
        tokens, samples = self.limits(training=training)
        return self.in_step(micro_batches(rows, tokens, samples if self.packs else 1))

    def pieces(self, rows: Sequence[ModelInput]) -> list[list[int]]:
        """One episode's rows, cut into as few parts as fit a micro-batch of an update."""
        return micro_batches(rows, self.limits(training=True)[0], None if self.packs else 1)

    def compute(
        self, rows: Sequence[ModelInput], *, entropy: bool = False, imbalance: bool = False, unit_size: int = 1
    ) -> Output:
        """Compute one micro-batch. Without packs it is one unit, and takes `unit_size` forwards on every rank."""
        if self.packs or unit_size == 1:
            return self._forward(rows, entropy, imbalance)
        parts = [self._forward(rows[number : number + 1], entropy, imbalance) for number in range(unit_size)]
        values, entropies, imbalances = zip(*parts, strict=True)
        return Output(
            torch.cat(values),
            torch.cat(entropies) if entropy else None,
            torch.cat(imbalances) if imbalance else None,
        )

    def _forward(self, rows: Sequence[ModelInput], entropy: bool, imbalance: bool) -> Output:
        """One forward of a pack. Without rows, a spare token is computed, to keep the ranks in step."""
        pack = Pack(rows or [ModelInput.of_last_token([0])], self.device.torch, self.vision, self.split)
        self.computed += pack.computed if rows else 0
        inputs = shortcuts.model_inputs(pack, self.vision, packs=self.packs)
        if imbalance:
            inputs["output_router_logits"] = True
        temperature = self._temperature(rows, pack)

        def forward() -> Output:
            with self._showing(pack):
                output, values, entropies = self._read(pack, inputs, temperature, entropy)
            return Output(
                pack.gather(values),
                None if entropies is None else pack.gather(entropies),
                self._imbalance(output.router_logits, pack) if imbalance else None,
            )

        return self.run(forward)

    @contextmanager
    def _showing(self, pack: Pack) -> Iterator[None]:
        if not self.vision:
            yield
            return
        with self.vision.showing(pack.slots), reaching_tower(self.model):
            yield

    @torch.no_grad()
    def score(self, rows: Sequence[ModelInput]) -> list[Floats]:
        """Collective: the output at each row's reads."""
        scores = [np.empty(0, np.float32)] * len(rows)
        wanted = [index for index, row in enumerate(rows) if len(row.reads)]
        with self.computing():
            for batch in self.batches([rows[index] for index in wanted], training=False):
                indices = [wanted[number] for number in batch]
                values, start = self.compute([rows[index] for index in indices]).values.cpu().numpy(), 0
                for index in indices:
                    scores[index] = values[start : (start := start + len(rows[index].reads))]
        return scores

    def _temperature(self, rows: Sequence[ModelInput], pack: Pack) -> float | Tensor:
        """The run's temperature, or a column with each read's if an agent chose another."""
        usual = self.config.rollout.temperature
        return pack.array("temperatures", usual)[:, None] if any("temperatures" in r.arrays for r in rows) else usual

    def _read(
        self, pack: Pack, inputs: dict[str, Any], temperature: float | Tensor, entropy: bool
    ) -> tuple[Any, Tensor, Tensor | None]:
        """The model's output, and the head's values and entropies at the pack's reads."""
        raise NotImplementedError

    def _imbalance(self, router_logits: Sequence[Tensor], pack: Pack) -> Tensor:
        """The Switch Transformer's loss, taken over each row's own tokens so that batching does not change it."""
        top_k = self.model.config.get_text_config().num_experts_per_tok
        probs = torch.stack([logits.flatten(0, -2).float().softmax(-1) for logits in router_logits])
        picks = torch.zeros_like(probs).scatter_(-1, probs.topk(top_k).indices, 1.0).mean(0)
        picked, wanted = pack.row_means(torch.cat([picks, probs.mean(0)], dim=1)).chunk(2, dim=1)
        return probs.shape[-1] * (picked * wanted).sum(1)


class PolicyNetwork(Decoder):
    """A language model. It gives the log-probability of each read's target, at the temperature that sampled it."""

    def _choose_shortcuts(self, hidden: Tensor, tolerance: float) -> None:
        super()._choose_shortcuts(hidden, tolerance)
        fault = self.run(lambda: shortcuts.head_fault(self.model, hidden, tolerance))
        self.slices_head = self._accept(fault, "computes the logits of every token")

    def _read(
        self, pack: Pack, inputs: dict[str, Any], temperature: float | Tensor, entropy: bool
    ) -> tuple[Any, Tensor, Tensor | None]:
        if not self.slices_head:
            output = self.model(**inputs)
            logits = output.logits[0, pack.reads].float() / temperature
            return output, *log_probs_from_logits(logits, pack.targets, entropy=entropy)
        output = shortcuts.backbone(self.model)(**inputs)
        return output, *log_probs_from_hidden(
            output.last_hidden_state[0].index_select(0, pack.reads).to(self.device.compute_dtype),
            self.model.get_output_embeddings(),
            pack.targets,
            LogitTransform.of(self.model.config).at(temperature),
            slice_size=self.device.logit_slice,
            entropy=entropy,
        )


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

    def _read(
        self, pack: Pack, inputs: dict[str, Any], temperature: float | Tensor, entropy: bool
    ) -> tuple[Any, Tensor, None]:
        # A policy can sample the ids that pad its vocabulary. They are no tokens, and are read as id 0.
        output = self.model(**inputs | {"input_ids": pack.tokens.masked_fill(pack.tokens >= self._vocabulary, 0)})
        hidden = output.last_hidden_state[0].index_select(0, pack.reads)
        head: nn.Linear = getattr(self.model, self.head)
        with torch.autocast(self.device.torch.type, enabled=False):
            values = F.linear(hidden.float(), head.weight.float()).squeeze(-1)
        return output, (values - self._mean) / self._std, None
