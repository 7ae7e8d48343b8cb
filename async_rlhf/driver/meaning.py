"""What gives a run's data its meaning, for its checkpoints. A resume must agree with it. Blocking."""

import hashlib
import json
from pathlib import Path

from async_rlhf.checkpoints.compatibility import binding_options, model_folders, reading_options
from async_rlhf.checkpoints.folder import with_bases
from async_rlhf.checkpoints.manifest import Meaning
from async_rlhf.checkpoints.origin import weight_digests
from async_rlhf.config import Config
from async_rlhf.driver.inputs import Inputs


def meaning_of(config: Config, inputs: Inputs) -> Meaning:
    tokenizer = inputs.prompter.tokenizer
    own = {name: each.spec.config for name, each in inputs.environments.items() if name}
    return Meaning(
        options={name: reading_options(options) for name, options in ({"": config} | own).items()},
        vocabulary=_digest(tokenizer.get_vocab()),
        chat_template=_digest(tokenizer.chat_template),
        weights={flag: _weights(folder) for flag, folder in model_folders(binding_options(config)).items()},
    )


def _weights(model: str) -> dict[str, str]:
    """Of an adapter, also those of its bases."""
    folders = enumerate(map(Path, with_bases(model)))
    return {f"{depth}/{name}": digest for depth, folder in folders for name, digest in weight_digests(folder).items()}


def _digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).hexdigest()
