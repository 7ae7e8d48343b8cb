"""Log-probabilities and entropies from hidden states, a slice of the vocabulary at a time.

Slicing the vocabulary, and not the tokens, reads the weight once and writes each row of its gradient once.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from async_rlhf.models.adapters.token_rows import rows_of
from async_rlhf.models.compute.allowed import Allowed, AllowedBits
from async_rlhf.models.compute.kernels import outer_sum, product
from async_rlhf.models.compute.softmax import masses, scaled_shares

KEPT_LOGITS = 2**26  # this many (256 MiB) are kept for the backward pass, which computes the others again
BARRED_LOGIT = -1e15  # as good as -inf, and its square is still finite
_ENTROPY_ROWS = 128


@dataclass(frozen=True, slots=True)
class LogitTransform:
    """What a model does to its head's output: cap * tanh(scale * x / cap). A tensor has a row per read."""

    scale: float | Tensor = 1.0
    cap: float | Tensor | None = None

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        """A guess from the usual names. It is checked against the model before it is used."""

        def option(name: str) -> Any:
            return getattr(config.get_text_config(), name, None)

        scale = (option("logit_scale") or option("lm_head_multiplier") or 1.0) / (option("logits_scaling") or 1.0)
        return cls(scale, option("final_logit_softcapping") or option("logits_soft_cap") or None)

    def at(self, temperature: float | Tensor) -> "LogitTransform":
        return LogitTransform(self.scale / temperature, None if self.cap is None else self.cap / temperature)

    @property
    def is_identity(self) -> bool:
        return self.cap is None and not isinstance(self.scale, Tensor) and self.scale == 1

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.is_identity else logits.mul_(self.scale)


Picks = tuple[np.ndarray, np.ndarray]  # tokens beside the targets: the row of each, and its id


class HeadOutput(NamedTuple):
    """What the head gives for each row, in float32."""

    log_probs: Tensor  # of the target
    entropy: Tensor | None
    picked: Tensor | None  # per pick: its log-probability


def log_probs_from_hidden(
    hidden: Tensor,
    head: Any,
    targets: Tensor,
    transform: LogitTransform,
    *,
    slice_size: int,
    entropy: bool,
    picks: Picks | None = None,
    bars: Picks | None = None,
    allowed: Allowed | None = None,
) -> HeadOutput:
    """The head's output for each row of `hidden`. The tokens in `bars`, and those not `allowed`, get probability 0.

    `head` is a linear layer, or peft's LoRA layer around one. Products run in `hidden`'s dtype, on about `slice_size`
    logits at a time.
    """
    terms, ids, width = _terms_of(hidden, head, slice_size)
    kept = KEPT_LOGITS // (width * len(hidden)) if torch.is_grad_enabled() else 0
    sliced = [each and _SlicedPicks.of(each, width, len(terms.weight), hidden.device) for each in (picks, bars)]
    bits = allowed and AllowedBits.of(allowed, len(terms.weight), hidden.device)
    return HeadOutput(*_SlicedHead.apply(*terms, ids, targets, transform, width, kept, entropy, *sliced, bits))


def sliced_logits(hidden: Tensor, head: Any, transform: LogitTransform, slice_size: int) -> Iterator[Tensor]:
    """The logits, a slice of the vocabulary at a time."""
    terms, ids, width = _terms_of(hidden, head, slice_size)
    settings = SimpleNamespace(ids=ids, transform=transform, bars=None, allowed=None)
    starts = range(0, len(terms.weight), width)
    return (_logits(settings, terms, slice(start, start + width)).float() for start in starts)


@torch.no_grad()
def likeliest(slices: Iterable[Tensor], count: int) -> Tensor:
    """[rows, 2, count]: the log-probs of the likeliest tokens, and their ids, which float32 holds exactly."""
    best: list[Tensor] = []
    start, log_sums = 0, []
    for logits in slices:
        values, columns = logits.topk(min(count, logits.shape[1]))
        found = torch.cat([*best, torch.stack([values, (columns + start).float()], 1)], 2)
        order = found[:, :1].topk(min(count, found.shape[2])).indices
        best, start = [found.gather(2, order.expand(-1, 2, -1))], start + logits.shape[1]
        log_sums.append(logits.logsumexp(1, keepdim=True))
    best[0][:, 0] -= torch.cat(log_sums, 1).logsumexp(1, keepdim=True)
    return best[0]


def _terms_of(hidden: Tensor, head: Any, slice_size: int) -> tuple["_Terms", list[int], int]:
    """What the logits are made of, the tokens that have trained rows, and the width of a slice."""
    low, up = _lora_factors(head, hidden)
    head = getattr(head, "base_layer", head)
    extra, ids = (rows.logits(hidden), rows.ids) if (rows := rows_of(head)) else (None, [])
    return _Terms(hidden, head.weight, head.bias, extra, low, up), ids, max(slice_size // len(hidden) // 64, 1) * 64


def _lora_factors(head: Any, hidden: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """`low` and `up`, such that the head's adapter adds low @ up.T to the logits."""
    if not hasattr(head, "lora_A"):
        return None, None
    [(name, down)] = head.lora_A.items()
    low = down(head.lora_dropout[name](hidden)) * head.scaling[name]
    return low.to(hidden.dtype), head.lora_B[name].weight.to(hidden.dtype)


def log_probs_from_logits(
    logits: Tensor, targets: Tensor, *, entropy: bool, entropy_gradient: bool = True, picks: Picks | None = None
) -> HeadOutput:
    log_probs, entropies, picked = logits.log_softmax(-1), None, None
    chosen = log_probs.gather(1, targets[:, None])[:, 0].clone()  # FSDP warns of an output that is a view
    if entropy:
        # Without a gradient, a few rows at a time keep the temporaries small.
        parts = [log_probs] if entropy_gradient else log_probs.detach().split(_ENTROPY_ROWS)
        entropies = torch.cat([-(part.exp() * part.nan_to_num(neginf=0.0)).sum(-1) for part in parts])
    if picks is not None:
        rows, ids = torch.from_numpy(np.stack(picks, dtype=np.int64)).to(logits.device)
        picked = log_probs[rows, ids]
    return HeadOutput(chosen, entropies, picked)


class _SlicedPicks(NamedTuple):
    """Picks that are sorted into the slices of the vocabulary, so that each slice reads only its own."""

    rows: Tensor  # per pick, in the order given
    slices: tuple[Tensor, ...]  # each is [3, its picks]: their indices in that order, their rows, and their columns

    @classmethod
    def of(cls, picks: Picks, width: int, vocabulary: int, device: torch.device) -> "_SlicedPicks":
        rows, (slices, columns) = picks[0], np.divmod(picks[1], width)
        sizes = np.bincount(slices, minlength=-(-vocabulary // width)).tolist()
        order = np.argsort(slices, kind="stable")
        indices = torch.from_numpy(np.stack([rows, order, rows[order], columns[order]], dtype=np.int64)).to(device)
        return cls(indices[0], indices[1:].split(sizes, dim=1))


class _Terms(NamedTuple):
    """What the logits are made of: hidden @ weight.T + bias + low @ up.T, and `extra` for a few tokens."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    extra: Any
    low: Any
    up: Any


def _logits(ctx: Any, terms: _Terms, part: slice) -> Tensor:
    """A slice of the logits. They stay in the product's own type unless something changes them, which takes float32."""
    hidden, weight, bias, extra, low, up = terms
    bias = None if bias is None else bias[part].to(hidden.dtype)
    logits = product(hidden, weight[part].to(hidden.dtype), bias)
    if low is None and ctx.transform.is_identity and not (ctx.bars or ctx.allowed or _columns(ctx.ids, part)):
        return logits
    logits = logits.float()
    if low is not None:
        logits += product(low, up[part])
    for number, column in _columns(ctx.ids, part):
        logits[:, column] += extra[:, number]
    ctx.transform.apply_(logits)
    if ctx.bars:
        _, rows, columns = ctx.bars.slices[ctx.parts.index(part)]
        logits[rows, columns] = BARRED_LOGIT
    if ctx.allowed:
        ctx.allowed.bar_(logits, BARRED_LOGIT, part.start)
    return logits


def _columns(ids: list[int], part: slice) -> list[tuple[int, int]]:
    """For the ids in this slice, their indices among the ids and in the slice."""
    return [(number, token - part.start) for number, token in enumerate(ids) if part.start <= token < part.stop]


def _locate(targets: Tensor, start: int, width: int) -> tuple[Tensor, Tensor]:
    """Each row's target as a column of this slice, and whether it really lies in it."""
    offsets = (targets - start)[:, None]
    columns = offsets.clamp(0, width - 1)
    return columns, columns == offsets


class _SlicedHead(torch.autograd.Function):
    """The output head with its softmax, as one autograd function.

    `extra` has a column for each of `ids`, which is added to that token's logit.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        extra: Tensor | None,
        low: Tensor | None,
        up: Tensor | None,
        ids: list[int],
        targets: Tensor,
        transform: LogitTransform,
        width: int,
        kept: int,
        entropy: bool,
        picks: _SlicedPicks | None,
        bars: _SlicedPicks | None,
        allowed: AllowedBits | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        terms = _Terms(hidden, weight, bias, extra, low, up)
        ctx.parts = [slice(start, start + width) for start in range(0, len(weight), width)]
        ctx.transform, ctx.ids, ctx.kept, ctx.picks, ctx.bars, ctx.allowed = transform, ids, {}, picks, bars, allowed
        ctx.set_materialize_grads(False)  # an entropy that is only logged costs nothing backwards
        chosen = hidden.new_zeros(len(hidden), 1, dtype=torch.float32)
        picked = chosen.new_zeros(len(picks.rows) if picks else 0)
        log_sums, means = [], []
        for number, part in enumerate(ctx.parts):
            logits = _logits(ctx, terms, part)
            columns, inside = _locate(targets, part.start, logits.shape[1])
            chosen = torch.where(inside, logits.gather(1, columns), chosen)
            if picks:
                own, rows, columns = picks.slices[number]
                picked[own] = logits[rows, columns].float()
            top, total, weighted = masses(logits, weighted=entropy)
            log_sums.append(top + total.log())
            if weighted is not None:
                means.append(weighted / total)
            if number < kept:
                ctx.kept[number] = logits
        by_part = torch.cat(log_sums, 1)
        log_sum = by_part.logsumexp(1, keepdim=True)
        mean = (by_part.softmax(1) * torch.cat(means, 1)).sum(1, keepdim=True) if entropy else None  # of the logits
        ctx.save_for_backward(*terms, targets, log_sum, mean)
        return (
            chosen[:, 0] - log_sum[:, 0],
            None if mean is None else log_sum[:, 0] - mean[:, 0],
            picked - log_sum[picks.rows, 0] if picks else None,
        )

    @staticmethod
    def backward(
        ctx: Any, grad_chosen: Tensor | None, grad_entropy: Tensor | None, grad_picked: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, extra, low, up, targets, log_sum, mean = ctx.saved_tensors
        terms = _Terms(hidden, weight, bias, extra, low, up)
        transform = ctx.transform
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        # An earlier micro-batch's gradient is added to in place. A second table would lie beside all the activations.
        earlier = weight.grad if ctx.needs_input_grad[1] and weight.is_leaf else None
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] and earlier is None else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        grad_extra = None if extra is None else torch.empty_like(extra)
        grad_low = None if low is None else torch.zeros_like(low, dtype=torch.float32)
        grad_up = None if up is None else torch.empty_like(up)
        grad_chosen = torch.zeros_like(log_sum) if grad_chosen is None else grad_chosen[:, None] * transform.scale
        grad_total = grad_chosen
        if grad_picked is not None:
            scale = transform.scale
            grad_picked = grad_picked * (scale[ctx.picks.rows, 0] if isinstance(scale, Tensor) else scale)
            grad_total = grad_chosen.index_add(0, ctx.picks.rows, grad_picked[:, None])
        for number, part in enumerate(ctx.parts):
            logits = ctx.kept.pop(number) if number in ctx.kept else _logits(ctx, terms, part)
            # By logit z: d log p(target) = onehot - p, and d entropy = p * (mean - z).
            factor = -grad_total
            if grad_entropy is not None:
                factor = (mean - logits).mul_(grad_entropy[:, None] * transform.scale).add_(factor)
            slope = None if transform.cap is None else 1 - (logits / transform.cap).square_()
            columns, inside = _locate(targets, part.start, logits.shape[1])
            grad = scaled_shares(logits, log_sum, factor).scatter_add_(1, columns, grad_chosen * inside)
            if grad_picked is not None:
                own, rows, columns = ctx.picks.slices[number]
                grad.index_put_((rows, columns), grad_picked[own], accumulate=True)
            grad = (grad if slope is None else grad.mul_(slope)).to(hidden.dtype)
            grad_hidden += product(grad, weight[part].to(hidden.dtype).T)
            if earlier is not None:
                earlier[part].add_(outer_sum(grad, hidden))
            elif grad_weight is not None:
                grad_weight[part] = outer_sum(grad, hidden)
            if grad_bias is not None:
                grad_bias[part] = grad.sum(0)
            if grad_low is not None and grad_up is not None:
                grad_low += product(grad, up[part].T)
                grad_up[part] = outer_sum(grad, low)
            if grad_extra is not None:
                for index, column in _columns(ctx.ids, part):
                    grad_extra[:, index] = grad[:, column]
        return grad_hidden.to(hidden.dtype), grad_weight, grad_bias, grad_extra, grad_low, grad_up, *[None] * 9
