import pytest

from async_rlhf.data import PromptEncoder
from async_rlhf.engines.engine import Sampling
from async_rlhf.environments.agents import open_agent
from async_rlhf.types import Failure
from testkit import tiny
from tests.data.support import encode
from tests.serving.episodes import check_exact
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


@pytest.fixture
def play(configure, tokenizer):
    async def play(agent, speaker, options=(), index=0, fails=False):
        config, own = configure(options), speaker.tokenizer
        async with open_agent(config, own, config.data.max_len, agent) as agents_runner:
            prompt = encode(PromptEncoder(config, own, 999), "q", 0)
            played = await agents_runner.run(prompt, index, Sampling(200), speaker)
        assert isinstance(played, Failure) == fails, played
        if not fails:
            check_exact(played.trajectory, speaker)
        return played

    return play
