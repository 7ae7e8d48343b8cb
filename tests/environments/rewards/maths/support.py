"""Reads tables of cases, and asks the maths checker about them."""

from async_rlhf.environments.rewards import maths
from async_rlhf.types import Sample

SUM = "What is 37 + 23?"


def paid(response, label="60", prompt=SUM, **fields):
    return maths.reward(Sample(prompt, response, label, **fields))


def rows(table):
    return [tuple(cell.strip() for cell in line.split(" ¦ ")) for line in table.strip().splitlines()]
