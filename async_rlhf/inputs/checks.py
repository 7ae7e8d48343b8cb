"""Checks that a run which samples has all its parts: prompts, rewards, and the functions that its options name."""

from collections.abc import Sequence

from async_rlhf.algorithms import UserFunctions, algorithm_of
from async_rlhf.algorithms.plugin import try_advantage
from async_rlhf.algorithms.schedules import learning_rate_factor, planned_updates
from async_rlhf.config import Config
from async_rlhf.environments.rewards.checks import check_callable
from async_rlhf.environments.spec import EnvironmentSpec
from async_rlhf.errors import OptionsError


def check_functions(config: Config, functions: UserFunctions, group_size: int) -> None:
    """Checks the user's `advantage` and `loss`. The first is tried on a group of rewards of that size."""
    for name, argument, flag, chosen in (
        ("advantage", "group's rewards", "algo.advantage.estimator", config.algo.advantage.estimator),
        ("loss", "argument, actions", "actor.policy_loss_type", config.actor.policy_loss_type),
    ):
        if (function := getattr(functions, name)) is not None:
            check_callable(function, name, argument)
        elif chosen == "custom":
            raise OptionsError(
                f"--{flag} is custom, but there is no {name} function. Give --algo.plugin, or {name}= in Python."
            )
    if functions.advantage is not None:
        try_advantage(functions.advantage, group_size)
        if config.algo.advantage.estimator != "custom":
            raise OptionsError(
                "An advantage function works on rewards, and this run has none. Add a reward, or remove it."
            )


def check_environment(spec: EnvironmentSpec, *, trains: bool) -> None:
    """Refuses an environment without the prompts or the rewards that it needs."""
    config = spec.config
    with spec.named_in_errors():
        if trains and spec.weight and not spec.has_prompts:
            remedy = "it prompts" if spec.name else "--data.prompt_dataset, or prompts= in Python"
            raise OptionsError(f"There are no prompts. Give {remedy}.")
        if not spec.has_reward and algorithm_of(config).without_reward() is None:
            raise OptionsError(
                "There is no reward. Give --reward.model_name_or_path, --reward.remote_url, --reward.checker or "
                "--train.agent_func_path, or reward= in Python."
            )
        if config.algo.dynamic_filtering_enable and spec.weight and not spec.has_reward_without_model:
            raise OptionsError(
                "--algo.dynamic_filtering_enable needs scores from --reward.remote_url, --reward.checker, an agent "
                "or reward=. A reward model scores a prompt only after it has been let through."
            )


def check_options_apply(config: Config, specs: Sequence[EnvironmentSpec]) -> None:
    """Refuses a reward's weight, or evaluations, that no environment has a use for."""
    weighted = {name for spec in specs for name in spec.config.reward.weights}
    if unused := sorted(config.reward.weights.keys() - weighted):
        raise OptionsError(
            f"--reward.weights names {unused[0]!r}, and no environment takes that weight. Correct the name or remove "
            "it. An entry in YAML with rewards of its own takes their weights in its own reward section."
        )
    if config.eval.interval > 0 and not any(spec.has_eval_prompts for spec in specs):
        remedy = "an environment eval_prompts" if specs[0].name else "--eval.dataset"
        raise OptionsError(f"--eval.steps is set, but there is nothing to evaluate on. Give {remedy}.")


def check_schedules_without_length(config: Config) -> None:
    """For a run whose number of rows is not known: refuses a learning rate's schedule that needs the run's length."""
    for role in algorithm_of(config).trained_roles:
        learning_rate_factor(getattr(config, role), 0, planned_updates(config, None))
