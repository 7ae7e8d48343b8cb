"""`async-rlhf dpo`: direct preference optimisation on pairs."""

from collections.abc import Sequence

from async_rlhf.cli import train


def main(argv: Sequence[str]) -> int:
    return train.main(argv, "dpo")
