"""Records a whole small run, which every later release must resume.

`PYTHONPATH=CHECKOUT python record_run.py COMMIT` makes run-COMMIT/ with the release in CHECKOUT. In there, `run` is the
output folder after two of four steps, and `finished` has what the same run wrote when it was left to end. Never change
an earlier recording.
"""

import asyncio
import os
import shutil
import sys
from pathlib import Path

from async_rlhf import Config, Trainer, train

# The model and the prompts are those of the first recording, so that only the public names of a release are needed.
FIRST = Path(__file__).resolve().with_name("run-8165c21")
OPTIONS = {
    "actor.model_name_or_path": "model",
    "actor.adam.lr": 1e-3,
    "actor.adam.eps": 1e-3,  # so that rounding noise in a gradient of 0 is no full step
    "critic.adam.lr": 1e-3,
    "critic.adam.eps": 1e-3,
    "algo.kl.target": 0.01,
    "algo.kl.horizon": 100,
    "data.prompt_dataset": "prompts.jsonl",
    "data.max_len": 32,
    "reward.remote_url": "reward.py",
    "reward.workers": 1,
    "rollout.batch_size": 3,
    "rollout.n_samples_per_prompt": 2,
    "rollout.max_new_tokens": 6,
    "train.batch_size": 3,
    "train.num_episodes": 2,
    "eval.dataset": "prompts.jsonl",
    "eval.steps": 2,
    "logger.samples_per_step": -1,
    "ckpt.output_dir": "run",
    "ckpt.save_steps": 2,
    "cluster.address": "inline",
    "cluster.device": "cpu",
}


async def record():
    shutil.copytree(FIRST / "model", "model")
    for name in ("reward.py", "prompts.jsonl"):
        shutil.copy(FIRST / name, name)
    config = Config(**OPTIONS)
    async with Trainer(config) as trainer:
        async for step in trainer.steps():
            if step.number == 2:
                break
    await train(config.updated({"ckpt.output_dir": "whole"}))
    Path("finished").mkdir()
    for name in ("metrics.jsonl", "samples.jsonl", "model.safetensors"):
        shutil.copy(f"whole/{name}", "finished")
    shutil.rmtree("whole")


if __name__ == "__main__":
    # A neutral place, since a checkpoint notes where its models were.
    scratch, target = Path("/tmp/recording"), Path(__file__).resolve().with_name(f"run-{sys.argv[1]}")
    scratch.mkdir()
    os.chdir(scratch)
    asyncio.run(record())
    Path(".gitattributes").write_text("* -text\n")
    shutil.move(scratch, target)
