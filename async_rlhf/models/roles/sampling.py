"""A few short replies from the actor's own model, on any layout. A live run's actor has no engine beside it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from async_rlhf.models.compute.network import Network

Tokens = list[int]


class Sampled(NamedTuple):
    """One sampled reply, with how surprising each of its tokens was to the model."""

    tokens: Tokens  # the row goes on past its end token, until all rows stop
    surprise: list[float]  # per token: its negative log-probability, among the tokens that do not end a reply


@torch.no_grad()
def sample(
    network: Network,
    prompts: Sequence[Tokens],
    forced: Sequence[Tokens],
    ends: Tokens,
    limit: int,
    enough: Callable[[list[Tokens]], bool],
) -> list[Sampled]:
    """Collective: continue the prompts at temperature 1, until `enough` says so or for `limit` tokens.

    Each reply begins with its `forced` tokens. The random numbers are the same in every call.
    """
    model: Any = network.model
    device, ranks, width = network.device.torch, network.ranks, max(map(len, prompts))
    random = torch.Generator(device).manual_seed(0)
    surprises: list[Tensor] = []

    def choose(so_far: Tensor, logits: Tensor) -> Tensor:
        position = so_far.shape[1] - width
        tokens = (logits - torch.empty_like(logits).exponential_(generator=random).log()).argmax(-1)
        given = tokens.new_tensor([own[position] if position < len(own) else -1 for own in forced])
        tokens = ranks.sum(torch.where(given < 0, tokens, given) * (ranks.rank == 0))[:, None]  # all must stop at once
        going_on = logits.index_fill(1, tokens.new_tensor(ends), -torch.inf)
        surprises.append(going_on.logsumexp(-1) - logits.gather(1, tokens)[:, 0])
        return torch.zeros_like(logits).scatter_(1, tokens, 1.0)

    def stop(so_far: Tensor, _: object, **__: object) -> Tensor:
        return torch.full((len(prompts),), enough(so_far[:, width:].tolist()), device=device)

    padded = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    settings = GenerationConfig(max_new_tokens=limit, do_sample=False, use_cache=True, pad_token_id=0)

    def generate() -> Tensor:
        return model.generate(
            input_ids=padded.clamp(min=0),
            attention_mask=(padded >= 0).long(),
            generation_config=settings,
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([stop]),
            synced_gpus=False,
        )

    own, model.generation_config = model.generation_config, settings  # or its penalties and end tokens would apply
    try:
        with Network.computing(network):  # without the attention over packs
            replies = network.run(generate)[:, width:].tolist()
    finally:
        model.generation_config = own
    return list(map(Sampled, replies, torch.stack(surprises, 1).tolist()))
