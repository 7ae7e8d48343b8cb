"""Fails if `pip install '.[vllm]'` would now give newer releases than this environment has.

It looks at the packages whose internals the weight sync meets. A whole resolution by pip would download gigabytes.
"""

import subprocess
import sys
from importlib import metadata

from packaging.version import Version

from testkit.pins import newest_allowed

WATCHED = ("vllm", "torch", "transformers")


def published(name: str) -> list[str]:
    command = [sys.executable, "-m", "pip", "index", "versions", name]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return listing.partition("Available versions: ")[2].splitlines()[0].split(", ")


def main() -> None:
    requirements = [*metadata.requires("async-rlhf"), *metadata.requires("vllm")]
    for name in WATCHED:
        tested, newest = Version(metadata.version(name)), newest_allowed(name, published(name), requirements)
        if tested != newest:
            sys.exit(
                f"Users get {name} {newest}, but the tests run on {tested}. "
                "Update scripts/constraints-reload.txt, or cap the requirement in pyproject.toml."
            )


if __name__ == "__main__":
    main()
