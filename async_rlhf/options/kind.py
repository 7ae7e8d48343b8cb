"""What differs between kinds of run. Shared code reads it from `config.kind`, and never asks which it is."""

from collections.abc import Iterator, Mapping
from typing import Any

from async_rlhf.options.base import is_on
from async_rlhf.options.learning import Estimator
from async_rlhf.options.losses import ASYNC_LOSS, unless_chosen
from async_rlhf.options.sections import Sections


class Kind:
    """A kind of run. This class is RL on the run's own rollouts, and each other kind overrides what differs."""

    name = "rollouts"  # a key in placement/plan/text.py; a subclass keeps it unless it adds plan lines there
    switch = ""  # the option that asks for it, such as "live.enable"
    ends_with_its_rows = True  # or else only --train.max_steps gives it a length
    left_open: tuple[str, ...] = ()  # further options whose default is worked out from the data as the run starts
    logged_samples = 8  # in each step, unless --logger.samples_per_step is given
    holds_users_text = False  # which they may have erased, so no stored message may quote it
    cpu_token_budget = 1024  # samples need this many to share their prompts; more are no faster on a CPU
    counted_engines = "rollout"  # the role that --vllm.num_engines counts
    reserved_names: tuple[str, ...] = ()  # further files that it writes; one that `RunFolder` does not know is refused
    own_inputs: tuple[str, ...] = ()  # files in the run's folder from which it can start again without a checkpoint
    spare_column = "not shown; rewards get it"  # what `preview` prints beside a column that the model is not shown
    explores = True  # its steps show fresh replies of the policy, so a collapse or a lack of entropy shows there too
    replays_routing = True  # its samples come from the engines with the experts that they took
    if_diverged = "Check the scale of the rewards, or lower"  # the learning rate's flag follows

    def __init__(self, options: Sections) -> None:
        self.options = options

    @staticmethod
    def is_asked_for(value: Any) -> bool:
        """Whether this value of its `switch` asks for it. The value may not be validated yet."""
        return str(value).lower() not in ("none", "", "0", "false", "no", "off", "f", "n")

    @staticmethod
    def defaults(given: Mapping[str, Any]) -> dict[str, Any]:
        """Its defaults that differ from the options' own. `given` are the user's values, not yet validated."""
        runs_ahead = is_on(given.get("train.async_enable")) and str(given.get("train.max_staleness")) != "0"
        return unless_chosen(ASYNC_LOSS, given) if runs_ahead else {}

    # Steps

    @property
    def row(self) -> str:
        """What messages call one of its rows."""
        return "prompt"

    @property
    def rows_per_step(self) -> int:
        return self.options.rollout.batch_size

    @property
    def samples_per_row(self) -> int:
        return self.options.rollout.n_samples_per_prompt

    @property
    def samples_per_step(self) -> int:
        return self.rows_per_step * self.samples_per_row

    @property
    def update_size(self) -> int:
        """The most samples in an update."""
        return self.options.train.batch_size

    @property
    def splits_steps(self) -> bool:
        """Whether a step may have more samples than one update takes."""
        return self.samples_per_step > self.update_size

    @property
    def epochs(self) -> int:
        """Passes over the data."""
        return self.options.train.num_episodes

    @property
    def passes(self) -> int:
        """Passes over each step's samples."""
        return self.options.train.max_epochs

    # Learning

    @property
    def estimator(self) -> Estimator | None:
        """How rewards become advantages, or None where there are no rewards."""
        return self.options.algo.advantage.estimator

    @property
    def kl_coef(self) -> float:
        """The first weight of the KL penalty."""
        return self.options.algo.kl.init_coef

    @property
    def staleness(self) -> int:
        """How many steps old the weights of a rollout or a rating may be. The user sets it."""
        train = self.options.train
        if not train.async_enable:
            return 0
        return train.async_queue_size if train.max_staleness is None else train.max_staleness

    @property
    def off_policy(self) -> bool:
        """Whether samples may come from earlier weights."""
        return self.staleness > 0

    @property
    def lookahead(self) -> int:
        """How many steps rollouts may run ahead of training."""
        return self.staleness

    # Engines

    @property
    def engine_roles(self) -> tuple[str, ...]:
        """The engines that it needs if its algorithm generates."""
        return ("rollout",)

    @property
    def engines_run_ahead(self) -> bool:
        """Whether rollouts overlap with training, so that even --train.colocate_all keeps their engines apart."""
        return self.options.train.async_enable

    def engines_beside_actor(self, colocated: bool) -> tuple[str, ...]:
        """The engines that share the actor's devices. `colocated` says whether all the models do."""
        return ("rollout",) if colocated and not self.engines_run_ahead else ()

    # Checks

    def conflicts(self) -> Iterator[str]:
        """A message for each combination of options that cannot work in this kind of run."""
        train = self.options.train
        if train.max_staleness and not train.async_enable:
            yield "--train.max_staleness needs --train.async_enable."
        if self.estimator == "running":
            yield "--algo.advantage.estimator running needs --live.enable. flash_reinforce is the nearest without it."

    def lack_of_groups(self, estimator: str) -> str:
        """The message for an estimator that compares responses, when each prompt has only one."""
        return (
            f"--algo.advantage.estimator {estimator} compares the responses to a prompt, so with one response "
            "every advantage is 0. Set --rollout.n_samples_per_prompt to 2 or more."
        )

    def unused(self) -> Iterator[tuple[tuple[str, ...], str]]:
        """The starts of the names of options that have no effect, with the reason."""
        yield ("live.",), "--live.enable is off."

    def check_without_server(self) -> None:
        """Raise an OptionsError if it cannot be run by a command that serves nobody."""
