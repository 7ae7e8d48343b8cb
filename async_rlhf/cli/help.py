"""The texts that `--help` prints."""

import textwrap
from typing import Any, get_args

from async_rlhf.cli.commands import COMMANDS, Command
from async_rlhf.errors import OptionsError
from async_rlhf.options.base import Support
from async_rlhf.options.commands import spelt_for
from async_rlhf.options.tree import OPTIONS, Option, Options, bare

WIDTH = 110
_COLUMN = 36  # where an option's help starts
_UNUSED = {
    Support.WITHOUT_EFFECT: "Accepted for OpenRLHF's scripts, and without effect:",
    Support.NOT_BUILT: "Not built yet, and refused:",
}


def overview() -> str:
    """The list of commands."""
    lines = [f"  {name:10}{command.summary}" for name, command in COMMANDS.items()]
    closing = "`async-rlhf COMMAND --help` explains one. For a first run: async-rlhf train --recipe sentiment"
    return "\n".join(["usage: async-rlhf COMMAND [ARGUMENTS]", "       async-rlhf --version", "", *lines, "", closing])


def help_text(name: str, topic: str = "") -> str:
    """A command's short help. With a topic, which is a section's name or `all`, it is the options in that."""
    command = COMMANDS[name]
    present = sections(command.options)
    if not (topic and present):
        return _short_help(name, list(present))
    if topic not in (*present, "all"):
        raise OptionsError(f"{name} has no section {topic!r}. Its sections are: {', '.join(present)}.")
    parts = [
        "\n".join([f"{section}: {section_summary(section)}", *(_option_entry(option, command) for option in options)])
        for section, options in present.items()
        if topic in (section, "all")
    ]
    for support, title in _UNUSED.items() if topic == "all" else ():
        if flags := [_flag(option, command) for option in command.options if option.support is support]:
            parts.append(f"{title}\n{_wrap(', '.join(flags), 2)}")
    return "\n\n".join([_short_help(name, []), *parts] if topic == "all" else parts)


def _short_help(name: str, topics: list[str]) -> str:
    command = COMMANDS[name]
    entries = [_entry(usage, text) for usage, text in command.flags.items()]
    entries += [_option_entry(OPTIONS[each], command) for each in command.common.split()]
    more = f"For more options, add a section's name after --help, or `all`. The sections are: {', '.join(topics)}."
    parts = [
        f"usage: async-rlhf {name} {command.arguments}",
        _wrap(command.description, 0),
        f"  async-rlhf {name} {command.example}",
        "\n".join(entries),
        _wrap(more, 0) if topics else "",
    ]
    return "\n\n".join(filter(None, parts))


def sections(options: list[Option]) -> dict[str, list[Option]]:
    """Those of the options that have an effect, by section."""
    found = {
        section: [option for option in options if option.name.partition(".")[0] == section and option.has_effect]
        for section in Options.model_fields
    }
    return {section: members for section, members in found.items() if members}


def section_summary(section: str) -> str:
    if section in OPTIONS:
        return "A list, which is easiest to write in a YAML file."
    return bare(Options.model_fields[section].annotation).__doc__


def placeholder(option: Option) -> str:
    """What follows the flag."""
    if option.choices:
        return "|".join(option.choices)
    if option.name == "reward.weights":
        return "NAME=X ..."
    if option.is_json:
        return "JSON"
    if option.is_list:
        return "NAME ..." if get_args(option.type)[0] is str else "X X"
    return {bool: "", int: "N", float: "X"}.get(option.type, "TEXT")


def default_text(option: Option, algorithm: str = "rl") -> str:
    """The default as it would be typed. Empty where the option is unset or off."""

    def typed(value: Any) -> str:
        if isinstance(value, tuple):
            return " ".join(map(typed, value))
        return f"{value:g}" if isinstance(value, float) else str(value).replace("\n", "\\n")

    default = option.default(algorithm)
    if option.field.is_required():
        return "required"
    left_open = option.name == "ckpt.save_steps" or (option.name == "data.max_len" and algorithm != "rl")
    if default is None or default is False or default == {} or left_open:
        return ""
    return "true" if default is True else typed(default)


def _flag(option: Option, command: Command) -> str:
    return f"--{spelt_for(command.algorithm, option.name)}"


def _option_entry(option: Option, command: Command) -> str:
    default = default_text(option, command.algorithm)
    note = " Required." if option.field.is_required() else f" Default:\N{NO-BREAK SPACE}{default}" if default else ""
    return _entry(f"{_flag(option, command)} {placeholder(option)}", option.doc + note)


def _entry(usage: str, text: str) -> str:
    start, lines = f"  {usage.rstrip()}  ", _wrap(text, _COLUMN)
    return f"{start.rstrip()}\n{lines}" if len(start) > _COLUMN else start + lines[len(start) :]


def _wrap(text: str, indent: int) -> str:
    margin = " " * indent
    lines = textwrap.fill(text, WIDTH, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False)
    return lines.replace("\N{NO-BREAK SPACE}", " ")
