"""What a run costs the program that hosts it.

python -m scripts.benchmarks.guest heartbeat    # the lag of a 10 ms timer while `sentiment` starts and trains
python -m scripts.benchmarks.guest memory       # the driver over 500 tiny steps, and over 10 cancelled runs
python -m scripts.benchmarks.guest burst        # 10,000 calls of generate at once, while a tiny model trains
python -m scripts.benchmarks.guest latency      # a one-token request beside `sentiment`, and beside a long request too
python -m scripts.benchmarks.guest frozen       # how long a frozen worker holds up another run on its Cluster
"""

import argparse
import asyncio
import contextlib
import gc
import itertools
import random
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from async_rlhf import Config, Trainer, WorkerError
from scripts.benchmarks.workloads import workload
from testkit import runs, tiny
from testkit.simulated import Durations, save_simulated_model, simulated_cluster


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


def tiny_run(folder, steps):
    return Config(
        actor={"model_name_or_path": tiny.save_model(Path(folder, "model"))},
        algo={"advantage": {"estimator": "group_norm"}},
        rollout={"batch_size": 4, "n_samples_per_prompt": 4, "max_new_tokens": 6},
        train={"num_episodes": steps},
        ckpt={"output_dir": f"{folder}/run", "overwrite": True},
        cluster={"device": "cpu"},
    )


async def memory(folder):
    config = tiny_run(folder, 500)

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


async def lag_of_timer(lags):
    while True:
        start = time.perf_counter()
        await asyncio.sleep(0.01)
        lags.append(1000 * (time.perf_counter() - start - 0.01))


@contextlib.asynccontextmanager
async def training(trainer):
    """Yields the list of the times at which steps end, once there are two."""
    ends = []
    async with trainer:
        run = asyncio.create_task(trainer.run(lambda step: ends.append(time.perf_counter())))
        await runs.eventually(lambda: len(ends) > 1 or run.done(), 300)
        yield ends
        if run.done():
            run.result()
        run.cancel()


def pace(ends, start, end):
    gaps = [b - a for a, b in itertools.pairwise(ends) if b > start and a < end]
    return f"{len(gaps)} steps, the longest {max(gaps):.2f} s and the median {statistics.median(gaps):.2f} s"


async def burst(folder, count=10_000):
    trainer = Trainer(tiny_run(folder, 100_000), prompts=runs.prompts(4), reward=runs.letters)
    async with training(trainer) as ends:
        quiet = time.perf_counter()
        await asyncio.sleep(5)
        lags, start = [], time.perf_counter()
        timer = asyncio.create_task(lag_of_timer(lags))
        await asyncio.sleep(0.02)
        calls = [asyncio.create_task(trainer.generate([f"q {n}:"], max_new_tokens=8)) for n in range(count)]
        replies = [reply for call in calls for reply in await call]
        end = time.perf_counter()
        timer.cancel()
        print(f"{len(replies):,} replies in {end - start:.1f} s. The loop's worst lag was {max(lags):.0f} ms.")
        print(f"Training before: {pace(ends, quiet, start)}.\nMeanwhile: {pace(ends, start, end)}.")


async def latency(folder, seconds=40):
    changes = {"ckpt.output_dir": folder, "train.max_steps": 1000, "train.num_episodes": 20, "data.max_len": 1000}
    trainer, pauses = Trainer(workload("sentiment").updated(changes)), random.Random(0)

    async def long_requests():
        while True:
            await trainer.generate(["Once upon a time"], max_new_tokens=900, temperature=0)

    async def short_request(waits):
        start = time.perf_counter()
        await trainer.generate(["The movie was"], max_new_tokens=1)
        waits.append(time.perf_counter() - start)

    async with training(trainer) as ends:
        for name in ("training alone", "training and a long request"):
            long = asyncio.create_task(long_requests() if "long" in name else asyncio.Event().wait())
            waits, start = [], time.perf_counter()
            async with asyncio.TaskGroup() as calls:  # at random times, so that they do not follow the turns
                while time.perf_counter() < start + seconds:
                    await asyncio.sleep(pauses.expovariate(2))
                    calls.create_task(short_request(waits))
            long.cancel()
            print(f"Beside {name}: {statistics.fmean(waits):.2f} s on average, {max(waits):.2f} s at worst.")
            print(f"  Training: {pace(ends, start, time.perf_counter())}.", flush=True)


async def frozen(folder):
    model = save_simulated_model(Path(folder, "model"), Durations(train=0.01))

    def trainer(name, cluster):
        options = {"actor.model_name_or_path": model, "ckpt.output_dir": f"{folder}/{name}", "cluster.device": "cpu"}
        options |= {"algo.advantage.estimator": "reinforce", "algo.kl.init_coef": 0}
        options |= {"rollout.batch_size": 1, "rollout.max_new_tokens": 4}
        return Trainer(Config(**options), prompts=["x"] * 9, reward=lambda sample: 1.0, cluster=cluster)

    async with simulated_cluster() as cluster, trainer("frozen", cluster) as victim, trainer("other", cluster) as other:
        await asyncio.gather(anext(victim.steps()), anext(other.steps()))
        runs.worker_processes(victim, "actor")[0].suspend()
        start = time.monotonic()
        stuck = asyncio.ensure_future(anext(victim.steps()))
        await asyncio.sleep(0.2)  # it now holds the devices
        await anext(other.steps())
        print(f"Simulated workers. A frozen one delayed another run by {time.monotonic() - start:.1f} s.")
        with contextlib.suppress(WorkerError):
            await stuck


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    benchmarks = {benchmark.__name__: benchmark for benchmark in (heartbeat, memory, burst, latency, frozen)}
    parser.add_argument("what", choices=benchmarks)
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(benchmarks[parser.parse_args().what](scratch))
