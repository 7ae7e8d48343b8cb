"""Two ways to run a model over a changing batch: a fast one, and a plain one that any architecture allows."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from async_rlhf.engines.local.adapters import AdapterMix, DeviceAdapter
from async_rlhf.engines.local.attention import IMPLEMENTATION, Decode, DecodeStep, Part, Prefill
from async_rlhf.engines.local.cache import Cache, Footprint, LengthClass, length_class
from async_rlhf.engines.local.experts import ExpertRecorder
from async_rlhf.engines.local.flash import FlashDecode, flash_prefills
from async_rlhf.engines.local.images import Blocks, opening_masks, position_ids, slots_from
from async_rlhf.engines.partial_completion import PartialCompletion
from async_rlhf.models.vision.images import Slots, Vision
from async_rlhf.types import Images

PromptRows = list[PartialCompletion]  # rows with the same tokens, images and adapter
Prefixes = Mapping[PartialCompletion, Cache]  # by a group's first row: the cache of its first tokens


class Runner(Protocol):
    """Runs the model over the batch, and holds its cache."""

    attention: str  # the attention implementation that the model must be switched to
    rows: list[PartialCompletion]  # the batch, in the order of the logits
    bytes_per_token: int  # of cache, as last measured
    experts: Tensor | None  # the routing of the last step's tokens: the running rows', then the admitted groups'

    @property
    def allocated(self) -> int:
        """The tokens that its cache has room for."""

    def step(self, admitted: Sequence[PromptRows], cache_tokens: int, prefixes: Prefixes) -> Tensor:
        """Add these groups to the batch, and return every row's logits for the token after its last."""

    def look_ahead(self, tokens: Tensor) -> None:
        """Each row is about to get its token here, or else to leave. A device may start on the next step meanwhile."""

    def prompt_cache(self, length: int, images: Images) -> Cache | None:
        """An empty cache for `extend`. None if such a prompt cannot be computed in slices."""

    def extend(
        self, tokens: Sequence[int], images: Images, cache: Cache, start: int, end: int, adapter: DeviceAdapter | None
    ) -> None:
        """Compute a prompt's tokens `start:end` into the cache that has those before, and wait for the device."""

    def blocks(self, images: Images) -> Blocks:
        """The stretches of a prompt that no slice may split."""

    def cache_of(self, row: PartialCompletion) -> Cache | None:
        """A view of the cache of all but the row's last token, until rows leave. None if it could not be a prefix."""

    def drop(self, rows: set[PartialCompletion]) -> None:
        """Take rows out of the batch. The last to leave frees the cache."""


class PackedRunner:
    """The fast runner: one forward pass per step for all rows, with no padding and each prompt computed once."""

    attention = IMPLEMENTATION

    def __init__(self, model: PreTrainedModel, device: torch.device, vision: Vision | None) -> None:
        self.rows: list[PartialCompletion] = []
        self.bytes_per_token = 0
        self._vision = vision
        self._model = model
        self._device = device
        self._classes: defaultdict[LengthClass, _Slots] = defaultdict(_Slots)
        self._options = _quiet_options(model)
        self._mix = AdapterMix([None])  # of the last step
        self._flash = device.type == "cuda"
        self._recorder = ExpertRecorder(model)
        self.experts: Tensor | None = None

    @property
    def allocated(self) -> int:
        return sum(slots.cache.slots * slots.cache.positions for slots in self._classes.values())

    def step(self, admitted: Sequence[PromptRows], cache_tokens: int, prefixes: Prefixes) -> Tensor:
        decoding = len(self.rows)
        tokens = [row.tokens[-1] for row in self.rows]
        positions = [len(row.tokens) - 1 for row in self.rows]
        owners = [row.adapter for row in self.rows]
        ends = accumulate((len(slots.rows) for slots in self._classes.values()), initial=0)
        spans = [
            (slots.cache, slice(*span)) for slots, span in zip(self._classes.values(), pairwise(ends), strict=True)
        ]
        last, logit_rows = list(range(decoding)), {row: number for number, row in enumerate(self.rows)}
        prefills, running = [], self.rows
        for group in admitted:
            prompt, slots = group[0].tokens, self._classes[length_class(group[0])]
            start = prefix.positions if (prefix := prefixes.get(group[0])) else 0
            span = slice(len(tokens), len(tokens) + len(prompt) - start)
            own = slice(len(slots.rows), len(slots.rows) + len(group))
            prefills.append(Prefill(span, slots.cache, own, prefix, self.blocks(group[0].request.images)))
            tokens += prompt[start:]
            positions += range(start, len(prompt))
            owners += [group[0].adapter] * (len(prompt) - start)
            logit_rows |= dict.fromkeys(group, len(last))
            last.append(span.stop - 1)
            slots.rows += group
        self.rows = [row for slots in self._classes.values() for row in slots.rows]
        self._reserve(cache_tokens)

        input_ids, cache_indices = torch.tensor([[tokens], [positions]], device=self._device)
        # Always indices: given a number, Gemma 4 cuts its masks to it, and here they are rules.
        kept = torch.tensor(last, device=self._device) if admitted else torch.arange(decoding, device=self._device)
        decode = FlashDecode if self._flash else Decode
        parts: list[Part] = [decode(at, cache, cache_indices[0, at], max(positions[at]) + 1) for cache, at in spans]
        parts += flash_prefills(prefills, self._device) if self._flash else prefills
        vision = self._vision
        rotary, shown = (
            self._with_images(vision, cache_indices, running, admitted, prefills) if vision else (cache_indices, [])
        )
        if self._mix.numbers.keys() != set(owners):
            self._mix = AdapterMix(owners)
        numbers = kept.new_tensor([self._mix.numbers[own] for own in owners]) if len(self._mix.numbers) > 1 else None
        logits = self._forward(input_ids, rotary, kept, parts, shown, self._mix.applied(numbers, kept))
        self.experts = self._recorder.last
        self.bytes_per_token = self.bytes_per_token or next(iter(self._classes.values())).cache.bytes_per_token()
        return logits[[logit_rows[row] for row in self.rows]] if admitted else logits

    def look_ahead(self, tokens: Tensor) -> None:
        pass

    def prompt_cache(self, length: int, images: Images) -> Cache:
        (cache := Cache()).resize(1, length)
        return cache

    def extend(
        self, tokens: Sequence[int], images: Images, cache: Cache, start: int, end: int, adapter: DeviceAdapter | None
    ) -> None:
        input_ids, cache_indices = torch.tensor([[tokens[start:end]], [range(start, end)]], device=self._device)
        shown: list[Slots] = []
        if self._vision and images:
            positions = cache_indices.new_tensor(np.atleast_2d(self._vision.positions(end, images))[:, start:])
            cache_indices = positions if len(positions) == 1 else positions[:, None]
            shown = [self._vision.slots(each).within(start, end) for each in images]
        prefix = cache.view(0, start) if start else None
        prefill = Prefill(slice(end - start), cache, slice(1), prefix, self.blocks(images))
        adapted = AdapterMix([adapter]).applied()
        self._forward(input_ids, cache_indices, cache_indices.new_zeros(1), [prefill], shown, adapted)[0, 0].item()
        self._recorder.add_to(cache, start)

    def blocks(self, images: Images) -> Blocks:
        return self._vision.blocks(images) if self._vision else ()

    def _forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        kept: Tensor,
        parts: Sequence[Part],
        shown: list[Slots],
        adapted: AbstractContextManager[None],
    ) -> Tensor:
        """The logits at the indices in `kept`."""
        vision = self._vision
        with vision.showing(shown) if vision else nullcontext(), adapted, self._recorder.recording():
            return self._model(
                input_ids=input_ids,
                position_ids=positions,
                attention_mask=torch.ones_like(input_ids),  # without one, transformers adds its own rule for packing
                use_cache=False,
                logits_to_keep=kept,
                rollout_step=DecodeStep(parts, vision.two_way if vision else frozenset()),
                **self._options,
            ).logits[0]

    def cache_of(self, row: PartialCompletion) -> Cache:
        slots = self._classes[length_class(row)]
        view = slots.cache.view(slots.rows.index(row), len(row.tokens) - 1)
        view.experts = row.experts.cached()
        return view

    def drop(self, rows: set[PartialCompletion]) -> None:
        for key, slots in list(self._classes.items()):
            slots.drop(rows)
            if not slots.rows:
                del self._classes[key]
        self.rows = [row for slots in self._classes.values() for row in slots.rows]
        if not self._mix.numbers.keys() <= {row.adapter for row in self.rows}:
            self._mix = AdapterMix([None])  # or it would keep an idle adapter on the device

    def _with_images(
        self,
        vision: Vision,
        cache_indices: Tensor,
        running: PromptRows,
        admitted: Sequence[PromptRows],
        prefills: list[Prefill],
    ) -> tuple[Tensor, list[Slots]]:
        """The step's position ids, which images may set apart from the indices in the cache, and its placeholders."""
        positions, slots = cache_indices.clone(), []
        positions[0, : len(running)] += cache_indices.new_tensor([row.position_shift for row in running])
        for group, prefill in zip(admitted, prefills, strict=True):
            if group[0].request.images:
                start = prefill.prefix.positions if prefill.prefix else 0
                own = position_ids(vision, group)[:, start:]
                positions = positions.expand(len(own), -1).contiguous()
                positions[:, prefill.span] = cache_indices.new_tensor(own)
                slots += slots_from(vision, group[0], start, prefill.span.start)
        return positions if len(positions) == 1 else positions[:, None], slots

    def _reserve(self, cache_tokens: int) -> None:
        if not any(slots.outgrown for slots in self._classes.values()):
            return
        needs = Footprint(self.rows)
        spare = max(cache_tokens - needs.tokens, 0) // len(self._classes)
        # Those that shrink go first, so that the budget holds in between too.
        for key, slots in sorted(self._classes.items(), key=lambda item: item[1].outgrown):
            count, positions = needs.shapes[key]
            if slots.outgrown or slots.cache.slots * slots.cache.positions > count * positions + spare:
                rounded = 1 << (count - 1).bit_length()  # so that late rows seldom force a copy
                slots.cache.resize(min(rounded, count + spare // positions), positions)


@dataclass(slots=True)
class _Slots:
    """The rows of one class of length. Row i owns slot i of the cache."""

    rows: list[PartialCompletion] = field(default_factory=list)
    cache: Cache = field(default_factory=Cache)

    @property
    def outgrown(self) -> bool:
        return len(self.rows) > self.cache.slots or any(len(row.tokens) > self.cache.positions for row in self.rows)

    def drop(self, rows: set[PartialCompletion]) -> None:
        kept = sum(row not in rows for row in self.rows)
        holes = [slot for slot in range(kept) if self.rows[slot] in rows]
        beyond = [slot for slot in range(kept, len(self.rows)) if self.rows[slot] not in rows]
        for hole, slot in zip(holes, beyond, strict=True):
            self.rows[hole] = self.rows[slot]
            self.cache.move(slot, hole, len(self.rows[slot].tokens))
        del self.rows[kept:]


@dataclass(slots=True)
class _Cohort:
    """Rows of one length that a `PlainRunner` computes together, with the model's own caches for them."""

    rows: PromptRows
    mix: AdapterMix  # of their one adapter
    caches: dict[str, transformers.Cache] = field(default_factory=dict)  # by the model's own name for the argument


class _OwnCache(Cache):
    """A prompt's first tokens in the model's own cache, which can only be continued from its end."""

    def __init__(self) -> None:
        super().__init__()
        self.cohort = _Cohort([], AdapterMix([None]))

    def view(self, slot: int, length: int) -> Cache:
        assert length == self.positions
        return self


class PlainRunner:
    """The runner for any architecture: one ordinary forward pass per step for each group.

    A group's rows have one length, so nothing is padded or masked. It uses the model's own cache, or with
    `cached=False` reads every row from its start for each token.
    """

    attention = "eager"

    def __init__(self, model: PreTrainedModel, device: torch.device, vision: Vision | None, *, cached: bool) -> None:
        self.rows: list[PartialCompletion] = []
        self.experts: Tensor | None = None
        self._vision = vision
        config = model.config.get_text_config()
        # The model's cache is opaque, so assume plain multi-head attention in every layer.
        self.bytes_per_token = 2 * getattr(config, "num_hidden_layers", 1) * getattr(config, "hidden_size", 1) * 4
        self._model = model
        self._device = device
        self._cohorts: list[_Cohort] = []
        self._cached = cached
        self._recorder = ExpertRecorder(model)
        self._routings: list[Tensor] = []  # of this step's forwards
        self.continues = False  # the model's cache is known to take several more tokens at once
        self._parameters = inspect.signature(model.forward).parameters
        self._options = _quiet_options(model) | ({"logits_to_keep": 1} if "logits_to_keep" in self._parameters else {})

    @property
    def allocated(self) -> int:
        return sum(len(row.tokens) for row in self.rows)

    def step(self, admitted: Sequence[PromptRows], cache_tokens: int, prefixes: Prefixes) -> Tensor:
        self._routings = []
        logits = [self._forward(cohort, cohort.rows) for cohort in self._cohorts]
        for group in admitted:
            cohort = _Cohort(group, AdapterMix([group[0].adapter]))
            self._cohorts.append(cohort)
            self.rows += group
            if isinstance(prefix := prefixes.get(group[0]), _OwnCache):
                cohort.caches = copy.deepcopy(prefix.cohort.caches)
                first = self._continue(cohort, group[0].tokens[prefix.positions :], prefix.positions)
            else:
                first = self._forward(cohort, group[:1])
            logits.append(first.expand(len(group), -1))
            self._select(cohort, [0] * len(group))
        self.experts = torch.cat(self._routings) if self._routings else None
        return torch.cat(logits)

    def look_ahead(self, tokens: Tensor) -> None:
        pass

    def prompt_cache(self, length: int, images: Images) -> Cache | None:
        return _OwnCache() if self.continues and not images else None

    def extend(
        self, tokens: Sequence[int], images: Images, cache: Cache, start: int, end: int, adapter: DeviceAdapter | None
    ) -> None:
        assert isinstance(cache, _OwnCache)
        cache.cohort.mix = AdapterMix([adapter])
        self._continue(cache.cohort, tokens[start:end], start)[0, 0].item()
        cache.positions = end

    def blocks(self, images: Images) -> Blocks:
        return ()

    def cache_of(self, row: PartialCompletion) -> None:
        """Always None: the model's own cache may hold a recurrent state, which cannot be cut back to a prefix."""

    def drop(self, rows: set[PartialCompletion]) -> None:
        self._cohorts = [cohort for cohort in self._cohorts if not rows.issuperset(cohort.rows)]
        for cohort in self._cohorts:
            kept = [index for index, row in enumerate(cohort.rows) if row not in rows]
            if len(kept) < len(cohort.rows):
                cohort.rows = [cohort.rows[index] for index in kept]
                self._select(cohort, kept)
        self.rows = [row for cohort in self._cohorts for row in cohort.rows]

    def _forward(self, cohort: _Cohort, rows: PromptRows) -> Tensor:
        if self._vision and rows[0].request.images and not cohort.caches:
            return torch.cat([self._forward_images(self._vision, cohort, row) for row in rows])
        start = len(rows[0].tokens) - 1 if cohort.caches else 0
        inputs = {"input_ids": torch.tensor([row.tokens[start:] for row in rows], device=self._device)}
        if cohort.caches and "position_ids" in self._parameters:
            inputs["position_ids"] = torch.full_like(inputs["input_ids"], start + rows[0].position_shift)
        return self._call(cohort, inputs)

    def _continue(self, cohort: _Cohort, tokens: Sequence[int], start: int) -> Tensor:
        """Compute more tokens of one row without images, after the `start` tokens in the cohort's cache."""
        inputs = {"input_ids": torch.tensor([tokens], device=self._device)}
        if "position_ids" in self._parameters:
            inputs["position_ids"] = torch.arange(start, start + len(tokens), device=self._device)[None]
        return self._call(cohort, inputs)

    def _forward_images(self, vision: Vision, cohort: _Cohort, row: PartialCompletion) -> Tensor:
        """Compute one row with images, from its first token."""
        inputs = {"input_ids": torch.tensor([row.tokens], device=self._device)}
        if len(positions := position_ids(vision, cohort.rows)) > 1:
            inputs["position_ids"] = torch.tensor(positions[:, None], device=self._device)
        with (
            vision.showing(slots_from(vision, row, 0, 0)),
            opening_masks(self._model, vision.two_way, vision.blocks(row.request.images)),
        ):
            return self._call(cohort, inputs)

    def _call(self, cohort: _Cohort, inputs: dict[str, Tensor]) -> Tensor:
        with cohort.mix.applied(), self._recorder.recording():
            output = self._model(**inputs, **cohort.caches, use_cache=self._cached, **self._options)
        if self._recorder.last is not None:
            self._routings.append(self._recorder.last)
        if self._cached:
            cohort.caches = {name: value for name, value in output.items() if isinstance(value, transformers.Cache)}
        return output.logits[:, -1]

    def _select(self, cohort: _Cohort, indices: list[int]) -> None:
        for cache in cohort.caches.values():
            cache.reorder_cache(torch.LongTensor(indices))


def _quiet_options(model: PreTrainedModel) -> dict[str, Any]:
    """Turn off the router's auxiliary loss, which training may have turned on."""
    return {"output_router_logits": False} if getattr(model.config, "output_router_logits", False) else {}
