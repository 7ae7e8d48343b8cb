"""The real driver on Ray, over workers that only sleep. Every figure from it is simulated.

python -m scripts.benchmarks.pipeline modes     # stage barriers, streaming, async and partial rollouts
python -m scripts.benchmarks.pipeline slow      # generation six times as slow as training
python -m scripts.benchmarks.pipeline driver    # the driver's own CPU time and memory
"""

import argparse
import asyncio
import ctypes
import gc
import itertools
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from async_rlhf import Config, Trainer
from async_rlhf.types import Prompt
from testkit.simulated import Durations, save_simulated_model, simulated_cluster

MODES = {
    "stage barriers": {"no_streaming": True},
    "streaming": {},
    "async, staleness 1": {"async_enable": True, "max_staleness": 1},
    "async with partial rollouts, staleness 2": {
        "async_enable": True,
        "max_staleness": 2,
        "partial_rollout_enable": True,
    },
}
PROMPTS, SAMPLES, TOKENS, STEPS, WARM_UP = 64, 2, 1024, 11, 3
GENERATION, SYNC = 3.0, 0.05  # seconds for the longest response, and for a weight sync


def simulated_config(folder, durations, prompts, samples, tokens, steps, **train):
    """PPO with a reward model, and every role on devices of its own."""
    model = save_simulated_model(Path(folder, "model"), durations)
    return Config(
        actor={"model_name_or_path": model, "num_gpus_per_node": 1},
        reward={"model_name_or_path": f"{model}/reward"},
        data={"max_len": tokens + 1, "no_shuffle": True},
        rollout={"batch_size": prompts, "n_samples_per_prompt": samples, "max_new_tokens": tokens},
        train={"max_steps": steps, **train},
        ckpt={"output_dir": f"{folder}/run", "overwrite": True},
        cluster={"device": "cpu"},
    )


def batch_lengths(durations, step):
    """The lengths that the engine will draw: for each prompt of a step, those of its responses."""
    rows = range((step - 1) * PROMPTS, step * PROMPTS)
    seeds = [[Prompt(row, "", np.zeros(1, np.int32)).seed(42, sample) for sample in range(SAMPLES)] for row in rows]
    return [[durations.length(seed, TOKENS) for seed in group] for group in seeds]


def lower_bound(options, durations, lengths):
    """The least time in which a step can be done in this mode, with no overhead at all."""
    groups = sorted((max(group) * durations.decode, sum(group) + len(group)) for group in lengths)
    generation = groups[-1][0]
    tokens = sum(size for _, size in groups)
    forward, update = tokens * durations.forward, tokens * durations.train + durations.sync
    if options.get("no_streaming"):
        return generation + forward + update
    if options.get("partial_rollout_enable"):  # a batch has staleness + 1 steps from its admission to its update
        return max(forward + update, (generation + update) / (options["max_staleness"] + 1))
    if options.get("async_enable"):
        return max(forward + update, generation + durations.sync)
    scored = 0.0
    for arrival, size in groups:
        scored = max(scored, arrival) + size * durations.forward
    return scored + update


async def modes(folder, cluster):
    # The actor's forward and update together take as long as generation, a third and two thirds of it.
    durations = Durations(decode=GENERATION / TOKENS, sync=SYNC)
    batches = [batch_lengths(durations, step) for step in range(WARM_UP + 1, STEPS + 1)]
    tokens = statistics.fmean(sum(length + 1 for length in itertools.chain(*batch)) for batch in batches)
    durations = replace(durations, forward=GENERATION / 3 / tokens, train=GENERATION * 2 / 3 / tokens)

    print(f"Simulated. {PROMPTS} prompts x {SAMPLES} samples, means over steps {WARM_UP + 1} to {STEPS}.\n")
    print(
        "| mode | seconds per step | lower bound | ratio | throughput | rollout busy | actor busy |\n|---|" + "---|" * 6
    )
    baseline = None
    for name, options in MODES.items():
        # More steps are planned than measured, so that generation is still running ahead at the end.
        config = simulated_config(folder, durations, PROMPTS, SAMPLES, TOKENS, STEPS + 3, **options)
        steady = []
        async with Trainer(config, prompts=["x"] * PROMPTS * (STEPS + 3), cluster=cluster) as trainer:
            async for step in trainer.steps():
                steady += [step.metrics] * (step.number > WARM_UP)
                if step.number == STEPS:
                    break
        keys = ("timing/step_total", "busy/rollout", "busy/actor")
        seconds, rollout, actor = (statistics.fmean(metrics[key] for metrics in steady) for key in keys)
        bound = statistics.fmean(lower_bound(options, durations, batch) for batch in batches)
        baseline = baseline or seconds
        figures = f"{seconds:.2f} | {bound:.2f} | {seconds / bound:.2f} | {baseline / seconds:.2f}"
        print(f"| {name} | {figures} | {rollout:.0%} | {actor:.0%} |", flush=True)


async def slow(folder, cluster):
    steps, durations = 25, Durations(decode=GENERATION / TOKENS, sync=SYNC)
    tokens = statistics.fmean(
        sum(n + 1 for n in itertools.chain(*batch_lengths(durations, s))) for s in range(1, steps)
    )
    durations = replace(durations, forward=0.15 / tokens, train=0.35 / tokens)
    print(
        f"Simulated. Means over steps 6 to {steps}.\n\n| mode | seconds per step | oldest token, steps |\n|---|---|---|"
    )
    for name, staleness, partial in (
        ("staleness 1", 1, False),
        ("staleness 4", 4, False),
        ("the same with partial rollouts", 4, True),
    ):
        options = {"async_enable": True, "max_staleness": staleness, "partial_rollout_enable": partial}
        config, lines = simulated_config(folder, durations, PROMPTS, SAMPLES, TOKENS, steps + 6, **options), []
        async with Trainer(config, prompts=["x"] * PROMPTS * (steps + 6), cluster=cluster) as trainer:
            async for step in trainer.steps():
                lines.append(step.metrics)
                if step.number == steps:
                    break
        seconds = statistics.fmean(line["timing/step_total"] for line in lines[5:])
        print(f"| {name} | {seconds:.2f} | {max(line['staleness_max'] for line in lines)} |", flush=True)


async def driver(folder, cluster):
    print("Simulated. 8 samples of 4,096 tokens per prompt, mean of 3 steps.\n")
    print("| rewards | prompts | CPU seconds per step | added memory, MiB |\n|---|---|---|---|")
    for reward, prompts in itertools.product((None, count_spaces), (102, 1024)):
        config = simulated_config(folder, Durations(decode=0.001, median_length=1e3), prompts, 8, 4096, 4)
        async with Trainer(config, prompts=["x"] * prompts * 4, reward=reward, cluster=cluster) as trainer:
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)  # or this run would grow into the last one's memory unseen
            memory, marks = [], []
            watcher = asyncio.create_task(watch_memory(memory))
            async for _ in trainer.steps():
                marks.append(time.process_time())
            watcher.cancel()
        rewards = "a model and a function" if reward else "a model"
        figures = f"{(marks[-1] - marks[0]) / 3:.2f} | {(max(memory) - memory[0]) / 2**20:.0f}"
        print(f"| {rewards} | {prompts:,} | {figures} |", flush=True)


async def watch_memory(readings):
    """Without Ray's object store, which the driver maps but does not own."""
    process = psutil.Process()
    while True:
        info = process.memory_info()
        readings.append(info.rss - info.shared)
        await asyncio.sleep(0.1)


async def count_spaces(sample):
    return sample.response[:64].count(" ")


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["modes", "slow", "driver"])
    benchmark = {"modes": modes, "slow": slow, "driver": driver}[parser.parse_args().what]
    with tempfile.TemporaryDirectory() as folder:
        async with simulated_cluster() as cluster:
            await benchmark(folder, cluster)


if __name__ == "__main__":
    asyncio.run(main())
