import pytest

from async_rlhf import Config


@pytest.fixture
def configure(tiny_model, tmp_path):
    """A tiny live run in inline mode, with steps of four ratings."""

    def build(changes=(), folder="run"):
        base = {
            "actor.model_name_or_path": tiny_model(),
            "actor.adam.lr": 1e-3,
            "live.enable": True,
            "rollout.batch_size": 4,
            "rollout.max_new_tokens": 6,
            "data.max_len": 128,
            "logger.samples_per_step": -1,
            "ckpt.output_dir": str(tmp_path / folder),
            "cluster.address": "inline",
            "cluster.device": "cpu",
        }
        return Config(**base | dict(changes))

    return build
