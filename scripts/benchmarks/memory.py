"""Simulates a step of the large recipes on fake CUDA, and prints each lease's peak beside the plan's estimate.

python -m scripts.benchmarks.memory [--only dapo] [--variants]

It needs no GPU and no weights, but Linux, g++, and a torch that was built without CUDA.
docs/background/performance.md has the method.
"""

import argparse
import tempfile

from async_rlhf.placement.plan.memory import GIB
from testkit.fake_cuda import checks
from testkit.fake_cuda.cases import Case, simulate
from testkit.fake_cuda.models import FULL_SIZE, VARIANTS


def rows(name: str, case: Case, calls: list[dict], folder: str) -> list[str]:
    """In GiB. Of the scoring leases, only the largest is shown."""
    plan = checks.plan_of(case, folder)
    leases = checks.compare(plan, calls)
    scoring = max((lease for lease in leases if lease.lease.endswith("scoring")), key=lambda lease: lease.simulated)
    shown = [
        scoring,
        *(lease for lease in leases if not lease.lease.endswith("scoring")),
        checks.compare_host(plan, calls),
    ]
    return [
        f"| {'' if number else name} | {lease.lease} | {lease.simulated / GIB:.1f} | {lease.planned / GIB:.1f} "
        f"| {lease.ratio - 1:+.0%} | {lease.allowance / GIB:.1f} |"
        for number, lease in enumerate(shown)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=FULL_SIZE, help="one run")
    parser.add_argument("--variants", action="store_true", help="other options and architectures, with few layers")
    arguments = parser.parse_args()
    cases = VARIANTS if arguments.variants else FULL_SIZE
    if arguments.only:
        cases = {arguments.only: FULL_SIZE[arguments.only]}
    with tempfile.TemporaryDirectory() as folder:
        results = simulate(cases, folder)
        print("| Run | Lease | Simulated | Plan | Over | Allowance in both |\n|---|---|--:|--:|--:|--:|")
        for name, case in cases.items():
            print(*rows(name, case, results.of(name), folder), sep="\n")


if __name__ == "__main__":
    main()
