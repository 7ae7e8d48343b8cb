"""Each check of a simulated step finds the fault that it is for."""

from dataclasses import replace

import pytest

from testkit.fake_cuda import checks
from testkit.fake_cuda.models import ALONE, LONG, SHORT, shallow_ppo

pytestmark = pytest.mark.slow

BASE = ALONE | {"algo.advantage.estimator": "reinforce", "reward.model_name_or_path": None}
SMALL, LARGE = shallow_ppo(BASE | SHORT), shallow_ppo(BASE | LONG, layers=2)
MISMATCHES = ("advantages_on_the_host", "weights_not_restored")
SYNCS = ("sync_per_token", "sync_per_parameter")
LEFTOVERS = ("optimizer_left_on_the_gpu", "cache_not_emptied")
OVERRUNS = {"engine_wakes_beside_the_update": "sync", "logits_kept_whole": "actor update"}
FAULTS = (*MISMATCHES, *SYNCS, *LEFTOVERS, *OVERRUNS, "frozen_weights_copied_back")


@pytest.fixture(scope="module")
def calls(fake_cuda):
    cases = {fault: replace(SMALL, fault=fault) for fault in FAULTS}
    return fake_cuda(cases | {f"larger {fault}": replace(LARGE, fault=fault) for fault in SYNCS}).of


@pytest.mark.parametrize("fault", MISMATCHES)
def test_mixed_devices_are_refused(calls, fault):
    with pytest.raises(RuntimeError, match=r"two different devices|on the same device"):
        calls(fault)


@pytest.mark.parametrize("fault", SYNCS)
def test_a_growing_sync_is_found(calls, fault):
    assert checks.growing_syncs(calls(fault), calls(f"larger {fault}")) == ["faults.py:read"]


def test_a_frozen_model_that_is_copied_back_is_found(calls):
    assert checks.copies_of_frozen_weights(calls("frozen_weights_copied_back"), "ref")


@pytest.mark.parametrize("fault", LEFTOVERS)
def test_leftovers_are_found(calls, fault):
    assert checks.leftovers(calls(fault))


@pytest.mark.parametrize(("fault", "lease"), OVERRUNS.items())
def test_a_lease_that_takes_more_is_found(calls, fault, lease, tmp_path):
    assert lease in checks.underestimates(checks.plan_of(SMALL, tmp_path), calls(fault))
