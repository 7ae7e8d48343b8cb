"""`async-rlhf rm`: train a reward model on pairs."""

from collections.abc import Sequence

from async_rlhf.cli import train


def main(argv: Sequence[str]) -> int:
    return train.main(argv, "rm")
