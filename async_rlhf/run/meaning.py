"""Describes the options, tokenizer and weights that a run reads its rows with. A resume must agree. Blocking."""

import hashlib
import json

from async_rlhf.checkpoints.compatibility import binding_options, model_folders, reading_options
from async_rlhf.checkpoints.manifest import Meaning
from async_rlhf.checkpoints.origin import model_digests
from async_rlhf.inputs.base import Inputs


def meaning_of(inputs: Inputs) -> Meaning:
    tokenizer = inputs.prompter.tokenizer
    return Meaning(
        options={name: reading_options(options) for name, options in inputs.configs().items()},
        vocabulary=_digest(tokenizer.get_vocab()),
        chat_template=_digest(tokenizer.chat_template),
        weights={flag: model_digests(folder) for flag, folder in model_folders(binding_options(inputs.config)).items()},
    )


def _digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).hexdigest()
