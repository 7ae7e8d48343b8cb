"""What the report shows of a live run: how its versions were rated, and what its gate decided."""

from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

from async_rlhf.tracking import files, ratings
from async_rlhf.tracking.ratings import VersionTotals

_DECISIONS_SHOWN = 30


class LiveSummary(NamedTuple):
    """A live run's ratings, and its gate's decisions."""

    whole: VersionTotals
    versions: list[VersionTotals]
    decisions: list[dict[str, Any]]  # the lines of metrics.jsonl that hold one


def read_live(folder: Path) -> LiveSummary | None:
    if not (totals := ratings.read(folder)):
        return None
    lines = files.read_steps(folder / files.METRICS)
    return LiveSummary(*totals, list(deque(filter(_is_decision, lines), _DECISIONS_SHOWN)))


def _is_decision(line: dict[str, Any]) -> bool:
    """Whether the gate evaluated or refused this step. Steps that pass unevaluated would crowd those out."""
    return bool("gate/change" in line or line.get("gate/collapsed") or line.get("gate/returned"))
