"""Simulates an update of Llama-3-8B on samples of 128,000 tokens, on eight fake GPUs, with each split of the tokens.

    python -m scripts.benchmarks.long_samples

Activations are what the peak has more than that of the same update on samples of 2,048 tokens.
It needs what scripts/benchmarks/memory.py does.
"""

import sys
import tempfile

from async_rlhf.placement.plan.memory import GIB
from testkit.fake_cuda import checks
from testkit.fake_cuda.cases import H100, simulate
from testkit.fake_cuda.models import long_samples

LENGTH, SHORT, SPLITS, TARGET = 128_000, 2048, (1, 2, 4, 8), 3.5


def main():
    cases = {"short": long_samples(SHORT, 1)} | {str(split): long_samples(LENGTH, split) for split in SPLITS}
    with tempfile.TemporaryDirectory() as folder:
        results = simulate(cases, folder)
        updates = {name: checks.update_of(case, results.of(name), folder) for name, case in cases.items()}
    short = updates.pop("short").simulated
    print(f"Simulated, in GiB. Short samples take {short / GIB:.1f}.")
    print("| split | peak | plan | activations |\n|--:|--:|--:|--:|")
    for split, (_, peak, planned, _) in updates.items():
        print(f"| {split} | {peak / GIB:.1f} | {planned / GIB:.1f} | {(peak - short) / GIB:.1f} |")
    fall = (updates["1"].simulated - short) / (updates["4"].simulated - short)
    print(f"With a split of 4 the activations fall {fall:.1f} times. The target is {TARGET}.")
    return int(fall < TARGET or updates["4"].simulated > H100)


if __name__ == "__main__":
    sys.exit(main())
