"""Trains one workload of versus_trl.py with this project, and writes its timings as JSON."""

import asyncio
import json
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean

from async_rlhf import Config, Trainer

PHASES = {
    "rollout.generate": "generation",
    "actor.forward": "scoring",
    "ref.forward": "scoring",
    "reward.forward": "scoring",
    "actor.train": "update",
}


async def train(config):
    async with Trainer(config) as trainer:
        return [step.metrics async for step in trainer.steps()]


def figures(config, metrics):
    """Means over the steps after the first."""
    trace = json.loads((Path(config.ckpt.output_dir) / "trace.json").read_text())["traceEvents"]
    work = [event for event in trace if event.get("cat") == "work" and event["name"] in PHASES]
    later, steps = [event for event in work if event["args"]["step"] > 1], metrics[1:]
    phases = Counter()
    for event in later:
        phases[PHASES[event["name"]]] += event["dur"] / 1e6 / len(steps)
    # Work that was done ahead, as a data set's reference does, counts although it lies within the first step.
    first_end = max(event["ts"] + event["dur"] for event in work if event["args"]["step"] == 1)
    ahead = sum(event["dur"] for event in later if event["ts"] + event["dur"] / 2 < first_end) / 1e6
    result = {
        "started": min(event["ts"] for event in work) / 1e6,
        "step_seconds": (sum(step["timing/step_total"] for step in steps) + ahead) / len(steps),
        "phases": phases,
        "tokens": fmean(step["response_tokens"] for step in steps),
        "prompt_tokens": fmean(step["samples"] * step["total_length"] - step["response_tokens"] for step in steps),
        "samples": fmean(step["samples"] for step in steps),
        "losses": [step["loss"] for step in metrics if "loss" in step],
    }
    return result | {
        name: fmean(step[name] for step in steps) for name in ("logprob_gap", "mfu", "kl", "reward") if name in steps[0]
    }


def main(recipe, output):
    config = Config.from_file(recipe)
    result = figures(config, asyncio.run(train(config)))
    if config.cluster.device == "cuda" and config.cluster.address == "inline":
        import torch

        result["gpu_gib"] = torch.cuda.max_memory_allocated() / 2**30
    Path(output).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
