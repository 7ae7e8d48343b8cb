"""Which reward sources a run has, and their lifetime."""

import contextlib
import logging
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from async_rlhf.environments.rewards.checks import check_callable, find_file
from async_rlhf.environments.rewards.function import FunctionSource, GroupRewardFunction, GroupSource, RewardFunction
from async_rlhf.environments.rewards.pool import PoolSource
from async_rlhf.environments.rewards.source import RewardSource
from async_rlhf.errors import OptionsError
from async_rlhf.tasks import finish, gather, in_thread

if TYPE_CHECKING:
    from async_rlhf.config import Config
    from async_rlhf.environments.rewards.http import HttpSource

log = logging.getLogger(__name__)

_BUILT_IN_NAMES = ("agent", "function", "http", "math", "model")


@contextlib.asynccontextmanager
async def open_sources(
    config: "Config", reward: RewardFunction | None = None, group_reward: GroupRewardFunction | None = None
) -> AsyncIterator[list[RewardSource]]:
    """The sources that need no device, checked and started."""
    options = config.reward
    if reward is not None:
        check_callable(reward, "reward", "sample")
    if group_reward is not None:
        check_callable(group_reward, "group_reward", "list of samples")
        if "group" in options.file_names:
            raise OptionsError("group_reward= and the reward file group.py would share a name. Rename the file.")
    remote = await in_thread(_remote_sources, config)
    local: list[FunctionSource | GroupSource] = []
    try:
        await gather(*(source.start() for source in remote))
        if reward is not None:
            local.append(FunctionSource(reward, timeout=options.timeout, max_concurrency=options.max_concurrency))
        if group_reward is not None:
            local.append(GroupSource(group_reward, timeout=options.timeout, max_concurrency=options.max_concurrency))
        yield [*local, *remote]
    finally:
        await finish(gather(*(source.close() for source in local), *(source.close() for source in remote)))


def _remote_sources(config: "Config") -> "list[PoolSource | HttpSource]":
    options = config.reward
    sources: list[PoolSource | HttpSource] = []
    for name, path in _file_names(config).items():
        if not _overridden(config, name):
            found = find_file(path, "--reward.remote_url")
            sources.append(PoolSource(name, found, workers=options.workers, timeout=options.timeout))
    if options.urls and not _overridden(config, "http"):
        from async_rlhf.environments.rewards import http

        limits = {"retries": options.retries, "max_concurrency": options.max_concurrency}
        sources.append(http.HttpSource(options.urls, timeout=options.timeout, **limits))
    if options.checker == "math":
        sources.append(PoolSource("math", None, workers=options.workers, timeout=options.timeout))
    return sources


def _file_names(config: "Config") -> dict[str, str]:
    names: dict[str, str] = {}
    for name, path in zip(config.reward.file_names, config.reward.files, strict=True):
        if name in names or name in _BUILT_IN_NAMES:
            raise OptionsError(
                f"Several files in --reward.remote_url are logged and weighted by their names, and {name!r} is taken. "
                f"Rename {path}."
            )
        names[name] = path
    return names


def _overridden(config: "Config", name: str) -> bool:
    overridden = bool(config.train.agent_func_path) and name not in config.reward.weights
    if overridden:
        log.warning(
            "The agent file overrides the source %r of --reward.remote_url. To use both, add --reward.weights %s=1.",
            name,
            name,
        )
    return overridden
