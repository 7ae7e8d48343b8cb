"""Write docs/reference/options.md from the options' own declarations. Run it after changing an option."""

from pathlib import Path

from async_rlhf.cli.help import default_text, placeholder, section_summary, sections
from async_rlhf.options.base import Support
from async_rlhf.options.commands import DEFAULTS, OFFLINE
from async_rlhf.options.tree import OPTIONS, Option

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "options.md"

INTRODUCTION = """\
# Options

<!-- Written by scripts/generate_options_page.py. Edit the options in async_rlhf/config, then run it. -->

Every option has one dotted name, which is the same as a flag, in YAML and in Python. The names are
[OpenRLHF's](../guides/openrlhf.md). These three give the same options:

```sh
async-rlhf train --actor.model_name_or_path distilbert/distilgpt2 --actor.adam.lr 5e-5 --data.no_shuffle
```

```yaml
actor:
  model_name_or_path: distilbert/distilgpt2
  adam: {lr: 5e-5}
data.no_shuffle: true
```

```python
from async_rlhf import Config

config = Config(
    actor={"model_name_or_path": "distilbert/distilgpt2", "adam": {"lr": 5e-5}},
    data={"no_shuffle": True},
)
```

| To | Write |
|---|---|
| read a YAML file, such as a printed recipe | `--config FILE`. Flags override it, and so does a later file. |
| check the options and see the plan, without Ray, downloads or a GPU | `--dry-run` |
| turn off a switch that a file turned on | `--data.no_shuffle=false` |
| unset an option that a file set | `--reward.remote_url null` |
| repeat a run | `--config OUTPUT_DIR/run.yaml --ckpt.output_dir ELSEWHERE` |
| read flags or a file in Python | `Config.from_args([...])`, `Config.from_file(path)` |
| change a `Config`, which is frozen | `config.updated({"train.seed": 1})` |

Relative paths start from the working directory, also in a file. A file is UTF-8 or UTF-16, of at most 256 KiB.
`run.yaml` holds no W&B key, and has `***` in place of a URL's credentials and query. Give those again as flags.
A URL's path is saved as written, and [`${NAME}`](../guides/rewards.md#servers) by its name alone.

`async-rlhf sft --help` and its kin list the options of \
[SFT, reward models and DPO](../guides/offline.md), in their own spelling.

## Batch sizes

| Option | Counts | Changes what is learned |
|---|---|---|
| `--rollout.batch_size` | prompts in a step | yes |
| `--rollout.n_samples_per_prompt` | responses to each prompt; a prompt with one response is a sample | yes |
| `--train.batch_size` | samples in an update, over all devices | yes |
| `--train.max_tokens_per_gpu` | tokens in one pass on one device | no, only memory and speed |

So 8 prompts with 4 responses each and `--train.batch_size 16` are 32 samples and 2 updates a step.
Nothing has to divide evenly: a short last step is trained, and a step's samples are shared evenly among its updates.

## The plan

A run starts by printing its plan: the batch sizes in words, the devices of each role, the options that have no effect
on it, and warnings. It estimates memory from each model's `config.json`, for samples that fill `--data.max_len`.
If that is more than a device has, it proposes options and gives the estimate with them. \
[Memory](../guides/memory.md) says how
close the estimate is."""

BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def table(header: tuple[str, ...], rows: list[str]) -> str:
    return "\n".join([row(*header), "|" + "---|" * len(header), *rows])


def takes(option: Option) -> str:
    if option.choices:
        return ", ".join(f"`{choice}`" for choice in option.choices)
    kinds = {"": "switch", "N": "integer", "X": "number", "X X": "two numbers", "TEXT": "text"}
    limits = [(word, getattr(each, key, None)) for key, word in BOUNDS.items() for each in option.field.metadata]
    bounds = [f"{word} {limit:,}" for word, limit in limits if limit is not None]
    return ", ".join([kinds.get(placeholder(option), f"`{placeholder(option)}`"), *bounds])


def default(option: Option) -> str:
    text = default_text(option)
    return text if option.field.is_required() or not text else f"`{text}`"


def meaning(option: Option) -> str:
    only = "" if "rl" in option.scope else f" For {' and '.join(option.scope)}."
    others = [
        f"`{default_text(option, name)}` in {name}"
        for name in OFFLINE
        if option.name in DEFAULTS[name] and default_text(option, name)
    ]
    return option.doc + only + (f" Default: {', '.join(others)}." if others else "")


def render() -> str:
    parts = [INTRODUCTION]
    for name, options in sections(list(OPTIONS.values())).items():
        rows = [row(f"`--{option.name}`", takes(option), default(option), meaning(option)) for option in options]
        parts += [f"## {name}", section_summary(name), table(("Option", "Takes", "Default", "Meaning"), rows)]
    for support, summary, column in (
        (Support.WITHOUT_EFFECT, "These are accepted for OpenRLHF's scripts. The plan names those given.", "Why"),
        (Support.NOT_BUILT, "These are refused when they are switched on.", "Feature"),
    ):
        rows = [row(f"`--{name}`", option.doc) for name, option in OPTIONS.items() if option.support is support]
        parts += [f"## {support.capitalize()}", summary, table(("Option", column), rows)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
