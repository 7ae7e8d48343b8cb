"""What the report shows of a live run: how its versions were rated, and what its gate decided."""

from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

from async_rlhf.serving.journal import VersionTotals
from async_rlhf.tracking import files, ratings

_DECISIONS_SHOWN = 30


class LiveSummary(NamedTuple):
    whole: VersionTotals
    versions: list[VersionTotals]
    decisions: list[dict[str, Any]]  # the lines of metrics.jsonl that hold one


def read_live(folder: Path) -> LiveSummary | None:
    if not (totals := ratings.read(folder)):
        return None
    lines = files.read_steps(folder / files.METRICS)
    decisions = deque((line for line in lines if "gate/passed" in line or "gate/returned" in line), _DECISIONS_SHOWN)
    return LiveSummary(*totals, list(decisions))
