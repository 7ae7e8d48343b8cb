"""From logits to one token per row, with randomness that depends on the row's seed and position alone.

The vocabulary is cut into about sqrt(V) blocks. An exponential race picks a block by its total probability, and a
second race picks a token inside it. That is exact, and takes 2 sqrt(V) random numbers where a single race takes V.
An inverse CDF would take one, but rounding noise in the logits shifts all V of its boundaries, so a change of batch
would often change a token. A race changes its winner only at a near tie.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from async_rlhf.engines.partial_completion import PartialCompletion, check_finite, likeliest_entries
from async_rlhf.models.device import download, upload

NUCLEUS_GUESS = 512  # most nuclei are smaller than this, which saves sorting the vocabulary
WIDEST_MASK = 4096  # tokens; a wider one is sampled from all the same, and the loss approximates it


def sample(
    logits: Tensor, rows: Sequence[PartialCompletion], drawn: Callable[[Tensor], None] = lambda _: None
) -> tuple[list[int], dict[str, list[Any]]]:
    """Each row's next token, and for each per-token array a list of the rows' entries. `logits` is overwritten.

    Each array comes to the host in one piece, so the number of waits for the device does not grow with the rows.
    `drawn` gets the tokens on the device before the last wait, and may give the device more work.
    """
    probs = _distributions(logits.float().contiguous(), rows)
    entries = _masks(probs, rows)
    tokens = _draw(probs, rows)
    if greedy := [index for index, row in enumerate(rows) if row.request.sampling.temperature == 0]:
        own = _index(greedy, probs)
        tokens[own] = probs[own].argmax(dim=1)
    wanted = [row.request.sampling.likeliest for row in rows]
    for name in wanted[0]:
        entries |= _likeliest(probs, name, [counts[name] for counts in wanted])
    downloads = download(tokens), download(probs.gather(1, tokens[:, None]).squeeze(1).log())
    drawn(tokens)
    ids, log_probs = (wait().tolist() for wait in downloads)
    check_finite(log_probs)
    return ids, {"log_probs": log_probs, **entries}


def _index(indices: list[int], tensor: Tensor) -> Tensor | slice:
    """Selects these of the tensor's rows. All of them take no copy."""
    return slice(None) if len(indices) == len(tensor) else upload(torch.tensor(indices), tensor.device)


def _masks(probs: Tensor, rows: Sequence[PartialCompletion]) -> dict[str, list[Any]]:
    """The ids that the cut has left each trained row, unless they are more than `WIDEST_MASK`."""
    if not (indices := [index for index, row in enumerate(rows) if row.request.sampling.reports_mask]):
        return {}
    possible = probs[_index(indices, probs)] > 0
    possible &= possible.sum(dim=1, keepdim=True) <= WIDEST_MASK
    numbers, ids = possible.nonzero().int().cpu().numpy().T
    kept: list[Any] = [None] * len(rows)
    for index, own in zip(indices, np.split(ids, np.searchsorted(numbers, range(1, len(indices)))), strict=True):
        kept[index] = own.copy() if len(own) else None  # a view would keep the whole batch's array alive
    return {"kept_ids": kept}


def _likeliest(probs: Tensor, name: str, counts: Sequence[int]) -> dict[str, list[Any]]:
    """The ids and log-probs of so many of each row's likeliest tokens."""
    if not (indices := [index for index, count in enumerate(counts) if count]):
        return {}
    top = probs[_index(indices, probs)].topk(min(max(counts), probs.shape[1]))
    found = likeliest_entries(top.indices.int().cpu().numpy(), top.values.log().cpu().numpy())
    entries: dict[str, list[Any]] = {f"{name}_ids": [None] * len(counts), f"{name}_log_probs": [None] * len(counts)}
    for own, array in zip(entries.values(), found, strict=True):
        for index, entry in zip(indices, array, strict=True):
            own[index] = entry[: counts[index]].copy()  # a view would keep the whole batch's array alive
    return entries


def _distributions(logits: Tensor, rows: Sequence[PartialCompletion]) -> Tensor:
    vocabulary = logits.shape[1]
    cuts: dict[tuple[int, float], list[int]] = {}
    barred: list[tuple[int, int]] = []
    for index, row in enumerate(rows):
        sampling = row.request.sampling
        if row.generated < sampling.min_new_tokens and not row.guide:  # a guide has seen to that
            barred += ((index, token) for token in row.stop_ids)
        if sampling.temperature > 0 and (0 < sampling.top_k < vocabulary or sampling.top_p < 1):
            cuts.setdefault((sampling.top_k, sampling.top_p), []).append(index)

    if barred:
        logits.index_put_(upload(torch.tensor(barred), logits.device).unbind(1), logits.new_full((), -math.inf))
    temperatures = [row.request.sampling.temperature or 1.0 for row in rows]
    if any(temperature != 1 for temperature in temperatures):
        logits /= upload(torch.tensor(temperatures), logits.device)[:, None]
    probs = torch.softmax(logits, dim=1, out=logits)
    for (top_k, top_p), indices in cuts.items():
        kept = probs[own := _index(indices, probs)]
        if 0 < top_k < vocabulary:
            kept = _keep_from(kept, kept.topk(top_k).values[:, -1:])
        if top_p < 1:
            kept = _keep_from(kept, _nucleus_floor(kept, top_p))
        probs[own] = kept
    return probs


def _keep_from(probs: Tensor, floor: Tensor) -> Tensor:
    probs.masked_fill_(probs < floor, 0)
    return probs.div_(probs.sum(dim=1, keepdim=True))


def _nucleus_floor(probs: Tensor, top_p: float, guess: int = NUCLEUS_GUESS) -> Tensor:
    """Per row, the least probability among the fewest tokens that add up to `top_p`."""
    guess = min(guess, probs.shape[1])
    top = probs.topk(guess).values
    short = top.cumsum(dim=1) < top_p
    floor = top.gather(1, short.sum(dim=1, keepdim=True).clamp(max=guess - 1))
    wider = short[:, -1]
    if guess < probs.shape[1] and wider.any():
        floor[wider] = _nucleus_floor(probs[wider], top_p, guess * 16)
    return floor


def _draw(probs: Tensor, rows: Sequence[PartialCompletion]) -> Tensor:
    count, vocabulary = probs.shape
    side = math.isqrt(vocabulary - 1) + 1
    whole = (vocabulary - 1) // side  # the last block may be shorter. Padding it would copy all the others
    totals = [probs[:, : whole * side].view(count, whole, side).sum(dim=2), probs[:, whole * side :].sum(1, True)]
    clocks = _exponentials(rows, 2 * side, probs.device)
    block = (torch.cat(totals, dim=1) / clocks[:, : whole + 1]).argmax(dim=1, keepdim=True)
    ids = block * side + torch.arange(side, device=probs.device)
    inside = probs.gather(1, ids.clamp(max=vocabulary - 1)).masked_fill_(ids >= vocabulary, 0)
    return ids.gather(1, (inside / clocks[:, side:]).argmax(dim=1, keepdim=True))[:, 0]


def _exponentials(rows: Sequence[PartialCompletion], count: int, device: torch.device) -> Tensor:
    """`count` standard exponential numbers per row, all above zero."""
    seeds = torch.from_numpy(np.array([row.seed % 2**64 for row in rows], np.uint64).view(np.int64))
    positions = torch.from_numpy(np.array([row.generated for row in rows], np.int64))
    streams = upload(_splitmix(_splitmix(seeds, 0), positions), device)
    bits = _splitmix(streams[:, None], torch.arange(count, device=device))
    return _shifted(bits, 12).double().add_(0.5).mul_(2.0**-52).log_().neg_().float()


def _splitmix(seed: Tensor, index: Tensor | int) -> Tensor:
    """Output number `index` of the SplitMix64 generator, which needs no state. It has uint64's bits in int64."""
    bits = seed + (index + 1) * (0x9E3779B97F4A7C15 - 2**64)
    bits = _shifted(bits, 30).bitwise_xor_(bits).mul_(0xBF58476D1CE4E5B9 - 2**64)
    bits = _shifted(bits, 27).bitwise_xor_(bits).mul_(0x94D049BB133111EB - 2**64)
    return _shifted(bits, 31).bitwise_xor_(bits)


def _shifted(bits: Tensor, places: int) -> Tensor:
    """To the right, as if they had no sign."""
    return (bits >> places).bitwise_and_(2 ** (64 - places) - 1)
