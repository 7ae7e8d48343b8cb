"""The child process behind a reward file or the maths checker. Calls run on its main thread."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from async_rlhf.compat.imports import provide_openrlhf
from async_rlhf.errors import RewardError
from async_rlhf.processes.child import Channel, load_file
from async_rlhf.rewards import maths
from async_rlhf.rewards.checks import check_defined
from async_rlhf.rewards.outcomes import as_outcome, from_error, from_openrlhf, to_openrlhf
from async_rlhf.samples import Outcome, Sample


def serve(channel: Channel, path: str | None) -> None:
    with asyncio.Runner() as runner:  # one loop for all calls, so that an async function can keep a client
        with channel.starting(path):
            call, read = _load(path)
        while True:
            label = ""
            try:
                sample = channel.receive()
                label = sample.label
                result = call(sample)
                if inspect.isawaitable(result):
                    result = runner.get_loop().run_until_complete(result)
                outcome = read(result)
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                outcome = from_error(error, label)
            channel.send(outcome)


def _load(path: str | None) -> tuple[Callable[[Sample], Any], Callable[[Any], Outcome]]:
    """The function to call, and the function that reads its result."""
    if path is None:
        maths.is_equal("1", "1")  # the first call takes seconds to import and build the parser
        return maths.reward, as_outcome
    provide_openrlhf()
    module = load_file(path)
    if callable(function := getattr(module, "reward_func", None)):
        check_defined(function, "reward_func", "queries", "prompts", "labels")
        return lambda sample: function(*to_openrlhf(sample)), from_openrlhf
    if callable(native := getattr(module, "reward", None)):
        check_defined(native, "reward", "sample")
        return native, as_outcome
    raise RewardError("it must define reward(sample) or reward_func(queries, prompts, labels).")
