"""Reward files written for verl."""

import reprlib
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from async_rlhf.compat.calls import AwaitAll, Function, RewardCall, call_with, parameters, public_functions, unmet
from async_rlhf.environments.rewards.outcomes import UnusableError, as_list, as_number, numbers_in
from async_rlhf.errors import RewardError
from async_rlhf.types import Failure, Outcome, Reward, Sample

_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")
_BATCH_KEYWORDS = tuple(f"{keyword}s" for keyword in _KEYWORDS)  # of verl's batch reward manager


def is_reward(function: Function) -> bool:
    names = parameters(function).keys()
    return names >= {"solution_str", "ground_truth"} or names >= {"solution_strs", "ground_truths"}


def find(module: ModuleType) -> dict[str, Function]:
    """compute_score, or else the functions that take all that it does. verl lets its user name any."""
    if callable(function := getattr(module, "compute_score", None)):
        return {"compute_score": function}
    found = {name: function for name, function in public_functions(module).items() if is_reward(function)}
    whole = {name: f for name, f in found.items() if parameters(f).keys() & {"data_source", "data_sources"}}
    return whole or {name: function for name, function in found.items() if "reward" in name or "score" in name}


def load(module: ModuleType) -> RewardCall:
    (name, function), *others = (found := find(module)).items()
    if others:
        raise RewardError(
            f"it has several functions for verl: {', '.join(found)}. Choose one with a last line such as "
            f"compute_score = {name}"
        )
    takes_groups = "solution_strs" in parameters(function)
    keywords = _BATCH_KEYWORDS if takes_groups else _KEYWORDS
    if missing := unmet(function, keywords):
        raise RewardError(
            f"{name} needs {', '.join(missing)}, but is called with the keywords {', '.join(keywords)}. Rename its "
            "parameters, or give defaults to those that verl's reward_kwargs filled."
        )
    needs_label = keywords[2] in unmet(function, ())

    def call(samples: Sequence[Sample], await_all: AwaitAll) -> list[Outcome]:
        rows = [_arguments(sample, needs_label) for sample in samples]
        if takes_groups:
            columns = dict(zip(keywords, map(list, zip(*rows, strict=True)), strict=True))
            results = as_list(await_all([call_with(function, columns)])[0], len(samples), name)
        else:
            results = await_all([call_with(function, dict(zip(keywords, row, strict=True))) for row in rows])
        return [_read(result, name) for result in results]

    return RewardCall(call, takes_groups)


def _arguments(sample: Sample, needs_label: bool) -> tuple[Any, ...]:
    columns = sample.columns
    label, rule = sample.label, _object(columns.get("reward_model"))
    if isinstance(rule, Mapping) and "ground_truth" in rule:
        label = rule["ground_truth"] if label is None else label
    elif needs_label and label is None:  # every answer would just be wrong
        raise UnusableError(
            "The row has no reward_model.ground_truth. Name the column that holds it with --data.label_key."
        )
    data_set = columns.get("data_source", columns.get("datasource", "default"))
    extra = _object(columns.get("extra_info"))
    return data_set, sample.response, label, {} if extra is None else extra


def _object(cell: object) -> object:
    """The object in a cell. In a table, verl's objects are written as text."""
    if not isinstance(cell, str):
        return cell
    from async_rlhf.data.cells import object_in  # its package would double the start of every reward process

    return object_in(cell) if cell.strip() else None


def _read(result: object, name: str) -> Outcome:
    """Reads a result of verl's. In a dict only "score" is the reward, whereas the parts of our own dicts add up."""
    logs = {}
    if isinstance(result, Mapping):
        if "score" not in result:
            return Failure(f"A dict from {name} must have 'score', but is {reprlib.repr(result)}.")
        logs = numbers_in({f"reward/{key}": value for key, value in result.items() if key != "score"})
        result = result["score"]
    try:
        reward = as_number(result, f"The score from {name}")
    except UnusableError as error:
        return Failure(str(error))
    return Reward(reward, reward, logs)
