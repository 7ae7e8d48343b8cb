"""Which release of a package pip would choose."""

from collections.abc import Iterable

from packaging.requirements import Requirement
from packaging.version import Version


def newest_allowed(name: str, releases: Iterable[str], requirements: Iterable[str]) -> Version:
    for requirement in map(Requirement, requirements):
        if requirement.name == name and (not requirement.marker or requirement.marker.evaluate({"extra": "vllm"})):
            releases = list(requirement.specifier.filter(releases))
    return max(map(Version, releases))
