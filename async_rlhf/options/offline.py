"""How the algorithms that learn from a fixed data set differ from plain RL."""

import sys
from typing import Any

from async_rlhf.options.commands import OFFLINE, PAIRED
from async_rlhf.options.kind import Kind


class OfflineKind(Kind):
    """A run that learns from a fixed data set."""

    name = "offline"
    switch = "algo.name"
    left_open = ("data.max_len",)  # it is fitted to the data
    cpu_token_budget = 256  # rows share nothing, and so lose little speed in smaller passes
    spare_column = "not used"
    explores = False
    replays_routing = False
    if_diverged = "Lower"
    update_size = sys.maxsize  # a row may have any number of samples, and a step is one update
    passes = 1
    estimator = None
    kl_coef = 0.0

    @staticmethod
    def is_asked_for(value: Any) -> bool:
        return value in OFFLINE

    @property
    def row(self) -> str:
        return "pair" if self.options.algo.name in PAIRED else "row"

    @property
    def rows_per_step(self) -> int:
        return self.options.train.batch_size

    @property
    def samples_per_row(self) -> int:
        return 2 if self.options.algo.name in PAIRED else 1

    @property
    def epochs(self) -> int:
        return self.options.train.max_epochs
