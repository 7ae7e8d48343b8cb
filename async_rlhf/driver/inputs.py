"""Everything that a run needs besides devices. It is all checked and opened before any worker starts."""

import contextlib
from collections.abc import AsyncIterable, Iterable
from dataclasses import dataclass
from typing import Any

from async_rlhf.algorithms.schedules import learning_rate_factor, planned_updates
from async_rlhf.checkpoints import folder
from async_rlhf.config import Config
from async_rlhf.data import PromptEncoder, PromptFeed, PromptSet, SetFeed, StreamFeed, check_files, load_prompts
from async_rlhf.errors import OptionsError
from async_rlhf.rewards import RewardFunction, RewardSource, check_weights, open_sources
from async_rlhf.rollout.agents import Agent, AgentRunner, open_agent
from async_rlhf.tasks import IMPORTING, acquire, in_thread
from async_rlhf.tracking import check_dashboards


@dataclass(frozen=True)
class Given:
    """What a Python caller passes in place of options."""

    prompts: Iterable[Any] | AsyncIterable[Any] | None = None
    eval_prompts: Iterable[Any] | None = None
    reward: RewardFunction | None = None
    agent: Agent | None = None


@dataclass(frozen=True)
class Inputs:
    max_len: int  # tokens in a prompt and its response
    encoder: PromptEncoder  # for `generate`
    feed: PromptFeed
    eval_prompts: PromptSet | None
    sources: list[RewardSource]
    agent: AgentRunner | None


def check_complete(config: Config, given: Given) -> None:
    """Refuse a run that lacks a part. This reads no file."""
    if given.prompts is None and not config.data.prompt_dataset:
        raise OptionsError("There are no prompts. Give --data.prompt_dataset, or prompts= in Python.")
    judges = given.reward or given.agent or config.train.agent_func_path or config.reward.remote_url
    if not (judges or config.reward.checker):
        if not config.has_reward_model:
            raise OptionsError(
                "There is no reward. Give --reward.model_name_or_path, --reward.remote_url, --reward.checker or "
                "--train.agent_func_path, or reward= in Python."
            )
        if config.algo.dynamic_filtering_enable:
            raise OptionsError(
                "--algo.dynamic_filtering_enable needs scores from --reward.remote_url, --reward.checker, an agent "
                "or reward=. A reward model scores a prompt only after it has been let through."
            )
    if config.eval.steps > 0 and given.eval_prompts is None and not config.eval.dataset:
        raise OptionsError("--eval.steps is set, but there is nothing to evaluate on. Give --eval.dataset.")
    if isinstance(given.prompts, AsyncIterable):
        for options in (config.actor, config.critic) if config.has_critic else (config.actor,):
            learning_rate_factor(options, 0, planned_updates(config, None))  # raises if it needs the run's length


def check_quickly(config: Config, given: Given) -> None:
    """The checks that take no time, so that a slip is reported before anything is imported. Blocking."""
    check_complete(config, given)
    check_dashboards(config)
    check_files(config)
    folder.check(config)


async def open_inputs(stack: contextlib.AsyncExitStack, config: Config, given: Given) -> Inputs:
    """After `check_quickly`."""
    sources = await stack.enter_async_context(open_sources(config, given.reward))
    tokenizer, max_len = await in_thread(_check_models, config)
    agent = await stack.enter_async_context(open_agent(config, tokenizer, max_len, given.agent))
    others = {"model": config.has_reward_model, "agent": agent is not None}
    check_weights(
        config.reward.weights, [source.name for source in sources] + [name for name in others if others[name]]
    )

    # An agent's turns share whatever the prompt leaves. A single reply keeps its whole budget.
    longest = max_len - (1 if agent else config.rollout.max_new_tokens or 1)

    async def load(rows: Any, evaluation: bool) -> PromptSet:
        return await acquire(
            stack, lambda: load_prompts(config, tokenizer, longest, rows, evaluation=evaluation), PromptSet.close
        )

    feed: PromptFeed
    if isinstance(given.prompts, AsyncIterable):
        feed = StreamFeed(given.prompts, PromptEncoder(config, tokenizer, longest))
        stack.push_async_callback(feed.close)
    else:
        feed = SetFeed(await load(given.prompts, evaluation=False), config)
    evaluates = given.eval_prompts is not None or config.eval.dataset
    eval_prompts = await load(given.eval_prompts, evaluation=True) if evaluates else None
    return Inputs(max_len, PromptEncoder(config, tokenizer, max_len), feed, eval_prompts, sources, agent)


def _check_models(config: Config) -> tuple[Any, int]:
    with IMPORTING:
        from async_rlhf.models.checks import check_models

        facts = check_models(config)
    return facts.tokenizer, min(config.data.max_len, facts.context_length or config.data.max_len)
