"""Everything that a run needs besides devices. It is all checked and opened before any worker starts."""

import contextlib
import logging
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from async_rlhf.checkpoints import folder
from async_rlhf.checkpoints.defaults import as_it_began, began_with
from async_rlhf.checkpoints.store import CheckpointStore
from async_rlhf.config import Config
from async_rlhf.data import PromptEncoder, PromptFeed, PromptSet, SetFeed, StreamFeed, check_files, load_prompts
from async_rlhf.data.example_set import check_example_files
from async_rlhf.data.lengths import ModelLimits, longest_prompt
from async_rlhf.data.loading import NO_IMAGES
from async_rlhf.data.mixing import MixedFeed
from async_rlhf.environments.agents import AgentRunner, open_agent
from async_rlhf.environments.rewards import RewardSource, check_weights, open_sources
from async_rlhf.errors import OptionsError
from async_rlhf.options.tree import OPTIONS
from async_rlhf.placement import plan
from async_rlhf.placement.machine import Machine
from async_rlhf.run.eval_set import count_in_training
from async_rlhf.run.examples import OpenExamples, open_examples
from async_rlhf.run.given import EnvironmentSpec, UserInputs, environments_of, settle
from async_rlhf.serving.prompter import Prompter
from async_rlhf.tasks import IMPORTING, acquire, in_thread
from async_rlhf.text.trained_template import (
    Template,
    answers_chats_as_text,
    read_template,
    template_of,
    with_template,
)
from async_rlhf.tracking import check_dashboards

if TYPE_CHECKING:
    from async_rlhf.models.io.checks import ModelFacts

logger = logging.getLogger(__name__)

LONGEST_UNASKED = 131_072  # tokens in a sample of a model that states no context


@dataclass(frozen=True)
class OpenEnvironment:
    """An environment whose prompts are loaded, and whose rewards and agent are running."""

    spec: EnvironmentSpec
    sources: list[RewardSource]
    agent: AgentRunner | None
    longest_prompt: int
    prompts: PromptSet | None  # None for a stream, and if it is only evaluated
    eval_set: PromptSet | None


@dataclass(frozen=True)
class Inputs:
    config: Config  # with the model's template
    max_len: int  # tokens in a prompt and its response
    prompter: Prompter  # for `generate` and the endpoint
    feed: PromptFeed
    environments: dict[str, OpenEnvironment]  # by name
    eval_prompts_in_training: int
    template: Template  # how the prompts are written, for exports and checkpoints
    examples: OpenExamples | None = None  # in place of environments, in a run that learns from a data set

    @property
    def can_gate(self) -> bool:
        """Whether a live run's evaluations have scores."""
        return any(each.eval_set and each.spec.has_reward for each in self.environments.values())


def check_quickly(config: Config, given: UserInputs) -> tuple[Config, UserInputs]:
    """The checks that take no time, so that a slip is reported at once. Returns what `settle` does. Blocking."""
    config, given = settle(as_it_began(config, earlier_values(config)), given)
    check_dashboards(config)
    check_prompt_files(config, given)
    folder.check(config)
    return config, given


def earlier_values(config: Config) -> dict[str, Any]:
    """What a run that resumes began with, for the options that it was not given. Blocking."""
    checkpoint = CheckpointStore(config).latest(quiet=True) if config.ckpt.load_enable else None
    return began_with(checkpoint, config) if checkpoint else {}


def check_prompt_files(config: Config, given: UserInputs, on_absent: Callable[[str], object] | None = None) -> None:
    for spec in environments_of(config, given):
        with spec.named_in_errors():
            (check_example_files if config.offline else check_files)(spec.config, on_absent)


async def open_inputs(
    stack: contextlib.AsyncExitStack,
    config: Config,
    given: UserInputs,
    machine: Callable[[], Awaitable[Machine]] | None = None,
    trained: Template | None = None,
) -> Inputs:
    """Loads the rows, and starts the rewards and agents. Call it after `check_quickly`.

    The `machine` is asked for only if its memory bounds the rows' length. `trained` is the template of a checkpoint
    whose base the options name.
    """
    if not config.offline:
        return await _open_environments(stack, config, given, trained)
    config, facts = await in_thread(read_models, config)
    prompter = await in_thread(
        open_prompter, config, facts, await machine() if machine and _fits_data(config) else None
    )
    examples = await open_examples(stack, config, prompter, given.prompts, given.eval_prompts)
    max_len = await in_thread(examples.length_within, prompter.max_len) if _fits_data(config) else prompter.max_len
    template = template_of(config, examples.training.forms)
    return Inputs(config, max_len, prompter, SetFeed(examples.training, config), {}, 0, template, examples)


async def _open_environments(
    stack: contextlib.AsyncExitStack, config: Config, given: UserInputs, trained: Template | None
) -> Inputs:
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
    config, facts = await in_thread(read_models, config)
    prompter = await in_thread(open_prompter, config, facts, None)
    environments, specs = {}, await in_thread(environments_of, config, given)
    for spec in specs:
        with spec.named_in_errors():
            environments[spec.name] = await _open_environment(stack, spec, sources[spec.name], prompter)

    feed: PromptFeed
    sets = {name: each.prompts for name, each in environments.items() if each.prompts}
    if isinstance(given.prompts, AsyncIterable):
        encoder = PromptEncoder(
            config, prompter.tokenizer, environments[""].longest_prompt, prompter.images, prompter.encoder.limits
        )
        feed = StreamFeed(given.prompts, encoder)
        stack.push_async_callback(feed.close)
    elif any(sets):
        feed = MixedFeed(sets, {spec.name: spec.weight for spec in specs}, config)
    else:
        feed = SetFeed(sets[""] if sets else await acquire(stack, PromptSet, PromptSet.close), config)
    if config.data.max_images_per_prompt and any(sets) and not any(each.has_images for each in sets.values()):
        logger.warning("In every environment: %s", NO_IMAGES)
    held_out = [each.eval_set for each in environments.values() if each.eval_set]
    in_training = await in_thread(count_in_training, held_out, list(sets.values()))
    template = _template(config, environments)
    trained = trained or await in_thread(read_template, config.actor.model_name_or_path)
    if answers_chats_as_text(trained, template) and not any("chat" in each.forms for each in sets.values()):
        parts = prompter.tokenizer, prompter.max_len, prompter.images, prompter.encoder.limits
        prompter = await in_thread(partial(Prompter, config, *parts, plain_chats=True))
    return Inputs(config, prompter.max_len, prompter, feed, environments, in_training, template)


def _template(config: Config, environments: Mapping[str, OpenEnvironment]) -> Template:
    """That of the environments if they agree, and else the run's."""
    own = [template_of(each.spec.config, each.prompts.forms) for each in environments.values() if each.prompts]
    return own[0] if own and all(each == own[0] for each in own) else template_of(config, set())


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
    longest = longest_prompt(config, max_len, agent=agent is not None)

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
            limits=prompter.encoder.limits,
        )
        loaded = await acquire(stack, read, PromptSet.close)
        await in_thread(_require_labels, spec, loaded)
        return loaded

    prompts = eval_set = None
    if given.trains and spec.weight and spec.has_prompts and not isinstance(given.prompts, AsyncIterable):
        prompts = await load(given.prompts, evaluation=False)
    if spec.has_eval_prompts and not config.never_evaluates:
        eval_set = await load(given.eval_prompts, evaluation=True)
    return OpenEnvironment(spec, sources, agent, longest, prompts, eval_set)


def _require_labels(spec: EnvironmentSpec, prompts: PromptSet) -> None:
    reward = spec.config.reward
    needed = reward.checker and reward.weights.get(reward.checker) != 0
    if needed and all(prompts[row].label is None for row in range(min(len(prompts), 1000))):
        where = "label_key in the entry's data section, or " if spec.name else ""
        raise OptionsError(
            f"The maths checker needs labels, and the rows have none. Name their column with {where}--data.label_key."
        )


def read_models(config: Config, *, weights: bool = True) -> tuple[Config, "ModelFacts"]:
    """Checks the run's models, and gives the options with the template that the actor was trained with. Blocking."""
    with IMPORTING:
        from async_rlhf.models.io.checks import check_models

        # A length that is fitted to the context is worth no warning.
        facts = check_models(config.updated({"data.max_len": 2}) if _fits_data(config) else config, weights=weights)
        return with_template(config, read_template(config.actor.model_name_or_path)), facts


def open_prompter(config: Config, facts: "ModelFacts", machine: Machine | None) -> Prompter:
    """With the longest sample that the options, the models and that machine's memory allow. Blocking."""
    context, memory = facts.context_length, None
    max_len = min(config.data.max_len, context or config.data.max_len)
    if _fits_data(config):
        max_len = context or LONGEST_UNASKED
        if machine and (most := plan.longest_in_memory(config, machine, max_len)) < max_len:
            max_len = memory = most
    with IMPORTING:
        return Prompter(config, facts.tokenizer, max_len, limits=ModelLimits(context, facts.vocabulary_size, memory))


def _fits_data(config: Config) -> bool:
    return OPTIONS["data.max_len"].is_left_open(config)
