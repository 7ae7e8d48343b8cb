"""What a Python caller passes beside the options, and how the two combine into a run's environments and algorithm."""

import contextlib
from collections.abc import AsyncIterable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from async_rlhf.algorithms import UserFunctions, algorithm_of
from async_rlhf.algorithms.plugin import load_plugin, try_advantage
from async_rlhf.algorithms.schedules import learning_rate_factor, planned_updates
from async_rlhf.config import Config
from async_rlhf.config.checks import GROUP_ESTIMATORS, no_groups_in_live_traffic
from async_rlhf.config.environments import NO_PROMPTS, NO_REWARDS, check_mix
from async_rlhf.config.root import listed_environments, refuse_shared_prompts
from async_rlhf.environments.agents import Agent
from async_rlhf.environments.environment import Environment
from async_rlhf.environments.rewards import GroupRewardFunction, RewardFunction
from async_rlhf.environments.rewards.checks import check_callable
from async_rlhf.errors import AsyncRLHFError, OptionsError
from async_rlhf.options.live import GATE_STEPS
from async_rlhf.run.examples import check_offline_inputs


@dataclass(frozen=True)
class UserInputs:
    prompts: Iterable[Any] | AsyncIterable[Any] | None = None
    eval_prompts: Iterable[Any] | None = None
    reward: RewardFunction | None = None
    agent: Agent | None = None
    group_reward: GroupRewardFunction | None = None
    environments: Sequence[Environment] | None = None
    functions: UserFunctions = UserFunctions()  # noqa: RUF009
    trains: bool = True  # an evaluation alone needs no prompts to train on


@dataclass(frozen=True)
class EnvironmentSpec:
    """One environment, described as if it were a whole run. A run that lists none has one, whose name is empty."""

    name: str
    weight: float
    config: Config
    given: UserInputs

    @property
    def has_reward_without_model(self) -> bool:
        config, given = self.config, self.given
        functions = given.reward, given.group_reward, given.agent
        named = config.train.agent_func_path or config.reward.remote_url or config.reward.checker
        return bool(named) or any(function is not None for function in functions)

    @property
    def has_reward(self) -> bool:
        return self.has_reward_without_model or self.config.has_reward_model

    @property
    def has_prompts(self) -> bool:
        return self.given.prompts is not None or bool(self.config.data.prompt_dataset)

    @property
    def has_eval_prompts(self) -> bool:
        return self.given.eval_prompts is not None or bool(self.config.eval.dataset)

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except AsyncRLHFError as error:
            if self.name:
                error.args = (f"In the environment {self.name!r}: {error}",)
            raise


def environments_of(config: Config, given: UserInputs) -> list[EnvironmentSpec]:
    if given.environments is None and not config.environments:
        return [EnvironmentSpec("", 1.0, config, given)]
    if given.prompts is not None or given.eval_prompts is not None:
        raise OptionsError("With environments, prompts= and eval_prompts= belong to an Environment, not to the run.")
    if given.environments is None:
        return [
            EnvironmentSpec(name, weight, own, UserInputs(trains=given.trains) if has_rewards else given)
            for name, weight, own, has_rewards in listed_environments(config)
        ]
    listed = given.environments
    if not (isinstance(listed, Sequence) and listed and all(isinstance(each, Environment) for each in listed)):
        raise OptionsError("environments= must be a list of one or more Environment objects.")
    refuse_shared_prompts(config)
    check_mix([each.name for each in listed], [each.weight for each in listed])
    return [_from_python(config, given, each) for each in listed]


def _from_python(config: Config, given: UserInputs, environment: Environment) -> EnvironmentSpec:
    own = UserInputs(reward=environment.reward, agent=environment.agent, group_reward=environment.group_reward)
    if own != UserInputs():
        sources = {"function": own.reward, "group": own.group_reward, "agent": own.agent}
        weights = {name: weight for name, weight in config.reward.weights.items() if sources.get(name) is not None}
        config, given = config.updated(NO_REWARDS | {"reward.weights": weights}), own
    given = replace(given, prompts=environment.prompts, eval_prompts=environment.eval_prompts)
    return EnvironmentSpec(environment.name, environment.weight, config.updated(NO_PROMPTS), given)


def settle(config: Config, given: UserInputs) -> tuple[Config, UserInputs]:
    """Write into the options what the user's functions imply, so that the options alone decide the run's roles.

    Then refuse a run that lacks a part. This runs --algo.plugin, and reads no other file. Blocking.
    """
    if config.offline:
        others = {name: getattr(given, name) for name in ("reward", "agent", "group_reward", "environments")}
        check_offline_inputs(config, given.prompts, given.eval_prompts, others | given.functions.given())
        return config, given
    functions = _user_functions(config, given.functions)
    changes: dict[str, Any] = {}
    if functions.advantage is not None:
        group_size = config.rollout.batch_size if config.live.enable else config.rollout.n_samples_per_prompt
        try_advantage(functions.advantage, group_size)
        changes["algo.advantage.estimator"] = "custom"
    if functions.loss is not None:
        changes["actor.policy_loss_type"] = "custom"
    environments = environments_of(config, given)
    if config.live.enable:
        changes |= _live_options(config, environments, changes.get("algo.advantage.estimator"))
    elif not any(environment.has_reward for environment in environments if environment.weight):
        changes |= algorithm_of(config).without_reward() or {}
    _check_complete(config, environments)
    if functions.advantage is not None and changes["algo.advantage.estimator"] != "custom":
        raise OptionsError("An advantage function works on rewards, and this run has none. Add a reward, or remove it.")
    config = config.updated(changes) if changes else config
    if isinstance(given.prompts, AsyncIterable) or config.live.enable:
        for role in algorithm_of(config).trained_roles:
            learning_rate_factor(getattr(config, role), 0, planned_updates(config, None))  # raises if it needs a length
    return config, replace(given, functions=functions)


def _live_options(config: Config, environments: Sequence[EnvironmentSpec], estimator: str | None) -> dict[str, Any]:
    """Whether a live run also samples for itself: to evaluate, or to train on prompts of its own."""
    changes: dict[str, Any] = {}
    if any(each.has_eval_prompts for each in environments) and config.eval.steps is None:
        changes["eval.steps"] = min(GATE_STEPS, config.staleness + 1)
    if any(each.weight and each.has_prompts for each in environments):
        as_many = max(config.rollout.batch_size // config.rollout.n_samples_per_prompt, 1)
        changes["live.prompts_per_step"] = config.live.prompts_per_step or as_many
    elif config.live.prompts_per_step:
        raise OptionsError("--live.prompts_per_step is set, but there are no prompts. Give --data.prompt_dataset.")
    elif (estimator := estimator or config.algo.advantage.estimator) in GROUP_ESTIMATORS:
        raise OptionsError(no_groups_in_live_traffic(estimator))
    return changes


def _user_functions(config: Config, given: UserFunctions) -> UserFunctions:
    from_file = load_plugin(config.algo.plugin).given() if config.algo.plugin else {}
    if twice := sorted(from_file.keys() & given.given()):
        raise OptionsError(f"Both {twice[0]}= and --algo.plugin define {twice[0]}. Keep one of them.")
    functions = UserFunctions(**from_file, **given.given())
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
    return functions


def _check_complete(config: Config, environments: Sequence[EnvironmentSpec]) -> None:
    for environment in environments:
        with environment.named_in_errors():
            _check_environment(environment)
    weighted = {name for environment in environments for name in environment.config.reward.weights}
    if unused := sorted(config.reward.weights.keys() - weighted):
        raise OptionsError(
            f"--reward.weights names {unused[0]!r}, and no environment takes that weight. Correct the name or remove "
            "it. An entry in YAML with rewards of its own takes their weights in its own reward section."
        )
    if config.eval.interval > 0 and not any(environment.has_eval_prompts for environment in environments):
        source = "an environment eval_prompts" if environments[0].name else "--eval.dataset"
        raise OptionsError(f"--eval.steps is set, but there is nothing to evaluate on. Give {source}.")


def _check_environment(environment: EnvironmentSpec) -> None:
    config, given = environment.config, environment.given
    if config.live.enable and not (environment.name or environment.has_prompts):
        return  # feedback takes the place of prompts and rewards
    if given.trains and environment.weight and not environment.has_prompts:
        remedy = "it prompts" if environment.name else "--data.prompt_dataset, or prompts= in Python"
        raise OptionsError(f"There are no prompts. Give {remedy}.")
    if not environment.has_reward and algorithm_of(config).without_reward() is None:
        raise OptionsError(
            "There is no reward. Give --reward.model_name_or_path, --reward.remote_url, --reward.checker or "
            "--train.agent_func_path, or reward= in Python."
        )
    if config.algo.dynamic_filtering_enable and environment.weight and not environment.has_reward_without_model:
        raise OptionsError(
            "--algo.dynamic_filtering_enable needs scores from --reward.remote_url, --reward.checker, an agent "
            "or reward=. A reward model scores a prompt only after it has been let through."
        )
