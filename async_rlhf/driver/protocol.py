"""What the driver and its workers tell each other. It is all small: tokens and scores travel as `Stored`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from async_rlhf.cluster.stored import Stored, fetch
from async_rlhf.errors import AsyncRLHFError
from async_rlhf.rollout.engine import Request
from async_rlhf.samples import Floats, Trajectory

Key = tuple[int, int]  # a sample: its prompt's ticket, and its place in that prompt's group
Scores = Stored[dict[Key, Floats]]  # per action, from one rank


class Tokens(NamedTuple):
    """Where one group's trajectories are. Groups that were finished together are stored together."""

    stored: Stored[dict[int, list[Trajectory]]]
    number: int


class Order(NamedTuple):
    request: Request
    for_training: bool  # the results are `Drawn`, and not whole `Completion`s


class Answer(NamedTuple):
    start: float
    end: float
    results: list[Any]  # one per seed
    error: AsyncRLHFError | None = None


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

    def trajectories(self) -> list[Trajectory]:
        """Blocking."""
        parcels = list(dict.fromkeys(tokens.stored for tokens in self.groups.values()))
        contents = dict(zip(parcels, fetch(parcels), strict=True))
        groups = {ticket: contents[tokens.stored][tokens.number] for ticket, tokens in self.groups.items()}
        return [groups[ticket][index] for ticket, index in self.keys]
