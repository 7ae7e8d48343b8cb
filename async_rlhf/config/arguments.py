"""The help texts of the training commands."""

import textwrap
from typing import Any, get_args

from async_rlhf.options.base import Support
from async_rlhf.options.offline import command_of, spelt_for
from async_rlhf.options.tree import OPTIONS, Option, Options, bare

WIDTH = 110
_USAGE = "usage: async-rlhf {} [--recipe NAME] [--config FILE] [--dry-run] [--SECTION.OPTION VALUE ...]"
_PURPOSES = {
    "sft": "Fine-tune a language model on responses, chats or plain text.",
    "rm": "Train a reward model on pairs of a chosen and a rejected response.",
    "dpo": "Fine-tune a language model on pairs of a chosen and a rejected response, with DPO.",
}
_OFFLINE_EXAMPLE = (
    "  async-rlhf {} --model.model_name_or_path MODEL --data.dataset rows.jsonl --ckpt.output_dir runs/first"
)
_RL_INTRODUCTION = """\
Fine-tune a language model with PPO or the GRPO family. A run needs a model, prompts and a reward:

  async-rlhf train --actor.model_name_or_path distilbert/distilgpt2 \\
      --data.prompt_dataset prompts.jsonl --reward.remote_url reward.py --ckpt.output_dir runs/first"""
_GENERAL = """\
  --recipe NAME   Start from a shipped recipe; `async-rlhf recipes` lists them. Flags override it.
  --config FILE   Read options from YAML with the same sections. Flags override it.
  --dry-run       Check the options and print the plan, without Ray, downloads or a GPU.
  --help          Show this text.

Options have OpenRLHF's names. --SWITCH=false turns a switch off, and the value null unsets an option."""


def help_text(algorithm: str = "rl") -> str:
    introduction = (
        [_RL_INTRODUCTION] if algorithm == "rl" else [_PURPOSES[algorithm], _OFFLINE_EXAMPLE.format(algorithm)]
    )
    parts = [_USAGE.format(command_of(algorithm)), *introduction, _GENERAL]
    for section, (summary, options) in sections().items():
        if entries := [_entry(option, algorithm) for option in options if algorithm in option.scope]:
            parts.append("\n".join([f"{section}: {summary}", *entries]))
    own = {spelt_for(algorithm, name): option for name, option in OPTIONS.items() if algorithm in option.scope}
    for support, title in (
        (Support.WITHOUT_EFFECT, "Accepted for OpenRLHF's scripts, and without effect:"),
        (Support.NOT_BUILT, "Not built yet, and refused:"),
    ):
        flags = ", ".join(f"--{name}" for name, option in own.items() if option.support is support)
        parts.append(f"{title}\n{_wrap(flags, 2)}")
    return "\n\n".join(parts) + "\n"


def sections() -> dict[str, tuple[str, list[Option]]]:
    """The summary of each section, and those of its options that have an effect."""
    return {
        name: (
            bare(field.annotation).__doc__,
            [option for option in OPTIONS.values() if option.name.startswith(f"{name}.") and option.has_effect],
        )
        for name, field in Options.model_fields.items()
        if name not in OPTIONS
    } | {"environments": ("A list, which is easiest to write in a YAML file.", [OPTIONS["environments"]])}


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


def _entry(option: Option, algorithm: str) -> str:
    default = default_text(option, algorithm)
    note = " Required." if option.field.is_required() else f" Default: {default}" if default else ""
    usage = f"  --{spelt_for(algorithm, option.name)} {placeholder(option)}".rstrip()
    return f"{usage}\n{_wrap(option.doc + note, 8)}"


def _wrap(text: str, indent: int) -> str:
    margin = " " * indent
    return textwrap.fill(text, WIDTH, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False)
