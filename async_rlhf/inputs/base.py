"""What the inputs of all kinds of run share: the models' tokenizer and limits, and a feed of rows."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from async_rlhf.config import Config
from async_rlhf.data import PromptFeed
from async_rlhf.data.lengths import ModelLimits
from async_rlhf.options.tree import OPTIONS
from async_rlhf.placement import plan
from async_rlhf.placement.machine import Machine
from async_rlhf.serving.prompter import Prompter
from async_rlhf.tasks import IMPORTING
from async_rlhf.text.trained_template import Template, read_template, with_template

if TYPE_CHECKING:
    from async_rlhf.models.io.checks import ModelFacts

LONGEST_UNASKED = 131_072  # tokens in a sample of a model that states no context

OnAbsent = Callable[[str], object] | None  # gets a message about each missing file, which is otherwise an error
FindMachine = Callable[[], Awaitable[Machine]]  # starts the cluster, so it is called only if the memory matters


@dataclass(frozen=True)
class Inputs:
    """A run's inputs, checked and open. Each kind of run has a subclass."""

    config: Config  # with the model's template
    max_len: int  # tokens in a prompt and its response
    prompter: Prompter  # for `generate` and the endpoint
    feed: PromptFeed
    template: Template  # how the prompts are written, for exports and checkpoints

    def configs(self) -> dict[str, Config]:
        """The options that rows are read with: the run's under an empty name, and each environment's under its own."""
        return {"": self.config}


def read_models(config: Config, *, weights: bool = True) -> tuple[Config, "ModelFacts"]:
    """Checks the run's models, and gives the options with the template that the actor was trained with. Blocking."""
    with IMPORTING:
        from async_rlhf.models.io.checks import check_models

        # A length that is fitted to the context is worth no warning.
        facts = check_models(config.updated({"data.max_len": 2}) if fits_length(config) else config, weights=weights)
        return with_template(config, read_template(config.actor.model_name_or_path)), facts


def open_prompter(config: Config, facts: "ModelFacts", machine: Machine | None = None) -> Prompter:
    """A prompter for the longest sample that the options, the models and the machine's memory allow. Blocking."""
    context, memory = facts.context_length, None
    max_len = min(config.data.max_len, context or config.data.max_len)
    if fits_length(config):
        max_len = context or LONGEST_UNASKED
        if machine and (most := plan.longest_in_memory(config, machine, max_len)) < max_len:
            max_len = memory = most
    with IMPORTING:
        return Prompter(config, facts.tokenizer, max_len, limits=ModelLimits(context, facts.vocabulary_size, memory))


def fits_length(config: Config) -> bool:
    """Whether --data.max_len is left for the run to fit to its rows."""
    return OPTIONS["data.max_len"].is_left_open(config)
