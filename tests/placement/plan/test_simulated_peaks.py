"""The plan's estimate against the simulated peaks, at real sizes."""

import pytest

from async_rlhf.placement.plan.fitting import USABLE
from testkit.fake_cuda import checks
from testkit.fake_cuda.cases import H100
from testkit.fake_cuda.models import FULL_SIZE, NF4_70B, RECIPES, VARIANTS, expert_packs, long_samples

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

UNSPLIT = {"short": long_samples(2048, 1), "long": long_samples(128_000, 1)}
PACKS = {"whole": expert_packs(1, layers=1), "split": expert_packs(4, layers=1)}


@pytest.fixture(scope="module")
def calls(fake_cuda):
    return fake_cuda(FULL_SIZE | VARIANTS | UNSPLIT | PACKS).of


@pytest.mark.parametrize("name", FULL_SIZE | VARIANTS)
def test_the_plan_is_never_under_the_simulation(calls, name, tmp_path):
    plan = checks.plan_of((FULL_SIZE | VARIANTS)[name], tmp_path)
    assert not checks.underestimates(plan, calls(name))
    assert checks.compare_host(plan, calls(name)).ratio >= 1


@pytest.mark.parametrize("name", FULL_SIZE)
def test_no_lease_is_overestimated_by_a_fifth(calls, name, tmp_path):
    """Without the allowance, which would flatter the ratio."""
    leases = checks.compare(checks.plan_of(FULL_SIZE[name], tmp_path), calls(name))
    assert not [
        lease for lease in leases if lease.planned - lease.allowance > 1.2 * (lease.simulated - lease.allowance)
    ]


@pytest.mark.parametrize("name", VARIANTS)
def test_the_update_of_a_variant_is_not_overestimated_by_a_third(calls, name, tmp_path):
    assert checks.update_of(VARIANTS[name], calls(name), tmp_path).ratio < 4 / 3


def test_samples_of_128000_tokens_fill_eight_gpus_unless_they_are_split(calls, tmp_path):
    short, whole, split = (
        checks.update_of((FULL_SIZE | UNSPLIT)[name], calls(name), tmp_path).simulated
        for name in ("short", "long", "128,000 tokens split over 4")
    )
    assert split < 0.5 * H100 and whole > 0.9 * H100
    assert whole - short >= 3.5 * (split - short) > 0


def test_the_plan_knows_what_an_update_sends_with_and_without_split_experts(calls, tmp_path):
    for name, case in PACKS.items():
        plan = checks.plan_of(case, tmp_path)
        sent = checks.sent_in_update(calls(name))
        assert ("all-to-all" in sent) == (name == "split")
        assert sent.total() == pytest.approx(2 * plan.models(plan.layout.groups[0])[0].traffic(), rel=0.01)


def test_an_update_of_70b_in_4_bits_fits_one_gpu(calls, tmp_path):
    assert checks.plan_of(FULL_SIZE[NF4_70B], tmp_path).layout.group_of("actor").size == 1
    update = checks.update_of(FULL_SIZE[NF4_70B], calls(NF4_70B), tmp_path)
    assert update.simulated <= update.planned < USABLE * H100


@pytest.mark.parametrize("name", RECIPES)
def test_all_models_of_a_recipe_are_on_the_simulated_gpu(name, tmp_path):
    _, *others = checks.plan_of(RECIPES[name], tmp_path).layout.groups
    assert all(group.roles == ("rollout",) for group in others)
