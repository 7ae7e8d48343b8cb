import subprocess
from pathlib import Path

import pytest

from async_rlhf.algorithms.schedules import planned_steps, planned_updates
from async_rlhf.config import Config
from async_rlhf.placement.layout import plan_layout
from async_rlhf.placement.machine import Machine
from async_rlhf.placement.plan import describe
from testkit.model_sizes import LLAMA_8B, LLAMA_70B, QWEN3_30B
from tests.config.helpers import GPU_80_GB, model_folder

ROOT = Path(__file__).parents[2]
RECIPES = ROOT / "async_rlhf" / "recipes"


def plan(config, nodes):
    machine = Machine((8,) * nodes, cores=8, gpu_memory=GPU_80_GB if nodes else None)
    return describe(config, plan_layout(config, machine), machine, 10_000)


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_loads_and_can_be_planned_without_a_gpu(recipe):
    config = Config.from_file(recipe)
    assert "Without effect" not in plan(config, nodes=0)
    assert f"--recipe {recipe.stem}" in recipe.read_text()
    for path in (config.data.prompt_dataset, config.eval.dataset, config.train.agent_func_path):
        assert not (path or "").startswith("async_rlhf/") or (ROOT / path).is_file()


@pytest.mark.parametrize("name", ["sentiment", "sentiment-ppo"])
def test_the_sentiment_recipes_make_20_steps_of_one_update(name):
    config = Config.from_file(RECIPES / f"{name}.yaml")
    prompts = len((ROOT / config.data.prompt_dataset).read_text().splitlines())
    assert planned_steps(config, prompts) == planned_updates(config, prompts) == 20


@pytest.mark.parametrize(
    ("name", "sizes", "nodes"),
    [("ppo-8b", LLAMA_8B, 1), ("dapo", LLAMA_8B, 1), ("grpo-70b", LLAMA_70B, 6), ("grpo-30b-a3b", QWEN3_30B, 1)],
)
def test_the_large_recipes_fit_80_gb_by_the_estimate(tmp_path, name, sizes, nodes):
    config, folder = Config.from_file(RECIPES / f"{name}.yaml"), model_folder(tmp_path, sizes)
    reward = folder if config.has_reward_model else None
    text = plan(config.updated({"actor.model_name_or_path": folder, "reward.model_name_or_path": reward}), nodes)
    assert "unknown" not in text
    assert "Warnings" not in text


def test_the_slurm_launcher_parses():
    subprocess.run(["bash", "-n", ROOT / "scripts" / "recipes" / "slurm.sh"], check=True)
