"""Read options from a list of arguments.

argparse does not serve here: it takes `-1e-3` for a flag, prints and exits on an error, and echoes secrets.
"""

import os
import re
from collections.abc import Sequence
from typing import Any

from async_rlhf.config.moved_run import overridden, present_folders
from async_rlhf.config.names import ALIAS_SWITCHES, ALIASES, resolve_aliases, unknown_option
from async_rlhf.config.recipes import read_recipe
from async_rlhf.config.yaml_file import read_options
from async_rlhf.errors import OptionsError
from async_rlhf.options.commands import OFFLINE, SPELLINGS, command_of
from async_rlhf.options.tree import OPTIONS

_FLAG = re.compile(r"--([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
_FLAG_WITH_VALUE = re.compile(r"\s*--(\w+\.[\w.]+)\s")
# One dash, or the long dash that word processors make of two.
_MISTYPED_FLAG = re.compile(r"[-\u2013\u2014]+([a-z]\w*\.[\w.]+|config|recipe|dry-run)(?:=.*)?")


def read_arguments(argv: Sequence[str | os.PathLike[str]]) -> dict[str, Any]:
    """Values by dotted name. Flags override files and the recipe. Otherwise the later of two wins."""
    if isinstance(argv, str):
        raise OptionsError("Arguments must be a list of strings. shlex.split makes one from a command.")
    command = {"algo.name": argv[0]} if argv and argv[0] in OFFLINE else {}
    from_files: dict[str, Any] = dict(command)
    from_flags: dict[str, Any] = {}
    folders: dict[str, str] = {}
    groups = _group([str(word) for word in argv[len(command) :]])

    def algorithm() -> str:
        return str((from_files | from_flags).get("algo.name", "rl"))

    if sum(name == "recipe" for name, _ in groups) > 1:
        raise OptionsError("--recipe is given twice. A recipe is a whole run, so choose one and change it with flags.")
    for name, words in groups:
        if name == "recipe":
            if not words:
                raise OptionsError("--recipe needs a name. `async-rlhf recipes` lists them.")
            from_files |= {"algo.name": "rl"} if command else {}  # a recipe is a whole run
            from_files |= read_recipe(_single(name, words))
        elif name == "config":
            from_files |= (values := read_options(file := _single(name, words), algorithm()))
            folders = present_folders(file, values) or {key: folders[key] for key in folders.keys() - values}
        elif name == "dry-run":
            if words:
                raise OptionsError("--dry-run takes no value.")
        elif name in OPTIONS or name in ALIASES:
            from_flags[name] = _value(SPELLINGS.get(name, name), words)
        else:
            raise OptionsError(unknown_option(name, flag=True, algorithm=algorithm()))
    if command and algorithm() != argv[0]:
        raise OptionsError(f"These options are for `async-rlhf {command_of(algorithm())}`, and not for {argv[0]}.")
    return overridden(from_files, resolve_aliases(from_flags, algorithm()), folders)


def _group(argv: list[str]) -> list[tuple[str, list[str]]]:
    """Each flag with the words that follow it."""
    groups: list[tuple[str, list[str]]] = []
    for word in argv:
        if flag := _FLAG.fullmatch(word):
            groups.append((flag[1], [] if flag[2] is None else [flag[2]]))
        elif mistyped := _MISTYPED_FLAG.fullmatch(word):
            raise OptionsError(f"An option starts with two plain dashes: --{mistyped[1]}.")
        elif joined := _FLAG_WITH_VALUE.match(word):
            raise OptionsError(f"--{joined[1]} and its value must be separate arguments. Check the quotes.")
        elif groups:
            groups[-1][1].append(word)
        else:
            raise OptionsError(
                "The first argument is not an option. Write --NAME VALUE, --recipe NAME, or --config FILE for YAML. "
                "A model or a run's folder goes after --actor.model_name_or_path."
            )
    return groups


def _value(name: str, words: list[str]) -> Any:
    option = OPTIONS.get(name)
    if not words and (name in ALIAS_SWITCHES or (option and option.type is bool)):
        return True
    if option and option.optional and words == ["null"]:
        return None
    if option and option.is_list and len(words) != 1:
        return words
    return _single(name, words)


def _single(name: str, words: list[str]) -> str:
    if not words:
        raise OptionsError(f"--{name} needs a value.")
    if len(words) > 1:
        raise OptionsError(
            f"--{name} takes one value, but {len(words)} follow it. "
            "Quote a value that has spaces, and start each option with two dashes."
        )
    return words[0]
