"""The default token budget on GPUs."""

import pytest

from async_rlhf import cli
from async_rlhf.placement import plan
from async_rlhf.placement.layout import Machine, plan_layout
from async_rlhf.placement.plan.finding import role_shapes
from async_rlhf.placement.plan.memory import MemoryModel
from testkit.model_sizes import LLAMA_8B
from tests.config.helpers import GPU_80_GB, model_folder, parse

SMALL = LLAMA_8B | {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 34,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}


@pytest.fixture
def flags(tmp_path):
    """GRPO of a model of 1.8B parameters, which an H100 cannot train in passes of 16,192 tokens."""
    return (
        f"--actor.model_name_or_path {model_folder(tmp_path / 'model', SMALL)} --rollout.engine transformers "
        "--algo.advantage.estimator group_norm --rollout.n_samples_per_prompt 8 --data.max_len 512"
    )


def fitted(flags, memory=GPU_80_GB):
    config, machine = parse(flags), Machine((1,) if memory else (), 16, gpu_memory=memory, memory=128 << 30)
    layout = plan_layout(config, machine)
    config = plan.with_fitting_budget(config, layout, machine)
    return config.train.max_tokens_per_gpu, "not fit" in "".join(plan.cautions(config, layout, machine, 4096))


@pytest.mark.parametrize("memory", [GPU_80_GB, 56 * 10**9])
def test_the_default_budget_is_halved_until_a_pass_fits_and_no_further(flags, memory):
    def peak(budget):
        config = parse(f"{flags} --train.max_tokens_per_gpu {budget}")
        layout = plan_layout(config, Machine((1,), 16))
        return MemoryModel(config, layout, role_shapes(config), memory).peak(layout.groups[0]).bytes

    budget, warned = fitted(flags, memory)
    assert not warned and peak(budget) <= 0.9 * memory < peak(2 * budget)


def test_a_budget_that_fits_or_was_given_stays(flags):
    assert fitted(f"{flags} --actor.gradient_checkpointing_enable") == (None, False)
    assert fitted(f"{flags} --train.max_tokens_per_gpu 32384") == (32384, True)
    assert fitted(flags, memory=None) == (None, False)


def test_a_run_that_no_budget_saves_is_warned_of(flags):
    assert fitted(flags, 16 << 30) == (1012, True)


def test_a_dry_run_shows_the_fitted_budget(flags, nvidia_smi, capsys):
    nvidia_smi()
    inputs = "--data.prompt_dataset prompts.jsonl --reward.remote_url reward.py --actor.num_gpus_per_node 1"
    assert cli.main(f"train {flags} {inputs} --train.colocate_all --dry-run".split()) == 0
    shown = capsys.readouterr().out
    assert "up to 8,096 tokens" in shown and "not fit" not in shown
