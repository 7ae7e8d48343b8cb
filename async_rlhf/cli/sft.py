"""`async-rlhf sft`: supervised fine-tuning."""

from collections.abc import Sequence

from async_rlhf.cli import train


def main(argv: Sequence[str]) -> int:
    return train.main(argv, "sft")
