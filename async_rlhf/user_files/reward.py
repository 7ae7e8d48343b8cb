"""The child process behind a reward file or the maths checker. Calls run on its main thread."""

import asyncio
import inspect
import pickle
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from async_rlhf.compat import trl, verl
from async_rlhf.compat.calls import AwaitAll, RewardCall, parameters, takes_any_keyword
from async_rlhf.compat.imports import provide_openrlhf
from async_rlhf.environments.rewards import maths
from async_rlhf.environments.rewards.checks import check_defined
from async_rlhf.environments.rewards.outcomes import (
    as_group_outcomes,
    as_outcome,
    from_error,
    from_openrlhf,
    in_order,
    to_openrlhf,
)
from async_rlhf.errors import RewardError
from async_rlhf.processes.child import ParentPipe, load_file
from async_rlhf.types import Outcome, Sample


def serve(channel: ParentPipe, path: str | None) -> None:
    with asyncio.Runner() as runner:  # one loop for all calls, so that an async function can keep a client

        def await_all(results: Sequence[Any]) -> list[Any]:
            """The results, with those of async functions awaited together."""
            if not any(map(inspect.isawaitable, results)):
                return list(results)
            return runner.get_loop().run_until_complete(_awaited(results))

        with channel.starting(path):
            judge = _load(path)
        channel.send((judge.takes_groups, judge.notice))
        while True:
            count, parcel = channel.receive()
            label = ""
            try:
                samples = pickle.loads(parcel)  # here, so that a column that cannot be read fails only this call
                label = samples[0].label if judge.reads_label else ""
                outcomes = judge.call(samples, await_all)
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                outcomes = [from_error(error, label)] * count
            channel.send(outcomes)


async def _awaited(results: Sequence[Any]) -> list[Any]:
    waiting = {index: result for index, result in enumerate(results) if inspect.isawaitable(result)}
    done = dict(zip(waiting, await asyncio.gather(*waiting.values(), return_exceptions=True), strict=True))
    for result in done.values():
        if isinstance(result, BaseException):
            raise result
    return [done.get(index, result) for index, result in enumerate(results)]


def _load(path: str | None) -> RewardCall:
    if path is None:
        maths.is_equal("2x", "x + x")  # the first call takes seconds to import and build the parser
        return _one_by_one(maths.reward, as_outcome)
    provide_openrlhf()
    module = load_file(path)
    call = _by_name(module) or _by_parameters(module)
    if hasattr(module, "group_reward") and not call.takes_groups:
        raise RewardError(
            "It defines group_reward beside another reward, and only one would be used. Give each a file of its own, "
            "or rename the one that is a helper."
        )
    return call


def _by_name(module: ModuleType) -> RewardCall | None:
    """Finds OpenRLHF's function or our own by name. They come first, since they may call ones for TRL or verl."""
    if callable(function := getattr(module, "reward_func", None)) and _is_openrlhf(function):
        check_defined(function, "reward_func", "queries", "prompts", "labels")
        return _one_by_one(lambda sample: function(*to_openrlhf(sample)), from_openrlhf)
    if callable(native := getattr(module, "reward", None)) and not (trl.is_reward(native) or verl.is_reward(native)):
        check_defined(native, "reward", "sample")
        return _one_by_one(native, as_outcome)
    if callable(group := getattr(module, "group_reward", None)) and not trl.is_reward(group):
        check_defined(group, "group_reward", "samples")
        return _whole_group(group)
    return None


def _is_openrlhf(function: Callable[..., Any]) -> bool:
    """Whether reward_func is OpenRLHF's. Files for TRL and verl use that name too, but with their own parameters."""
    if list(parameters(function))[:3] != ["completions", "prompts", "labels"]:
        return not (trl.is_reward(function) or verl.is_reward(function))
    if takes_any_keyword(function):
        raise RewardError(
            "reward_func(completions, prompts, labels, **kwargs) could be written for OpenRLHF or for TRL. For "
            "OpenRLHF, name its first parameter queries. For TRL, give the function another name."
        )
    return True


def _by_parameters(module: ModuleType) -> RewardCall:
    if hasattr(module, "reward_funcs"):
        return trl.load(module)
    for_verl, for_trl = verl.find(module), trl.find(module)
    if for_verl and for_trl:
        raise RewardError(
            f"it has functions for verl ({', '.join(for_verl)}) and for TRL ({', '.join(for_trl)}). To use TRL's, list "
            "them as reward_funcs = [...]. To use verl's, remove TRL's or start their names with an underscore."
        )
    if for_verl or for_trl:
        return (verl if for_verl else trl).load(module)
    raise RewardError(
        "it must define reward(sample) or reward_func(queries, prompts, labels), or verl's compute_score(data_source, "
        "solution_str, ground_truth, extra_info), or functions of (completions, **kwargs) as for TRL, or "
        "group_reward(samples)."
    )


def _one_by_one(call: Callable[[Sample], Any], read: Callable[[Any], Outcome]) -> RewardCall:
    return RewardCall(
        lambda samples, await_all: [read(result) for result in await_all([call(sample) for sample in samples])]
    )


def _whole_group(function: Callable[[list[Sample]], Any]) -> RewardCall:
    def call(samples: Sequence[Sample], await_all: AwaitAll) -> list[Outcome]:
        given = list(samples)
        [result] = await_all([function(given)])
        return in_order(as_group_outcomes(result, samples), given, samples)

    return RewardCall(call, takes_groups=True)
