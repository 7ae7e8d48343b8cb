"""The message that tells a worker what to train on."""

from typing import NamedTuple

from async_rlhf.cluster.remote_value import RemoteValue
from async_rlhf.types import Experience


class Update(NamedTuple):
    """The samples of one update: a step's experiences, which stay with the workers, and its part of them."""

    experiences: RemoteValue[list[Experience]]
    samples: slice
    first: bool  # of its step, so the weights are still those that scored the samples
    last: bool
