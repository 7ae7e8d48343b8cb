"""The benchmark workloads, and how a whole program is measured."""

import contextlib
import subprocess
import time
from pathlib import Path

import psutil
import yaml

from async_rlhf import Config

RECIPES = Path(__file__).parents[2] / "async_rlhf" / "recipes"


def workload(name, gsm8k="openai/gsm8k:main"):
    """`sentiment`, `sentiment-ppo` or `gsm8k`. All are float32, with one update per step."""
    config = Config.from_file(RECIPES / ("sentiment.yaml" if name == "gsm8k" else f"{name}.yaml"))
    changes = {"data.prompt_dataset": str(RECIPES / "data/review-openings.jsonl")}
    if name == "gsm8k":
        changes = {
            "actor.model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "actor.adam.lr": 1e-5,
            "data.prompt_dataset": gsm8k,
            "data.input_key": "question",
            "data.apply_chat_template": True,
            "data.max_len": 512,
            "reward.model_name_or_path": None,
            "reward.class_label": None,
            "reward.remote_url": str(Path(__file__).with_name("digits.py")),
            "rollout.batch_size": 2,
            "rollout.n_samples_per_prompt": 8,
            "rollout.max_new_tokens": 64,
        }
    return config.updated(changes | {"cluster.device": "cpu"})


class ProgramError(Exception):
    """A measured program has failed."""


def watch(command, log, environment=None):
    """Run a program. Returns when it began, and the peak of the PSS of all its processes, sampled twice a second.

    Reading the PSS walks the page tables, which slows the program. So it is read only when the RSS is at a new high.
    """
    began, peak, high = time.time(), 0, 0
    with log.open("w") as output, psutil.Popen(command, stdout=output, stderr=output, env=environment) as program:
        while program.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [program, *program.children(recursive=True)]
                if (resident := sum(process.memory_info().rss for process in family)) > high + 2**23:
                    peak = max(peak, sum(process.memory_full_info().pss for process in family))
                    high = resident
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                program.wait(0.5)
    if program.returncode:
        raise ProgramError(f"{' '.join(map(str, command))} failed:\n{log.read_text()[-3000:]}")
    return began, peak / 2**30


def write_recipe(config, folder):
    path = folder / "recipe.yaml"
    path.write_text(yaml.safe_dump(config.updated({"ckpt.output_dir": str(folder / "run")}).to_dict()))
    return path
