"""Training on one GPU, without Ray or vLLM: its memory beside the plan's estimate.

    python -m scripts.benchmarks.gpu memory [--model 1.5B] [--options '{"ds.lora.rank": 16}']

It runs the workload `large` of versus_trl.py, which measures the speed. Nothing is downloaded.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from async_rlhf import Trainer
from async_rlhf.placement.plan.memory import GIB
from scripts.benchmarks.compared import Inputs, configure
from scripts.benchmarks.random_models import SHAPES

WATCHED = "timing/", "mfu", "logprob_gap", "kl", "actor_grad_norm"


def workload(shapes, folder, prompts=16, length=256):
    """`prompts` x 8 samples, whose prompts and responses have `length` tokens each."""
    sizes = {"rollout.batch_size": prompts, "train.batch_size": 8 * prompts}
    sizes |= {"rollout.max_new_tokens": length, "data.max_len": 2 * length, "train.max_steps": 3}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = configure("large", Inputs(folder, steps=16, shapes=shapes), device, sizes)
    return config.updated({"ckpt.output_dir": str(folder / "run")})


async def memory(config):
    """The plan's estimate is in the plan that the run logs."""
    async with Trainer(config) as trainer:
        async for step in trainer.steps():
            shown = {name: round(value, 4) for name, value in step.metrics.items() if name.startswith(WATCHED)}
            print(f"step {step.number}:", shown)
        free, total = torch.cuda.mem_get_info()
    outside = total - free - torch.cuda.memory_reserved()
    tensors, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    print(f"peak GiB: tensors {tensors / GIB:.1f}, reserved {reserved / GIB:.1f}, outside torch {outside / GIB:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["memory"])
    parser.add_argument("--model", choices=SHAPES, default="1.5B")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--options", type=json.loads, default={}, help='such as {"ds.lora.rank": 16}')
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = workload(args.model, folder, args.prompts, args.length).updated(args.options)
        (folder / "options.json").write_text(json.dumps(config.to_dict()))
        subprocess.run([sys.executable, "-m", "async_rlhf", "train", "--config", folder / "options.json", "--dry-run"])
        asyncio.run(memory(config))


if __name__ == "__main__":
    main()
