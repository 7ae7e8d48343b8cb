"""Config: the options of one run, checked."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import SecretStr, ValidationError

from async_rlhf.config.base import URL_OPTIONS, redact
from async_rlhf.config.checks import find_conflicts
from async_rlhf.config.command_line import read_arguments
from async_rlhf.config.tree import OPTIONS, Options
from async_rlhf.config.values import explain, flatten, nest, tidy
from async_rlhf.config.yaml_file import read_options
from async_rlhf.errors import OptionsError


class Config(Options):
    """The options of a run. `config.actor.adam.lr` is the flag `--actor.adam.lr`.

    Sections are given as nested dicts, as in `Config(actor={"model_name_or_path": "gpt2"})`. Every way to make a
    Config raises OptionsError for an unknown name, a bad value or an impossible combination.
    """

    def __init__(self, /, **sections: Any) -> None:
        values = {name: tidy(OPTIONS[name], value) for name, value in flatten(sections).items()}
        try:
            super().__init__(**{"actor": {}, **nest(values)})
        except ValidationError as error:
            problems = explain(error, values)
        else:
            problems = find_conflicts(self)
        if problems:
            raise OptionsError("\n".join(problems))

    @classmethod
    def from_args(cls, argv: Sequence[str | os.PathLike[str]]) -> Self:
        """Read the flags of `async-rlhf train`."""
        return cls(**read_arguments(argv))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read a YAML file, such as a recipe or a run's run.yaml."""
        return cls(**read_options(path))

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with some options changed, as in `config.updated({"train.seed": 1})`."""
        given = {name: option.value(self) for name, option in OPTIONS.items() if option.is_given(self)}
        return type(self)(**given | flatten(changes))

    def to_dict(self) -> dict[str, Any]:
        """The options as nested JSON values, without secrets. `Config(**config.to_dict())` reads them back."""
        values = {}
        for name, option in OPTIONS.items():
            value = option.value(self)
            if option.has_effect or option.is_given(self):
                values[name] = redact(value) if value and name.endswith(URL_OPTIONS) else _plain(value)
        return nest(values)


def _plain(value: Any) -> Any:
    if isinstance(value, SecretStr):
        return None
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return dict(value)
    return str(value) if isinstance(value, float) and math.isinf(value) else value
