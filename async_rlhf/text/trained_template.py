"""How a model's prompts were written while it was trained. Later stages, `eval` and `serve` write them the same way.

The record is an entry of tokenizer_config.json, so it goes wherever the tokenizer is saved or uploaded. Blocking.
"""

import json
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

from async_rlhf.config import Config
from async_rlhf.errors import OptionsError
from async_rlhf.model_files import base_of, find_file
from async_rlhf.options.tree import OPTIONS

FORMAT = 1
_FILE, _ENTRY = "tokenizer_config.json", "async_rlhf_template"
_OF_THE_DATA = ("continue_final_message", "add_generation_prompt")  # arguments that suit one data set alone

Template = Mapping[str, Any]  # empty for a model of which nothing is known


def template_of(config: Config, forms: Set[str]) -> Template:
    """The record of a run whose rows had these forms. Whole texts have no template, and leave the model's as it is."""
    data = config.data
    if not (forms - {"text"} or data.apply_chat_template or OPTIONS["data.input_template"].is_given(config)):
        return {}
    is_chat = data.apply_chat_template or forms - {"text"} == {"chat"}
    return {
        "format": FORMAT,
        "apply_chat_template": is_chat,
        "input_template": data.input_template or "{}",
        "chat_template_kwargs": {k: v for k, v in data.chat_template_kwargs.items() if k not in _OF_THE_DATA},
    }


def with_template(config: Config, template: Template) -> Config:
    """The options with the model's template, as far as they give no other."""
    if not template or config.model.pretrain_mode_enable:
        return config
    data, changes = config.data, dict[str, Any]()
    has_own = data.input_template is not None and OPTIONS["data.input_template"].is_given(config)
    chosen = OPTIONS["data.apply_chat_template"].is_given(config)
    in_environments = "input_template" in json.dumps(config.environments)
    if template["apply_chat_template"] and not (has_own or chosen or in_environments):
        changes["data.apply_chat_template"] = True
    elif not (template["apply_chat_template"] or has_own or data.apply_chat_template):
        changes["data.input_template"] = template["input_template"]
    if template["chat_template_kwargs"] and not data.tokenizer_chat_template:
        changes["data.chat_template_kwargs"] = template["chat_template_kwargs"] | data.chat_template_kwargs
    return config.updated(changes) if changes else config


def answers_chats_as_text(trained: Template, used: Template) -> bool:
    """Whether callers' chats get the input template: the model has learnt to answer in it, and is given no other."""
    return (
        bool(trained) and trained == used and not trained["apply_chat_template"] and trained["input_template"] != "{}"
    )


def read_template(path: str) -> Template:
    """The record of a folder or a hub model. An adapter without a tokenizer has its base model's."""
    if not (file := Path(path, _FILE)).is_file() and not (file := find_file(path, _FILE) or file).is_file():
        return read_template(base) if (base := base_of(path)) else {}
    try:
        template = json.loads(file.read_bytes()).get(_ENTRY) or {}
    except (ValueError, AttributeError):  # loading the tokenizer says what is wrong
        return {}
    if template and template.get("format") != FORMAT:
        raise OptionsError(f"{path} has its template in a newer format. Upgrade async_rlhf.")
    return template


def write_template(folder: Path, template: Template) -> None:
    """Add the record to every tokenizer of a staged export."""
    for file in folder.rglob(_FILE) if template else ():
        file.write_text(json.dumps(json.loads(file.read_bytes()) | {_ENTRY: template}, indent=2) + "\n")
