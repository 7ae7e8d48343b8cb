"""Describes the options, tokenizer and weights that a run reads its rows with. A resume must agree. Blocking."""

from async_rlhf.checkpoints.compatibility import binding_options, model_folders, reading_options
from async_rlhf.checkpoints.manifest import Meaning, json_digest
from async_rlhf.checkpoints.origin import model_digests
from async_rlhf.inputs.base import Inputs


def meaning_of(inputs: Inputs) -> Meaning:
    tokenizer = inputs.prompter.tokenizer
    return Meaning(
        options={name: reading_options(options, inputs.max_len) for name, options in inputs.configs().items()},
        vocabulary=json_digest(tokenizer.get_vocab()),
        chat_template=json_digest(tokenizer.chat_template),
        weights={flag: model_digests(folder) for flag, folder in model_folders(binding_options(inputs.config)).items()},
    )
