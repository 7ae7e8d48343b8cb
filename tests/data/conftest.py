import pytest

from async_rlhf.config import Config
from async_rlhf.data import load_prompts
from testkit import tiny


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.make_tokenizer()


@pytest.fixture
def configure():
    """`configure(label_key="answer", train={...})` is a Config with those data options."""

    def build(train=None, eval=None, **data):
        return Config(actor={"model_name_or_path": "model"}, data=data, train=train or {}, eval=eval or {})

    return build


@pytest.fixture
def load(configure, tokenizer):
    """All prompts of a path, a name or a list of rows."""

    def run(source, limit=200, tokenizer=tokenizer, **options):
        rows = source if isinstance(source, list) else None
        config = configure(prompt_dataset=None if rows is not None else str(source), **options)
        prompts = load_prompts(config, tokenizer, limit, rows)
        try:
            return list(prompts)
        finally:
            prompts.close()

    return run


@pytest.fixture
def write(tmp_path):
    def run(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return run
