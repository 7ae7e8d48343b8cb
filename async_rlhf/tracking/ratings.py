"""ratings.json: how a live run's versions were rated. The report reads it, since the journal is its owner's alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from async_rlhf.options.live import RATINGS
from async_rlhf.tracking import files

FORMAT = 1


class VersionTotals(NamedTuple):
    """Counts of replies and ratings for one version. They are kept after the replies expire."""

    version: int
    replies: int
    ratings: int
    rewards: float  # their sum


def write(folder: Path, whole: VersionTotals, versions: Sequence[VersionTotals]) -> None:
    fields = {"format": FORMAT, "all": whole._asdict(), "versions": [each._asdict() for each in versions]}
    with files.replacing(folder / RATINGS) as file:
        file.write(files.encode(fields))


def read(folder: Path) -> tuple[VersionTotals, list[VersionTotals]] | None:
    path = folder / RATINGS
    if not (path.is_file() and (fields := files.decode(path.read_bytes())) and fields.get("format") == FORMAT):
        return None
    return VersionTotals(**fields["all"]), [VersionTotals(**each) for each in fields["versions"]]
