"""`async-rlhf recipes`: list the recipes that ship with the package, or print one."""

from collections.abc import Sequence

from async_rlhf.cli.parser import Parser
from async_rlhf.config import recipes


def main(argv: Sequence[str]) -> int:
    parser = Parser("recipes")
    parser.add_argument("name", nargs="?")
    if name := parser.read(argv).name:
        print(recipes.recipe_text(name), end="")
    else:
        names = recipes.names()
        for name in names:
            print(f"{name:{max(map(len, names))}}  {recipes.summary(name)}")
        print("\nRun one:   async-rlhf train --recipe NAME\nCopy one:  async-rlhf recipes NAME > mine.yaml")
    return 0
