"""The comparison with TRL, as far as it runs without TRL."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.slow

PROMPTS, SAMPLES, PROMPT_TOKENS = 2, 16, 90
TINY = "gsm8k", "--random", "tiny", "--device", "cpu", "--steps", "2", "--ours", "fp32", "--trl"


def versus_trl(folder, *arguments):
    command = [sys.executable, "-m", "scripts.benchmarks.versus_trl", *arguments, "--output", folder / "results.jsonl"]
    return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)


def products(run):
    """The operations of the products with weights, by torch's own count."""
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_flop_counts()["Global"][torch.ops.aten.mm]


def test_the_floors_count_what_torch_counts_with_each_prompt_once(tmp_path):
    ended = versus_trl(tmp_path, *TINY, "--rounds", "1")
    assert ended.returncode == 0, ended.stderr
    assert "of its floor" in ended.stdout
    result = json.loads((tmp_path / "results.jsonl").read_text())
    assert (result["samples"], result["prompt_tokens"]) == (SAMPLES, pytest.approx(SAMPLES * PROMPT_TOKENS))

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, num_hidden_layers=2, **sizes))
    prompts, responses = (torch.zeros(1, n, dtype=torch.long) for n in (PROMPTS * PROMPT_TOKENS, int(result["tokens"])))

    def forward():
        return model.model(prompts).last_hidden_state.sum() + model(responses).logits.sum()

    counted = {"scoring": products(forward), "update": products(lambda: forward().backward())}
    assert result["operations"] == pytest.approx(counted | {"generation": counted["scoring"]})
    rates, prefill = result["rates"], products(lambda: model.model(prompts))
    generation = prefill / rates["many_rows"] + products(lambda: model(responses)) / rates["decoding"]
    floors = {phase: count / rates["many_rows"] for phase, count in counted.items()}
    assert result["floors"] == pytest.approx(floors | {"generation": generation})


def test_the_table_has_the_median_round_and_the_range(tmp_path):
    ended = versus_trl(tmp_path, *TINY)
    runs = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    _, median, _ = sorted(run["tokens"] / run["step_seconds"] for run in runs)
    least, _, most = sorted(run["step_seconds"] for run in runs)
    assert f"| async_rlhf fp32 | {median:.1f} |" in ended.stdout
    assert f"| {least:.2f} to {most:.2f} | {max(run['peak_gib'] for run in runs):.2f} |" in ended.stdout


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("gsm8k", {"ds.lora.rank": 8}, "TRL does not get ds.lora.rank in gsm8k"),
        ("sft", {"train.max_steps": 8}, "TRL does not get train.max_steps in sft"),
        ("sentiment", {"rollout.batch_size": 80, "train.max_tokens_per_gpu": 4096}, "TRL updates once"),
    ],
)
def test_options_with_which_trl_would_do_other_work_are_refused(tmp_path, name, options, cause):
    ended = versus_trl(tmp_path, name, "--options", json.dumps(options))
    assert ended.returncode and cause in ended.stderr
