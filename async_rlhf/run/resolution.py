"""From the options that the user has asked for to those that the run uses. Blocking.

An option that the user has left out is filled in from these, in this order:

1. the checkpoint of a run that resumes, and the run's inputs, such as a `loss` function: `check_quickly`
2. the models, which have their own folders and template: `with_starting_models`, and the kind's `open_inputs`
3. the rows, to which the length of a sample may be fitted: `resolve_options`
4. the GPUs, to which the token budget is fitted: `plan.with_fitting_budget`
"""

from dataclasses import dataclass
from typing import Any

from async_rlhf.checkpoints.defaults import as_it_began, began_with, decided
from async_rlhf.checkpoints.store import CheckpointStore
from async_rlhf.config import Config
from async_rlhf.errors import OptionsError
from async_rlhf.inputs.base import Inputs, fits_length
from async_rlhf.inputs.given import UserInputs, with_plugin
from async_rlhf.run.folder.claim import check_folders
from async_rlhf.run.folder.contents import RunFolder
from async_rlhf.run.parts import RunParts
from async_rlhf.run.starting_models import with_models_of
from async_rlhf.tracking import check_dashboards


@dataclass(frozen=True)
class RunOptions:
    """A run's options, with everything filled in."""

    used: Config
    recorded: Config  # for run.yaml, which may be used again with other rows: models as named, and no fitted length
    decided: dict[str, Any]  # for checkpoints: the values that the run has chosen, which a resume keeps


def check_quickly(kind: RunParts[Any], config: Config, given: UserInputs) -> tuple[Config, UserInputs]:
    """Makes the checks that take no time, so that a slip is reported at once. Returns what `derive_and_check` does."""
    config, given = derive_and_check(kind, as_resumed(config), given)
    check_dashboards(config)
    kind.check_files(config, given, None)
    check_folders(config)
    return config, given


def derive_and_check(kind: RunParts[Any], config: Config, given: UserInputs) -> tuple[Config, UserInputs]:
    """Gives the options with those that follow from the inputs, and the inputs with the functions of --algo.plugin.

    From here on the options alone decide the run's roles. A run that lacks a part is refused. No other file is read.
    """
    given = with_plugin(config, given)
    if derived := kind.derive_options(config, given):
        config = config.updated(derived)
    kind.check_inputs(config, given)
    if config.ckpt.adapter_only and not config.uses_lora:  # known only now, since a pool's policy may bring the rank
        raise OptionsError("--ckpt.adapter_only needs an adapter. Set --ds.lora.rank, or leave it out.")
    return config, given


def resolve_options(asked: Config, checked: Config, inputs: Inputs) -> RunOptions:
    """The final options. `asked` are the user's, and `checked` what `check_quickly` has made of them."""
    used = inputs.config.updated({"data.max_len": inputs.max_len}) if fits_length(inputs.config) else inputs.config
    return RunOptions(used, with_models_of(inputs.config, checked), decided(asked, used, _earlier_values(asked)))


def as_resumed(config: Config) -> Config:
    """The options with what a run that resumes began with, where they leave it open."""
    return as_it_began(config, _earlier_values(config))


def _earlier_values(config: Config) -> dict[str, Any]:
    """What a run that resumes began with, for the options that it was not given."""
    checkpoint = CheckpointStore(config).latest(quiet=True) if config.ckpt.load_enable else None
    return began_with(checkpoint, config, RunFolder(config.ckpt.output_dir).options()) if checkpoint else {}
