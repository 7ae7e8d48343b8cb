"""The transformers engine's sampler draws from the distribution that it reports."""

import math

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from async_rlhf.engines.engine import Request, Sampling
from async_rlhf.engines.local import token_sampling
from async_rlhf.engines.partial_completion import PartialCompletion
from async_rlhf.errors import WorkerError
from async_rlhf.token_arrays import SampledTokens


def row(seed, position=0, stop_ids=(), **sampling):
    request = Request(np.array([1]), (seed,), Sampling(99, **sampling))
    return PartialCompletion(request, seed, frozenset(stop_ids), [1], 99, 0, SampledTokens([0] * position))


def sample(logits, rows):
    tokens, entries = token_sampling.sample(logits, rows)
    return tokens, entries["log_probs"]


class HostReads(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__index__")
        return function(*args, **kwargs or {})


def random_logits(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def expected_log_probs(logits, temperature=1.0, top_k=0, top_p=1.0):
    logits = logits[None].double() / temperature
    if top_k:
        logits = TopKLogitsWarper(top_k)(None, logits)
    return TopPLogitsWarper(top_p)(None, logits)[0].log_softmax(0)


def assert_drawn_from(tokens, probs):
    counts, expected = np.bincount(tokens, minlength=len(probs)), len(tokens) * np.asarray(probs)
    possible = expected > 0
    assert not counts[~possible].any()
    chi_square = ((counts - expected)[possible] ** 2 / expected[possible]).sum()
    assert chi_square < possible.sum() + 4 * math.sqrt(2 * possible.sum())


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.6}, {"top_p": 0.7}, {"top_k": 5}, {"temperature": 1.5, "top_k": 12, "top_p": 0.8}],
    ids=str,
)
def test_frequencies_and_log_probs_follow_the_softmax(options):
    logits, draws = random_logits(23), 20_000  # 23 leaves the last block short
    tokens, log_probs = sample(logits.repeat(draws, 1), [row(seed, **options) for seed in range(draws)])
    expected = expected_log_probs(logits, **options)
    assert_drawn_from(tokens, expected.exp())
    np.testing.assert_allclose(log_probs, expected[tokens], atol=1e-5)


def test_neighbouring_seeds_and_positions_are_independent():
    draws = 10_000
    now, later = (
        np.array(sample(torch.zeros(draws, 6), [row(seed, position) for seed in range(draws)])[0])
        for position in (0, 1)
    )
    for first, second in ((now, later), (now[::2], now[1::2]), (now[1:], later[:-1])):
        assert_drawn_from(first * 6 + second, [1 / 36] * 36)


def test_a_wide_nucleus_is_exact_beside_a_narrow_one():
    logits = random_logits(2, 12_000) * torch.tensor([[0.1], [5.0]])
    tokens, log_probs = sample(logits.clone(), [row(0, top_p=0.9), row(1, top_p=0.9)])
    expected = [expected_log_probs(logits[i], top_p=0.9)[tokens[i]] for i in range(2)]
    np.testing.assert_allclose(log_probs, expected, atol=2e-4)


def test_a_mask_holds_the_tokens_that_tie_at_the_cut():
    _, entries = token_sampling.sample(torch.tensor([[1.0, 0, 1, 2, 1]]), [row(0, top_k=2, trained=True)])
    assert entries["kept_ids"][0].tolist() == [0, 2, 3, 4]


@pytest.mark.parametrize("cut", [{"top_p": 0.9}, {"top_k": 1000}], ids=str)
def test_a_mask_that_is_too_wide_to_report_is_sampled_from_as_it_was_asked_for(cut):
    logits = (random_logits(20_000) / 8).round().repeat(21, 1)  # thousands of ties
    logits[10, :3] = 30
    logits[10, 3:] -= 200
    tokens, entries = token_sampling.sample(logits.clone(), [row(seed, trained=True, **cut) for seed in range(21)])
    assert [ids if ids is None else ids.tolist() for ids in entries["kept_ids"]] == [None] * 10 + [[0, 1, 2]] + [
        None
    ] * 10
    assert (tokens, entries["log_probs"]) == tuple(sample(logits, [row(seed, **cut) for seed in range(21)]))


def test_waits_for_the_device_do_not_grow_with_the_rows():
    def reads(count):
        rows = [row(seed, top_p=0.9, trained=True, top_log_probs=4, listed=seed % 3) for seed in range(count)]
        with HostReads() as mode:
            token_sampling.sample(random_logits(1, 3000).repeat(count, 1), rows)
        return mode.count

    assert 0 < reads(3) == reads(12)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_seed_gives_the_same_tokens_on_every_device(device):
    rows = [row(seed, 3) for seed in (0, 1, -1, 2**63 + 5)]
    assert sample(torch.zeros(4, 1000, device=device), rows)[0] == [392, 56, 816, 373]


def test_temperature_is_part_of_the_log_prob():
    tokens, log_probs = sample(torch.tensor([[2.0, 0.0]]), [row(0, temperature=0.5)])
    assert (tokens, log_probs) == ([0], [pytest.approx(-0.01815, abs=1e-5)])


def test_greedy_reports_temperature_one_and_ignores_cuts():
    tokens, log_probs = sample(torch.tensor([[0.0, 2.0]]), [row(0, temperature=0, top_k=1, top_p=0.1)])
    assert (tokens, log_probs) == ([1], [pytest.approx(-0.12693, abs=1e-5)])


def test_a_row_does_not_depend_on_its_neighbours():
    logits = random_logits(4, 100)
    rows = [row(2**63 - 1), row(7, 3, top_k=4), row(8, temperature=0), row(9, temperature=0.5, top_p=0.5)]
    alone = [sample(logits[i : i + 1].clone(), rows[i : i + 1]) for i in range(4)]
    assert sample(logits, rows) == tuple([answer[part][0] for answer in alone] for part in (0, 1))


def test_rounding_noise_in_a_large_vocabulary_changes_no_token():
    logits, noise = random_logits(2, 200, 50_000)
    rows = [row(seed) for seed in range(200)]
    assert sample(logits + 1e-4 * noise, rows)[0] == sample(logits, rows)[0]


def test_stop_tokens_wait_for_the_minimum_length():
    rows = [row(0, position, stop_ids=[1], min_new_tokens=2) for position in (1, 2)]
    assert sample(torch.tensor([[0.0, 30.0]] * 2), rows)[0] == [0, 1]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 2, "top_p": 0.5, "trained": True}], ids=str)
def test_non_finite_logits_are_an_error(bad, options):
    logits = random_logits(2, 7)
    logits[1, 3] = bad
    with pytest.raises(WorkerError, match="not finite"):
        sample(logits, [row(0, **options), row(1, **options)])
