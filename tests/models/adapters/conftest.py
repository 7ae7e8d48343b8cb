import functools

import pytest
from safetensors.torch import load_file, save_file

from testkit import tiny
from tests.models.adapters.support import TEMPLATE, UNTRAINED


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @functools.cache
    def build(kind, rows="shared"):
        tokenizer, folder = tiny.make_tokenizer(), tmp_path_factory.mktemp(kind)
        tokenizer.add_tokens([*(f"<|{n}|>" for n in range(6)), "<|open|>", "<|end|>"], special_tokens=True)
        tokenizer.chat_template = TEMPLATE
        tiny.save_model(folder, kind, tokenizer=tokenizer, vocab_size=72, initializer_range=0.1)
        weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        for table in (tensor for tensor in weights.values() if len(tensor) == 72):
            table[64:] = UNTRAINED[rows](table)
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return str(folder)

    return build
