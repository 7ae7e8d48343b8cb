import pytest

from async_rlhf import Config


@pytest.fixture
def offline(tiny_model, tmp_path):
    """`offline("dpo", {"model.beta": 0.5})` is a tiny run in inline mode, with these changes."""

    def build(name, changes=(), folder="run"):
        base = {
            "algo.name": name,
            "model.model_name_or_path": tiny_model(),
            "adam.lr": 1e-3,
            "lr_scheduler": "constant",
            "train.batch_size": 7,
            "train.max_epochs": 1,
            "data.max_len": 64,
            "data.no_shuffle": True,
            "logger.samples_per_step": -1,
            "ckpt.output_dir": str(tmp_path / folder),
            "cluster.address": "inline",
            "cluster.device": "cpu",
        }
        return Config(**base).updated(({"data.input_template": "{}"} if name == "sft" else {}) | dict(changes))

    return build
