"""Loads a million prompts and a tenth of that, each in a fresh process, and prints time and peak memory.

python -m scripts.benchmarks.prompts [--rows 1000000] [--format jsonl] [--tokenizer distilbert/distilgpt2]
"""

import argparse
import asyncio
import csv
import json
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from async_rlhf.config import Config
from async_rlhf.data import SetFeed, load_prompts

BEAT = 0.01


def write_rows(path: Path, count: int) -> None:
    draw = random.Random(0).randrange
    pairs = ((draw(1000), draw(1000)) for _ in range(count))
    rows = (
        {"input": f"A shop has {a} apples and buys {b} more. How many apples does it have now?", "answer": str(a + b)}
        for a, b in pairs
    )
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["input", "answer"])
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


async def load(path: Path, tokenizer_name: str) -> str:
    """Measure the way to the first shuffled batch, beside a heartbeat on the event loop."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    data = {"prompt_dataset": str(path), "label_key": "answer"}
    config = Config(actor={"model_name_or_path": tokenizer_name}, data=data)

    async def first_batch() -> None:
        prompts = await asyncio.to_thread(load_prompts, config, tokenizer, 1024)
        await SetFeed(prompts, config).take(1024)
        await asyncio.to_thread(prompts.close)

    process = psutil.Process()
    before = peak = process.memory_info().rss
    start, cpu_start, lags = time.perf_counter(), time.process_time(), []
    loading = asyncio.create_task(first_batch())
    while not loading.done():
        asleep = time.perf_counter()
        await asyncio.sleep(BEAT)
        lags.append(time.perf_counter() - asleep - BEAT)
        peak = max(peak, process.memory_info().rss)
    await loading
    lags.sort()
    return (
        f"{time.perf_counter() - start:.1f} | {time.process_time() - cpu_start:.1f} | {(peak - before) / 2**20:.0f} | "
        f"{lags[int(len(lags) * 0.99)] * 1e3:.0f} | {lags[-1] * 1e3:.0f}"
    )


def measure(path: Path, tokenizer_name: str) -> str:
    return asyncio.run(load(path, tokenizer_name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--format", choices=["jsonl", "csv"], default="jsonl")
    parser.add_argument("--tokenizer", default="distilbert/distilgpt2")
    args = parser.parse_args()
    print("| prompts | seconds | CPU seconds | peak added memory, MiB | loop lag p99, ms | worst lag, ms |")
    print("|---|---|---|---|---|---|")
    for count in (args.rows // 10, args.rows):
        spawn = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as pool:
            path = Path(folder, f"prompts.{args.format}")
            write_rows(path, count)
            print(f"| {count:,} | {pool.submit(measure, path, args.tokenizer).result()} |", flush=True)


if __name__ == "__main__":
    main()
