"""What a run costs the program that hosts it.

python -m scripts.benchmarks.guest heartbeat    # the lag of a 10 ms timer while `sentiment` starts and trains
python -m scripts.benchmarks.guest memory       # the driver over 500 tiny steps, and over 10 cancelled runs
"""

import argparse
import asyncio
import gc
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from async_rlhf import Config, Trainer
from scripts.benchmarks.workloads import workload
from tests import runs, tiny


async def heartbeat(folder):
    lags = {"start-up": [], "training": [], "shutdown": []}
    phase = "start-up"

    async def beat():
        while True:
            start = time.perf_counter()
            await asyncio.sleep(0.01)
            lags[phase].append(1000 * (time.perf_counter() - start - 0.01))

    config = workload("sentiment").updated({"ckpt.output_dir": folder, "train.max_steps": 8, "ckpt.save_steps": 4})
    beating = asyncio.create_task(beat())
    async with Trainer(config) as trainer:
        phase = "training"
        async for _ in trainer.steps():
            pass
        phase = "shutdown"
    beating.cancel()
    print("| phase | beats | median lag, ms | 99th percentile | worst |\n|---|---|---|---|---|")
    for name, values in lags.items():
        p99 = statistics.quantiles(values, n=100, method="inclusive")[98]
        print(f"| {name} | {len(values)} | {statistics.median(values):.1f} | {p99:.1f} | {max(values):.0f} |")


def footprint():
    gc.collect()
    process = psutil.Process()
    return (
        f"{process.memory_full_info().uss / 2**20:.1f} MiB, {process.num_threads()} threads, {process.num_fds()} files"
    )


async def memory(folder):
    config = Config(
        actor={"model_name_or_path": tiny.save_model(Path(folder, "model"))},
        algo={"advantage": {"estimator": "group_norm"}},
        rollout={"batch_size": 4, "n_samples_per_prompt": 4, "max_new_tokens": 6},
        train={"num_episodes": 500},
        ckpt={"output_dir": f"{folder}/run", "overwrite": True},
        cluster={"device": "cpu"},
    )

    async def run(on_step):
        async with Trainer(config, prompts=runs.prompts(4), reward=runs.letters) as trainer:
            async for step in trainer.steps():
                on_step(step.number)

    await run(lambda step: step % 100 or print(f"step {step}: {footprint()}", flush=True))
    for number in range(1, 11):
        training = asyncio.Event()
        task = asyncio.create_task(run(lambda step, training=training: training.set()))
        await training.wait()
        family, start = psutil.Process().children(recursive=True), time.perf_counter()
        task.cancel()
        await asyncio.wait([task])
        seconds, left = time.perf_counter() - start, sum(map(runs.is_alive, family))
        print(
            f"run {number}: cancelled in {seconds:.1f} s, {left} of {len(family)} processes left; {footprint()}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["heartbeat", "memory"])
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run({"heartbeat": heartbeat, "memory": memory}[parser.parse_args().what](scratch))
