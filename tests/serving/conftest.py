import pytest

from testkit import tiny
from tests.tool_models import tool_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return tool_tokenizer()


@pytest.fixture(scope="session")
def tool_model(tokenizer, tmp_path_factory):
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    return tiny.save_model(tmp_path_factory.mktemp("tools"), tokenizer=tokenizer, **sizes)


@pytest.fixture
def configure(configure, tool_model):
    base = {"actor.model_name_or_path": tool_model, "data.apply_chat_template": True, "data.max_len": 1024}
    return lambda changes=(), folder="run": configure(base | dict(changes), folder)
