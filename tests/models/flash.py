"""The flash kernel needs a GPU, so its definition stands in for it."""

import inspect
import math

import torch
from torch.nn.attention import varlen

from async_rlhf.models.compute import attention_kernels

SIGNATURE = inspect.signature(varlen.varlen_attn)


def stand_in(monkeypatch, fault=None):
    """Replace `varlen_attn`, under the installed torch's signature, and its backward pass. Returns a list of calls."""
    calls = []

    def scores_of(query, key, bounds, scale, window):
        (cu_seq_q, cu_seq_k, max_q, max_k), (left, right) = bounds, window
        assert (max_q, max_k) == (cu_seq_q.diff().max(), cu_seq_k.diff().max()) and right in (0, -1)
        masks = []
        for queries, keys in zip(cu_seq_q.diff().tolist(), cu_seq_k.diff().tolist(), strict=True):
            shift = 0 if fault == "aligned at the start" else keys - queries
            mask = torch.ones(queries, keys).tril(shift if right == 0 or fault == "always causal" else keys)
            slides = left >= 0 and fault != "no window"
            masks.append(mask.triu(shift - left - (fault == "a wider window")) if slides else mask)
        scores = by_head(query, query) @ by_head(key, query).mT
        scale = query.shape[-1] ** -0.5 if fault == "no scale" else scale
        return (scores * scale).masked_fill(torch.block_diag(*masks) == 0, -math.inf)

    @torch.autocast("cpu", enabled=False)
    def varlen_attn(*args, **kwargs):
        given = SIGNATURE.bind(*args, **kwargs)
        given.apply_defaults()
        (query, key, value, *bounds), options = given.args, given.arguments
        calls.append(query.shape)
        if query.shape[1] != key.shape[1] and (fault == "no grouped heads" or not options.get("enable_gqa", 1)):
            raise RuntimeError("the heads differ")
        if query.shape[2] != value.shape[2]:
            raise RuntimeError("the widths differ")
        if fault == "no gradient for the keys":
            key = key.detach() + 0 * key
        scores = scores_of(query, key, bounds, options["scale"], options["window_size"])
        output = (scores.softmax(-1) @ by_head(value, query)).transpose(0, 1).to(query.dtype)
        output = output * (math.nan if fault == "NaN" else 1)
        # When torch 2.14 picks cuDNN. Such a call's sizes decide which kernel it gets.
        if tuple(options["window_size"]) == (-1, -1) and fault == ("cuDNN" if bounds[2] > 128 else "not cuDNN"):
            output = output / 2
        log_sum = scores.logsumexp(-1).detach() / (math.log(2) if fault == "base 2" else 1)
        return (
            (output, log_sum.T if fault == "a denominator by token" else log_sum) if options["return_aux"] else output
        )

    def backward(grad, query, key, value, output, log_sum, bounds, scale, window):
        """As FlashAttention's papers give it: the weights are rebuilt from the denominator."""
        weights = (scores_of(query, key, bounds, scale, window) - log_sum[..., None]).exp()
        g, q, k, v, o = (by_head(each, query) for each in (grad, query, key, value, output))
        by_score = weights * (g @ v.mT - (g * o).sum(-1, keepdim=True)) * scale
        grads = by_score @ k, by_score.mT @ q, weights.mT @ g
        return tuple(
            each.unflatten(0, (like.shape[1], -1)).sum(1).transpose(0, 1).to(like.dtype)
            for each, like in zip(grads, (query, key, value), strict=True)
        )

    varlen_attn.__signature__ = SIGNATURE
    monkeypatch.setattr(varlen, "varlen_attn", varlen_attn)
    monkeypatch.setattr(attention_kernels, "varlen_attention_backward", backward)
    return calls


def by_head(states, query):
    return states.float().transpose(0, 1).repeat_interleave(query.shape[1] // states.shape[1], dim=0)
