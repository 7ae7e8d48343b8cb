"""Describes what a release's docs show: public names and signatures, flags, commands, recipes, routes and scripts.

`PYTHONPATH=CHECKOUT python surface.py COMMIT` writes surface-COMMIT.json for the release in CHECKOUT. Do that at each
release, and never change an earlier file.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import re
import sys
from pathlib import Path

import async_rlhf
from async_rlhf import cli
from async_rlhf.config.names import ALIASES
from async_rlhf.options.tree import OPTIONS

HERE = Path(__file__).parent
ROOT = Path(async_rlhf.__file__).parents[1]
PROTOCOLS = ("__init__", "__aenter__", "__aexit__")


def describe_default(value):
    if value is inspect.Parameter.empty:
        return None
    return "<function>" if inspect.isfunction(value) else repr(value)


def describe_call(function):
    parameters = [
        [p.name, p.kind.name, describe_default(p.default)] for p in inspect.signature(function).parameters.values()
    ]
    awaited = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    return {"parameters": parameters, "async": awaited}


def public_members(cls):
    """Those that this package defines, less those whose docstring says that they are internal."""
    for owner in reversed(cls.__mro__):
        if owner.__module__.startswith("async_rlhf"):
            for name in vars(owner):
                member = getattr(cls, name, None)
                public = name in PROTOCOLS or not name.startswith(("_", "model_"))
                if public and "Internal" not in (inspect.getdoc(member) or ""):
                    yield name, member


def names():
    found = {}
    for name in async_rlhf.__all__:
        thing = getattr(async_rlhf, name)
        if not inspect.isclass(thing):
            found[name] = describe_call(thing)
            continue
        found[name] = {"bases": [base.__name__ for base in thing.__mro__[1:] if issubclass(base, BaseException)]}
        for member_name, member in public_members(thing):
            found[f"{name}.{member_name}"] = describe_call(member) if inspect.isroutine(member) else {}
        if dataclasses.is_dataclass(thing):
            found |= {f"{name}.{field.name}": {} for field in dataclasses.fields(thing)}
    return found


def flags():
    return {
        name: {"default": repr(option.field.default), "choices": list(option.choices), "list": option.is_list}
        for name, option in OPTIONS.items()
    }


def own_flags(command):
    """Those that the command's help lists, and that are no options of a run."""
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    if not text.getvalue().startswith(f"usage: async-rlhf {command}"):  # It has listed all commands instead.
        return set()
    return set(re.findall(r"(?m)(?:^ +|\[)--([\w.-]+)", text.getvalue())) - {*OPTIONS, *ALIASES, "help"}


def is_shown(name, docs):
    owner, _, member = name.partition(".")
    if member in PROTOCOLS:  # Users make a `Trainer`, but are only handed a `Reply`.
        return f"{owner}(" in docs
    if owner == "Config" and member:  # Its many derived values have the names of common words and of options.
        return bool(re.search(rf"[Cc]onfig\.{member}\(", docs))
    return bool(re.search(rf"[`.]{member}\b|\b{member}=" if member else rf"\b{owner}\b", docs))


def released_surface():
    docs = "\n".join(path.read_text("utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))))
    scripts = {*re.findall(r"scripts/[\w/-]+\.(?:py|sh)", docs)}
    scripts |= {module.replace(".", "/") + ".py" for module in re.findall(r"-m (scripts(?:\.\w+)+)", docs)}
    shown = {name: shape for name, shape in names().items() if is_shown(name, docs)}
    return {
        "names": {name: {} if name.endswith("__aexit__") else shape for name, shape in shown.items()},
        "flags": flags(),
        "aliases": sorted(ALIASES),
        "commands": {name: sorted(flag for flag in own_flags(name) if f"--{flag}" in docs) for name in cli.COMMANDS},
        "recipes": sorted(path.stem for path in ROOT.glob("async_rlhf/recipes/*.yaml") if path.stem in docs),
        "routes": sorted({*re.findall(r"`((?:GET|POST|DELETE) /[\w/]+)", docs)}),
        "scripts": sorted(name for name in scripts if (ROOT / name).is_file()),
    }


if __name__ == "__main__":
    lines = [
        f' "{part}": {{\n' + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items()) + "\n }"
        if isinstance(entries, dict)
        else f' "{part}": {json.dumps(entries)}'
        for part, entries in released_surface().items()
    ]
    (HERE / f"surface-{sys.argv[1]}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
