"""What gives a run's data its meaning, for its checkpoints. A resume must agree with it. Blocking."""

import hashlib
import json

from async_rlhf.checkpoints.compatibility import binding_options, model_folders, reading_options
from async_rlhf.checkpoints.manifest import Meaning
from async_rlhf.checkpoints.origin import model_digests
from async_rlhf.config import Config
from async_rlhf.run.inputs import Inputs


def meaning_of(config: Config, inputs: Inputs) -> Meaning:
    tokenizer = inputs.prompter.tokenizer
    own = {name: each.spec.config for name, each in inputs.environments.items() if name}
    return Meaning(
        options={name: reading_options(options) for name, options in ({"": config} | own).items()},
        vocabulary=_digest(tokenizer.get_vocab()),
        chat_template=_digest(tokenizer.chat_template),
        weights={flag: model_digests(folder) for flag, folder in model_folders(binding_options(config)).items()},
    )


def _digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).hexdigest()
