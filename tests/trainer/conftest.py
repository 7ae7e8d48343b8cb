from dataclasses import replace

import pytest

from async_rlhf import Config
from async_rlhf.cluster.inline import InlineBackend
from scripts.benchmarks.simulated import Durations, save_simulated_model
from tests.trainer.world import WatchedHost


@pytest.fixture(scope="session")
def simulated_model(tmp_path_factory):
    return save_simulated_model(tmp_path_factory.mktemp("simulated"), Durations())


@pytest.fixture
def simulate(simulated_model, tmp_path, monkeypatch):
    """Any layout, with all of its workers in this process."""
    machine = InlineBackend.machine

    async def any_layout(self, config):
        return replace(await machine(self, config), inline=False)

    monkeypatch.setattr(InlineBackend, "machine", any_layout)

    def build(world, options):
        monkeypatch.setattr(WatchedHost, "world", world)
        base = {
            "actor.model_name_or_path": simulated_model,
            "actor.num_gpus_per_node": 1,
            "reward.model_name_or_path": f"{simulated_model}/reward",
            "reward.max_failure_rate": 1,
            "rollout.max_new_tokens": 16,
            "rollout.n_samples_per_prompt": 2,
            "train.max_tokens_per_gpu": 16,
            "logger.samples_per_step": -1,
            "ckpt.output_dir": str(tmp_path),
            "cluster.device": "cpu",
            "cluster.max_restarts": 10_000,
        }
        return Config(**base | options)

    return build
