"""Everything that a run needs besides devices. It is all checked and opened before any worker starts."""

import contextlib
import logging
from collections.abc import AsyncIterable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from async_rlhf.checkpoints import folder
from async_rlhf.config import Config
from async_rlhf.data import PromptEncoder, PromptFeed, PromptSet, SetFeed, StreamFeed, check_files, load_prompts
from async_rlhf.data.example_set import check_example_files
from async_rlhf.data.loading import NO_IMAGES
from async_rlhf.data.mixing import MixedFeed
from async_rlhf.driver.eval_set import EvalSet, count_in_training, inspect_eval_set
from async_rlhf.driver.examples import OpenExamples, open_examples
from async_rlhf.driver.given import EnvironmentSpec, UserInputs, environments_of, settle
from async_rlhf.environments.agents import AgentRunner, open_agent
from async_rlhf.environments.rewards import RewardSource, check_weights, open_sources
from async_rlhf.errors import OptionsError
from async_rlhf.serving.prompter import Prompter
from async_rlhf.tasks import IMPORTING, acquire, in_thread
from async_rlhf.tracking import check_dashboards

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenEnvironment:
    """An environment whose prompts are loaded, and whose rewards and agent are running."""

    spec: EnvironmentSpec
    sources: list[RewardSource]
    agent: AgentRunner | None
    longest_prompt: int
    prompts: PromptSet | None  # None for a stream, and if it is only evaluated
    eval_set: EvalSet | None


@dataclass(frozen=True)
class Inputs:
    max_len: int  # tokens in a prompt and its response
    prompter: Prompter  # for `generate` and the endpoint
    feed: PromptFeed
    environments: dict[str, OpenEnvironment]  # by name
    eval_prompts_in_training: int
    examples: OpenExamples | None = None  # in place of environments, in a run that learns from a data set

    @property
    def can_gate(self) -> bool:
        """Whether a live run's evaluations have scores."""
        return any(each.eval_set and each.spec.has_reward for each in self.environments.values())


def check_quickly(config: Config, given: UserInputs) -> tuple[Config, UserInputs]:
    """The checks that take no time, so that a slip is reported at once. Returns what `settle` does. Blocking."""
    config, given = settle(config, given)
    check_dashboards(config)
    check_prompt_files(config, given)
    folder.check(config)
    return config, given


def check_prompt_files(config: Config, given: UserInputs, on_absent: Callable[[str], object] | None = None) -> None:
    for spec in environments_of(config, given):
        with spec.named_in_errors():
            (check_example_files if config.offline else check_files)(spec.config, on_absent)


async def open_inputs(stack: contextlib.AsyncExitStack, config: Config, given: UserInputs) -> Inputs:
    """After `check_quickly`."""
    if not config.offline:
        return await _open_environments(stack, config, given)
    prompter = await in_thread(_check_models, config)
    examples = await open_examples(stack, config, prompter, given.prompts, given.eval_prompts)
    return Inputs(prompter.max_len, prompter, SetFeed(examples.training, config), {}, 0, examples)


async def _open_environments(stack: contextlib.AsyncExitStack, config: Config, given: UserInputs) -> Inputs:
    specs, sources = await in_thread(environments_of, config, given), {}
    if config.has_reward_model and not any(spec.config.has_reward_model for spec in specs):
        raise OptionsError("Every environment has its own rewards, so none uses --reward.model_name_or_path.")
    rewarded = any(spec.given.reward or spec.given.group_reward for spec in specs if spec.weight)
    if rewarded and given.trains and config.algo.advantage.estimator == "none":  # the plan sees only the options
        logger.warning("With --algo.advantage.estimator none the reward is reported, and not trained on.")
    for spec in specs:  # first, since a fault in a reward file shows sooner than transformers is imported
        with spec.named_in_errors():
            opening = open_sources(spec.config, spec.given.reward, spec.given.group_reward)
            sources[spec.name] = await stack.enter_async_context(opening)
    prompter = await in_thread(_check_models, config)
    environments = {}
    for spec in specs:
        with spec.named_in_errors():
            environments[spec.name] = await _open_environment(stack, spec, sources[spec.name], prompter)

    feed: PromptFeed
    sets = {name: each.prompts for name, each in environments.items() if each.prompts}
    if isinstance(given.prompts, AsyncIterable):
        encoder = PromptEncoder(config, prompter.tokenizer, environments[""].longest_prompt, prompter.images)
        feed = StreamFeed(given.prompts, encoder)
        stack.push_async_callback(feed.close)
    elif any(sets):
        feed = MixedFeed(sets, {spec.name: spec.weight for spec in specs}, config)
    else:
        feed = SetFeed(sets[""] if sets else await acquire(stack, PromptSet, PromptSet.close), config)
    if config.data.max_images_per_prompt and any(sets) and not any(each.has_images for each in sets.values()):
        logger.warning("In every environment: %s", NO_IMAGES)
    held_out = [each.eval_set.prompts for each in environments.values() if each.eval_set]
    in_training = await in_thread(count_in_training, held_out, list(sets.values()))
    return Inputs(prompter.max_len, prompter, feed, environments, in_training)


async def _open_environment(
    stack: contextlib.AsyncExitStack, spec: EnvironmentSpec, sources: list[RewardSource], prompter: Prompter
) -> OpenEnvironment:
    config, given = spec.config, spec.given
    tokenizer, max_len, images = prompter.tokenizer, prompter.max_len, prompter.images
    agent = await stack.enter_async_context(open_agent(config, tokenizer, max_len, given.agent, images))
    others = {"model": config.has_reward_model, "agent": agent is not None}
    check_weights(
        config.reward.weights, [source.name for source in sources] + [name for name in others if others[name]]
    )
    # An agent's turns share whatever the prompt leaves. A single reply keeps its whole budget.
    longest = max_len - (1 if agent else config.rollout.max_new_tokens or 1)

    async def load(rows: Any, evaluation: bool) -> PromptSet:
        read = partial(
            load_prompts,
            config,
            tokenizer,
            longest,
            rows,
            evaluation=evaluation,
            environment=bool(spec.name),
            images=images,
        )
        loaded = await acquire(stack, read, PromptSet.close)
        await in_thread(_require_labels, spec, loaded)
        return loaded

    prompts = eval_set = None
    if given.trains and spec.weight and spec.has_prompts and not isinstance(given.prompts, AsyncIterable):
        prompts = await load(given.prompts, evaluation=False)
    if spec.has_eval_prompts and not config.never_evaluates:
        held_out = await load(given.eval_prompts, evaluation=True)
        encoder = PromptEncoder(config, tokenizer, max_len, images)
        eval_set = await in_thread(inspect_eval_set, held_out, encoder, longest)
    return OpenEnvironment(spec, sources, agent, longest, prompts, eval_set)


def _require_labels(spec: EnvironmentSpec, prompts: PromptSet) -> None:
    reward = spec.config.reward
    needed = reward.checker and reward.weights.get(reward.checker) != 0
    if needed and all(prompts[row].label is None for row in range(min(len(prompts), 1000))):
        where = "label_key in the entry's data section, or " if spec.name else ""
        raise OptionsError(
            f"The maths checker needs labels, and the rows have none. Name their column with {where}--data.label_key."
        )


def _check_models(config: Config) -> Prompter:
    with IMPORTING:
        from async_rlhf.models.checks import check_models

        facts = check_models(config)
        return Prompter(config, facts.tokenizer, min(config.data.max_len, facts.context_length or config.data.max_len))
