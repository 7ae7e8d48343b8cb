"""The benchmark workloads, and how a whole program is measured."""

import contextlib
import json
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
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


@dataclass
class Measured:
    """Speeds and times leave out the first step."""

    tokens_per_second: float
    step_seconds: float
    phases: dict[str, float]  # seconds per step
    peak_gib: float
    startup_seconds: float


def watch(command, log):
    """Run a program. Returns when it began, and the peak of the PSS of all its processes, sampled twice a second.

    Reading the PSS walks the page tables, which slows the program. So it is read only when the RSS is at a new high.
    """
    began, peak, high = time.time(), 0, 0
    with log.open("w") as output, psutil.Popen(command, stdout=output, stderr=output) as program:
        while program.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [program, *program.children(recursive=True)]
                if (resident := sum(process.memory_info().rss for process in family)) > high + 2**23:
                    peak = max(peak, sum(process.memory_full_info().pss for process in family))
                    high = resident
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                program.wait(0.5)
    if program.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read_text()[-3000:]}")
    return began, peak / 2**30


def write_recipe(config, folder):
    path = folder / "recipe.yaml"
    path.write_text(yaml.safe_dump(config.updated({"ckpt.output_dir": str(folder / "run")}).to_dict()))
    return path


def measure(config, folder):
    """Run `async-rlhf train`, and read the figures from what it writes."""
    command = [sys.executable, "-m", "async_rlhf", "train", "--config", write_recipe(config, folder)]
    began, peak = watch(command, folder / "ours.log")
    steps = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()][1:]
    events = [e for e in json.loads((folder / "run/trace.json").read_text())["traceEvents"] if e.get("cat") == "work"]
    phases = Counter()
    for event in events:
        if event["args"]["step"] > 1 and event["name"] != "actor.export":
            phases[event["name"]] += event["dur"] / 1e6 / len(steps)
    seconds = sum(step["timing/step_total"] for step in steps)
    first = min(event["ts"] for event in events if event["name"] == "rollout.generate") / 1e6
    tokens = sum(step["response_tokens"] for step in steps)
    return Measured(tokens / seconds, seconds / len(steps), dict(phases), peak, first - began)
