"""Reward files written for TRL's GRPOTrainer: functions over lists of completions."""

import contextlib
import inspect
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, ModuleType
from typing import Any, NamedTuple, SupportsIndex

from async_rlhf.compat.calls import AwaitAll, Function, RewardCall, call_with, parameters, public_functions, unmet
from async_rlhf.environments.rewards.outcomes import UnusableError, as_list, as_number, numbers_in
from async_rlhf.errors import RewardError
from async_rlhf.types import Failure, Messages, Outcome, Reward, Sample

_CHAT_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_TEXT_FORM = (
    "As in TRL, a row of text gives each prompt and completion as a string. If the function needs lists of messages, "
    "write the prompts as chats."
)
_CHAT_FORM = (
    "As in TRL, a row with a chat gives each prompt and completion as a list of messages. If the function needs the "
    'text, read completion[0]["content"].'
)


class _Part(NamedTuple):
    """One of a file's reward functions, with its weight in their sum."""

    name: str
    function: Function
    weight: float


class _NoTrainerState:
    """A stand-in for trainer_state that fails when it is read. Many functions take it and never read it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnusableError(
            f"A reward function reads trainer_state.{name}, and there is no trainer_state here. For a reward that "
            "changes during a run, pass reward= to a Trainer in Python, where it can read the trainer."
        )


class _Text(str):
    """A prompt or a completion of a row of text. It is a string, in which `text[0]["content"]` works too.

    Most files for TRL read a completion so, and one that catches its own errors would give every string a reward of 0.
    """

    messages: Messages

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        if not isinstance(key, int) or not -len(self.messages) <= key < len(self.messages):
            return super().__getitem__(key)
        letter = _Letter(super().__getitem__(slice(key, key + 1 or None)))
        letter.message = self.messages[key]
        return letter


class _Letter(str):
    """A character of a `_Text`, which also has the keys of the message at its index."""

    message: Mapping[str, Any]

    def __getitem__(self, key: Any) -> Any:
        return self.message[key] if isinstance(key, str) else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.message.get(key, default)


def is_reward(function: Function) -> bool:
    return bool(parameters(function).keys() & {"completions", "completion_ids"})


def find(module: ModuleType) -> dict[str, Function]:
    return {name: function for name, function in public_functions(module).items() if is_reward(function)}


def load(module: ModuleType) -> RewardCall:
    is_listed = hasattr(module, "reward_funcs")
    functions = _listed(module) if is_listed else _unlisted(module)
    weights = _weights(module, len(functions), is_listed)
    parts = [_Part(*pair, weight) for pair, weight in zip(functions.items(), weights, strict=True)]

    def call(samples: Sequence[Sample], await_all: AwaitAll) -> list[Outcome]:
        metrics: dict[str, Any] = {}
        helpers = {"trainer_state": _NoTrainerState(), "log_metric": metrics.__setitem__, "log_extra": _ignore}
        offered = _arguments(samples) | helpers
        for part in parts:
            if missing := unmet(part.function, offered):
                raise UnusableError(
                    f"{part.name} needs the column {missing[0]!r}, but the row has {list(samples[0].columns)}. Rename "
                    "the parameter or the column, or give the parameter a default."
                )
        try:
            results = await_all([call_with(part.function, offered) for part in parts])
        except (TypeError, AttributeError) as error:
            error.add_note(_TEXT_FORM if _is_text(samples[0]) else _CHAT_FORM)
            raise
        lists = [as_list(result, len(samples), part.name) for part, result in zip(parts, results, strict=True)]
        return [_add_up(parts, values, numbers_in(metrics)) for values in zip(*lists, strict=True)]

    notice = f"Its reward is the sum of {', '.join(functions)}. To choose, list some as reward_funcs = [...]."
    return RewardCall(call, takes_groups=True, reads_label=False, notice=notice * (len(parts) > 1 and not is_listed))


def _listed(module: ModuleType) -> dict[str, Function]:
    listed = [module.reward_funcs] if callable(module.reward_funcs) else module.reward_funcs
    if not isinstance(listed, list | tuple) or not listed or not all(map(callable, listed)):
        raise RewardError(
            "reward_funcs must be a list of functions. A reward model is given with --reward.model_name_or_path."
        )
    functions: dict[str, Function] = {}
    for number, function in enumerate(listed, 1):
        inner = getattr(function, "func", function)  # of a functools.partial
        name = getattr(inner, "__name__", type(inner).__name__).strip("<>")
        functions[f"{name}_{number}" if name in functions else name] = function
    return functions


def _unlisted(module: ModuleType) -> dict[str, Function]:
    functions = find(module)
    for name, function in functions.items():
        code = getattr(inspect.unwrap(function), "__code__", None)
        if used := [other for other in _names_in(code) if other in functions and other != name]:
            raise RewardError(
                f"{name} uses {used[0]}, so it is not clear which are rewards. List those in a last line such as "
                f"reward_funcs = [{name}]"
            )
    return functions


def _names_in(code: object) -> Iterator[str]:
    if isinstance(code, CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            yield from _names_in(constant)


def _weights(module: ModuleType, count: int, is_listed: bool) -> list[float]:
    weights = getattr(module, "reward_weights", None)
    if weights is None:
        return [1.0] * count
    if is_listed:
        with contextlib.suppress(UnusableError):
            if any(numbers := [as_number(weight, "") for weight in as_list(weights, count, "")]):
                return numbers
    raise RewardError("reward_weights needs a list reward_funcs = [...], and one number for each, not all of them 0.")


def _is_text(sample: Sample) -> bool:
    """Whether the row's prompt is text, even if --data.apply_chat_template has made a chat of it."""
    if sample.messages is None:
        return True
    turns = [message for message in sample.messages if message["role"] != "system"]
    is_one = len(turns) == 1 or (turns and "history" in sample.columns and turns[-1]["role"] == "user")
    if not is_one or not isinstance(asked := turns[-1].get("content"), str):
        return False
    if isinstance(cell := sample.columns.get("prompt"), str) and cell == asked:
        return True  # TRL goes by this column, whatever chats stand beside it
    return not any(_holds_chat(cell, asked) for cell in sample.columns.values())


def _holds_chat(cell: Any, asked: str) -> bool:
    """Whether a cell is the chat that a prompt came from, and not one of examples or answers."""
    if isinstance(cell, str):
        return cell != asked and bool(_CHAT_TEXT.match(cell))
    if isinstance(cell, Mapping):
        texts = cell.get("content"), cell.get("value")
        is_turn = ("role" in cell or "from" in cell) and any(isinstance(text, list) or text == asked for text in texts)
        return is_turn or any(_holds_chat(inner, asked) for inner in cell.values() if isinstance(inner, list))
    is_list = isinstance(cell, list | tuple) or getattr(cell, "dtype", None) == "O"  # pandas gives arrays
    return is_list and any(_holds_chat(item, asked) for item in cell if isinstance(item, Mapping))


def _exchange(sample: Sample) -> tuple[Any, Any]:
    """The prompt and the completion: strings for a row of text, and lists of messages for a chat."""
    reply: Messages = [{"role": "assistant", "content": sample.response}]
    if not _is_text(sample):
        return sample.messages, reply
    messages = sample.messages or [{"role": "user", "content": sample.prompt}]
    prompt, completion = _Text(messages[-1]["content"]), _Text(sample.response)
    prompt.messages, completion.messages = messages, reply
    return prompt, completion


def _arguments(samples: Sequence[Sample]) -> dict[str, Any]:
    names = dict.fromkeys(name for sample in samples for name in sample.columns if isinstance(name, str))
    offered: dict[str, Any] = {name: [sample.columns.get(name) for sample in samples] for name in names}
    for name in ("prompt", "completion", "completion_ids"):
        offered.pop(name, None)
    exchanges = [_exchange(sample) for sample in samples]
    offered["prompts"] = [prompt for prompt, _ in exchanges]
    offered["completions"] = [completion for _, completion in exchanges]
    offered["completion_ids"] = [sample.response_ids for sample in samples]
    return offered


def _add_up(parts: Sequence[_Part], values: Sequence[Any], metrics: Mapping[str, float]) -> Outcome:
    """The weighted sum. None or NaN means, as in TRL, that a function does not apply to the sample."""
    try:
        given = [
            (part, as_number(value, f"A reward from {part.name}"))
            for part, value in zip(parts, values, strict=True)
            if not _is_absent(value)
        ]
        if not any(part.weight for part, _ in given):
            names = ", ".join(part.name for part in parts if part.weight)
            return Failure(f"No reward function applies to this sample: None came from {names}.")
        reward = as_number(sum(part.weight * value for part, value in given), "The sum of the rewards")
    except UnusableError as error:
        return Failure(str(error))
    return Reward(reward, reward, {**metrics, **{f"reward/{part.name}": value for part, value in given}})


def _is_absent(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _ignore(*_: object, **__: object) -> None:
    """Stands in for log_extra, which fills a table that does not exist here."""
