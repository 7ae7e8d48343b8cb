"""Replies from the actor's own model: padded, cached and sharded, they have the numbers of a plain forward."""

import pytest
import torch

from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.sampling import sample
from testkit import tiny
from testkit.supported_models import SUPPORTED
from tests.models import matrix
from tests.models.parallel.support import SPLIT
from tests.models.support import CPU, make_config

PROMPTS, FORCED = [[5, 6, 7, 8, 9, 10], [11], [12, 13, 14]], [[], [], [20, 21]]


def replies(config):
    actor = Actor(config, CPU, 1)
    return sample(actor.network, PROMPTS, FORCED, [tiny.EOS], 50, lambda rows: len(rows[0]) == 6)


def check(path, sampled, tolerance=1e-3):
    model = matrix.own_model(path)
    assert sampled[2].tokens[:2] == FORCED[2] and {len(each.tokens) for each in sampled} == {6}
    for prompt, (tokens, surprise) in zip(PROMPTS, sampled, strict=True):
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].detach()
        chosen = logits.gather(1, torch.tensor(tokens)[:, None])[:, 0]
        logits[:, tiny.EOS] = -torch.inf
        assert surprise == pytest.approx((logits.logsumexp(1) - chosen).tolist(), abs=tolerance)


@pytest.mark.parametrize(
    "kind", [kind if kind == "qwen3_5" else pytest.param(kind, marks=pytest.mark.slow) for kind in SUPPORTED]
)
def test_every_architecture_samples_from_its_own_probabilities(kind, tmp_path):
    path = matrix.save(tmp_path, kind)
    # transformers counts padding when it sharpens Llama 4's attention, which real models do only past 8,192 tokens.
    check(path, replies(make_config(path)), 0.02 if kind == "llama4" else 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, SPLIT | matrix.LORA])
def test_two_ranks_sample_the_same_replies(two_ranks, options, tmp_path):
    path = matrix.save(tmp_path, "llama")
    first, second = two_ranks(replies, make_config(path, options))
    assert [each.tokens for each in first] == [each.tokens for each in second]
    check(path, first)
