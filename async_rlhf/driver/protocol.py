"""What the driver and its workers tell each other. It is all small: tokens and scores travel as `Stored`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from async_rlhf.cluster.stored import Stored
from async_rlhf.samples import Floats, Trajectory

Key = tuple[int, int]  # a sample: its prompt's ticket, and its place in that prompt's group
Tokens = Stored[list[Trajectory]]  # of one group
Scores = Stored[dict[Key, Floats]]  # per action, from one rank


class Extent(NamedTuple):
    """What the driver needs to know about a trajectory."""

    prompt_length: int
    response_length: int
    actions: int
    version: int  # of its oldest token

    @classmethod
    def of(cls, trajectory: Trajectory) -> Self:
        versions = trajectory.versions
        return cls(len(trajectory.prompt_ids), len(trajectory.response_ids), len(versions), int(versions.min()))


class Drawn(NamedTuple):
    """The text of a generated sample."""

    text: str
    raw_text: str
    truncated: bool
    extent: Extent


@dataclass(frozen=True, slots=True)
class Selection:
    """Some samples, and the groups that hold their tokens."""

    keys: list[Key]
    groups: Mapping[int, Tokens]  # by ticket
