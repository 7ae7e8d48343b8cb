"""Simulates an update of Qwen3-30B-A3B on 8 GPUs of 80 GB, with FSDP alone and with the experts split over all.

python -m scripts.benchmarks.experts

It counts the bytes that the first GPU sends in the real code's collectives, for packs of 4,096 tokens, and its peak.
Tensors have no values, so the balance is assumed: every GPU gets its share of the tokens, or the first gets twice that.
It needs no GPU and no weights, but Linux, g++, and a torch that was built without CUDA.
"""

import argparse
import tempfile
from collections import Counter

from async_rlhf.placement.plan.memory import GIB
from testkit.fake_cuda import checks
from testkit.fake_cuda.cases import simulate
from testkit.fake_cuda.models import expert_packs
from testkit.fake_cuda.step import MICRO_BATCHES

MOST = 0.5  # of the bytes that FSDP alone sends


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cases = {
        "FSDP alone": expert_packs(1),
        "split over 8, even load": expert_packs(8),
        "split over 8, twice the load": expert_packs(8, load=2),
    }
    figures = []
    with tempfile.TemporaryDirectory() as folder:
        results = simulate(cases, folder)
        print("| Simulated, GiB | Sent for a pack | Share | Peak | Plan | Of those sent |\n|---|--:|--:|--:|--:|---|")
        for name, case in cases.items():
            sent: Counter[str] = checks.sent_in_update(results.of(name))
            update = checks.update_of(case, results.of(name), folder)
            figures.append((sent.total(), update.simulated))
            kinds = ", ".join(f"{kind} {size / MICRO_BATCHES / GIB:.1f}" for kind, size in sent.most_common(3))
            print(
                f"| {name} | {sent.total() / MICRO_BATCHES / GIB:.1f} | {sent.total() / figures[0][0]:.2f} "
                f"| {update.simulated / GIB:.1f} | {update.planned / GIB:.1f} | {kinds} |"
            )
    (most, highest), *splits = figures
    if any(sent > MOST * most or peak > highest for sent, peak in splits):
        raise SystemExit("The target is missed: at most half the bytes of FSDP alone, and no higher peak.")


if __name__ == "__main__":
    main()
