"""How the inputs of a live run differ from other prompts and rewards: ratings can replace both."""

from collections.abc import Mapping
from typing import Any

from async_rlhf.config import Config
from async_rlhf.errors import OptionsError
from async_rlhf.inputs import checks
from async_rlhf.inputs.given import UserInputs, environments_of
from async_rlhf.inputs.prompts import PromptInputs, options_for_functions
from async_rlhf.options.learning import GROUP_ESTIMATORS
from async_rlhf.options.live import GATE_STEPS


def derive_options(config: Config, given: UserInputs) -> dict[str, Any]:
    """The options that follow from the inputs. With prompts to evaluate or to train on, the run samples for itself."""
    specs, derived = environments_of(config, given), options_for_functions(given.functions)
    if any(spec.has_eval_prompts for spec in specs) and config.eval.steps is None:
        derived["eval.steps"] = min(GATE_STEPS, config.staleness + 1)
    if any(spec.weight and spec.has_prompts for spec in specs):
        as_many = max(config.rollout.batch_size // config.rollout.n_samples_per_prompt, 1)
        derived["live.prompts_per_step"] = config.live.prompts_per_step or as_many
    return derived


def check_inputs(config: Config, given: UserInputs) -> None:
    """Refuses a run that lacks a part. Reads no file."""
    checks.check_functions(config, given.functions, config.rollout.batch_size)
    specs = environments_of(config, given)
    if not any(spec.weight and spec.has_prompts for spec in specs):
        if config.live.prompts_per_step:
            raise OptionsError("--live.prompts_per_step is set, but there are no prompts. Give --data.prompt_dataset.")
        if (estimator := config.algo.advantage.estimator) in GROUP_ESTIMATORS:
            raise OptionsError(config.kind.lack_of_groups(estimator))
    for spec in specs:
        if spec.name or spec.has_prompts:
            checks.check_environment(spec, trains=given.trains)
    checks.check_options_apply(config, specs)
    checks.check_schedules_without_length(config)


def resumes_feed(config: Config, data: Mapping[str, Any]) -> bool:
    """Whether a checkpoint's data has a position for the run's own prompts, which it may gain or lose on a resume."""
    return bool(config.live.prompts_per_step) and "kind" in data  # every feed's position names its kind


def can_gate(inputs: PromptInputs) -> bool:
    """Whether the run's evaluations have scores, by which the gate can compare versions."""
    return any(each.eval_set and each.spec.has_reward for each in inputs.environments.values())
