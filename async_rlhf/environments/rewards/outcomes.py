"""Turns whatever users' code returns or raises into a reward or a failure."""

import contextlib
import dis
import functools
import os
import reprlib
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

from async_rlhf.types import Failure, Outcome, Reward, Sample

LARGEST = 3.4e38  # rewards are trained on in float32

_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_LABEL_NAMES = ("label", "labels", "ground_truth", "ground_truths")  # ours, OpenRLHF's and verl's


class UnusableError(ValueError):
    """The error for a result that cannot be used. The message says all, so no traceback goes with it."""


def as_number(value: Any, what: str) -> float:
    """A finite float from a number, or from a list, array or tensor that holds exactly one."""
    number = value
    if type(number) is not float:
        if hasattr(number, "tolist"):
            number = number.tolist()
        while isinstance(number, list | tuple) and len(number) == 1:
            number = number[0].tolist() if hasattr(number[0], "tolist") else number[0]
        try:
            number = number.__float__()  # unlike float(), this refuses text
        except (AttributeError, TypeError, ValueError, OverflowError):
            raise UnusableError(f"{what} must be one number, but is {reprlib.repr(value)}.") from None
    if not -LARGEST < number < LARGEST:
        raise UnusableError(f"{what} must be finite in float32, but is {number}.")
    return number


def as_list(result: Any, count: int, name: str) -> list[Any]:
    """The values that the function `name` gave for `count` samples, from a list, an array or a tensor."""
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != count:
        raise UnusableError(f"{name} must return a list of {count} rewards, but gave {reprlib.repr(result)}.")
    return list(values)


def numbers_in(logs: Mapping[Any, Any]) -> dict[str, float]:
    """The logs that are numbers. The others are dropped, since they are no reason to lose the sample."""
    numbers = {}
    for name, value in logs.items():
        with contextlib.suppress(UnusableError):
            numbers[str(name)] = as_number(value, name)
    return numbers


def as_outcome(value: object) -> Outcome:
    """Read a native result: a number, a dict of named parts that add up, or None."""
    if value is None:
        return Failure("The reward is None, which means that the sample could not be judged.")
    try:
        logs = {}
        if type(value) is not float and isinstance(value, Mapping):
            if not value:
                raise UnusableError("The reward is an empty dict. It needs at least one named part.")
            logs = {f"reward/{name}": as_number(part, f"The reward's part {name!r}") for name, part in value.items()}
            value = sum(logs.values())
        reward = as_number(value, "The reward")
    except UnusableError as error:
        return Failure(str(error))
    return Reward(reward, reward, logs)


def as_group_outcomes(result: object, samples: Sequence[Sample]) -> list[Outcome]:
    """Read the result of `group_reward`: a native result for each sample, or None if none could be judged."""
    values = [None] * len(samples) if result is None else as_list(result, len(samples), "group_reward")
    return [as_outcome(value) for value in values]


def in_order(outcomes: list[Outcome], given: Sequence[Sample], samples: Sequence[Sample]) -> list[Outcome]:
    """Fail if `group_reward` has rearranged its list, since its rewards could then be in either order."""
    if list(map(id, given)) == list(map(id, samples)):
        return outcomes
    cause = "group_reward changed its list, so it is unclear whose each reward is. Sort or shuffle a copy of the list."
    return [Failure(cause)] * len(samples)


def from_openrlhf(result: object, key: str = "rewards") -> Outcome:
    """Read OpenRLHF's result for one sample: a dict of `key`, and optionally of "scores" and "extra_logs"."""
    if not isinstance(result, Mapping) or key not in result:
        return Failure(f"The result must be a dict with {key!r}, but is {reprlib.repr(result)}.")
    try:
        reward = as_number(result[key], repr(key))
        score = reward if result.get("scores") is None else as_number(result["scores"], "'scores'")
    except UnusableError as error:
        return Failure(str(error))
    extra = result.get("extra_logs")
    if extra is not None and not isinstance(extra, Mapping):
        return Failure(f"'extra_logs' must be a dict, but is {reprlib.repr(extra)}.")
    return Reward(reward, score, numbers_in(extra or {}))


def to_openrlhf(sample: Sample) -> tuple[list[str], list[str], list[Any]]:
    """OpenRLHF's queries, prompts and labels for one sample."""
    query = sample.prompt + (sample.raw_response or sample.response)
    return [query], [sample.prompt], ["" if sample.label is None else sample.label]


def from_error(error: BaseException, label: object) -> Failure:
    """The failure for an exception in a user's code that was given `label`."""
    if isinstance(error, UnusableError):
        return Failure(str(error))
    cause = "".join(traceback.format_exception(error)).rstrip()
    if label is None and any(_reads_label(frame.f_code) for frame, _ in traceback.walk_tb(error.__traceback__)):
        cause += "\nThis sample has no label. If it needs one, name its column with --data.label_key."
    return Failure(cause)


@functools.lru_cache
def _reads_label(code: CodeType) -> bool:
    """Whether a function that is not ours reads an attribute, a key or a parameter under one of the label's names."""
    read = (each.argval for each in dis.get_instructions(code) if "LOAD" in each.opname)
    names = (name for value in read for name in (value if isinstance(value, tuple) else [value]))
    return not code.co_filename.startswith(_PACKAGE) and any(name in _LABEL_NAMES for name in names)
