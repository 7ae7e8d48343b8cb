"""Starts the graders that the options and the Python arguments name, and closes them."""

import contextlib
import logging
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from async_rlhf.environments.rewards.checks import check_callable, find_file
from async_rlhf.environments.rewards.function import FunctionGrader, GroupGrader, GroupRewardFunction, RewardFunction
from async_rlhf.environments.rewards.grader import Grader
from async_rlhf.environments.rewards.process import ProcessGrader
from async_rlhf.errors import OptionsError
from async_rlhf.tasks import finish, gather, in_thread

if TYPE_CHECKING:
    from async_rlhf.config import Config
    from async_rlhf.environments.rewards.http import HttpGrader

log = logging.getLogger(__name__)

_BUILT_IN_NAMES = ("agent", "function", "http", "math", "model")


@contextlib.asynccontextmanager
async def open_graders(
    config: "Config", reward: RewardFunction | None = None, group_reward: GroupRewardFunction | None = None
) -> AsyncIterator[list[Grader]]:
    """An environment's graders, checked and started. The reward model is not among them, since it is a role."""
    options = config.reward
    if reward is not None:
        check_callable(reward, "reward", "sample")
    if group_reward is not None:
        check_callable(group_reward, "group_reward", "list of samples")
        if "group" in options.file_names:
            raise OptionsError("group_reward= and the reward file group.py would share a name. Rename the file.")
    remote = await in_thread(_remote_graders, config)
    local: list[FunctionGrader] = []
    try:
        await gather(*(grader.start() for grader in remote))
        if reward is not None:
            local.append(FunctionGrader(reward, timeout=options.timeout, max_concurrency=options.max_concurrency))
        if group_reward is not None:
            local.append(GroupGrader(group_reward, timeout=options.timeout, max_concurrency=options.max_concurrency))
        yield [*local, *remote]
    finally:
        await finish(gather(*(grader.close() for grader in local), *(grader.close() for grader in remote)))


def _remote_graders(config: "Config") -> "list[ProcessGrader | HttpGrader]":
    options = config.reward
    graders: list[ProcessGrader | HttpGrader] = []
    for name, path in _file_names(config).items():
        if not _overridden(config, name):
            found = find_file(path, "--reward.remote_url")
            graders.append(ProcessGrader(name, found, workers=options.workers, timeout=options.timeout))
    if options.urls and not _overridden(config, "http"):
        from async_rlhf.environments.rewards import http

        limits = {"retries": options.retries, "max_concurrency": options.max_concurrency}
        graders.append(http.HttpGrader(options.urls, timeout=options.timeout, **limits))
    if options.checker == "math":
        graders.append(ProcessGrader("math", None, workers=options.workers, timeout=options.timeout))
    return graders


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
            "The agent file overrides the grader %r of --reward.remote_url. To use both, add --reward.weights %s=1.",
            name,
            name,
        )
    return overridden
