"""Tokens per second of 32 concurrent streams over HTTP, beside those of `generate` on the same prompts.

    python -m scripts.benchmarks.streams [--model distilbert/distilgpt2]

The clients are OpenAI's own, in another process on the same machine. The two ways take turns, so that drift hits both.
"""

import argparse
import asyncio
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import openai

from async_rlhf import Config, Trainer
from testkit.servers import KEY, listening

PROMPTS = [f"Chapter {number}. Once upon a time" for number in range(32)]
TOKENS, ROUNDS, TARGET = 64, 3, 0.9


async def over_http(address, seed):
    async def stream(prompt):
        settings = {"max_tokens": TOKENS, "seed": seed, "stream": True, "stream_options": {"include_usage": True}}
        *_, last = [chunk async for chunk in await client.completions.create(model="m", prompt=prompt, **settings)]
        return last.usage.completion_tokens

    async with openai.AsyncOpenAI(base_url=f"{address}/v1", api_key=KEY) as client:
        start = time.perf_counter()
        return sum(await asyncio.gather(*map(stream, PROMPTS))) / (time.perf_counter() - start)


def clients(address, seed):
    return asyncio.run(over_http(address, seed))


async def direct(trainer, seed):
    start = time.perf_counter()
    replies = await trainer.generate(PROMPTS, max_new_tokens=TOKENS, seed=seed)
    return sum(len(reply.token_ids) for reply in replies) / (time.perf_counter() - start)


async def main(model, folder):
    config = Config(
        actor={"model_name_or_path": model, "lr_scheduler": "constant"},
        algo={"advantage": {"estimator": "reinforce"}, "kl": {"init_coef": 0}},
        data={"max_len": 512},
        ckpt={"output_dir": folder},
    )
    loop, speeds = asyncio.get_running_loop(), []
    trainer = Trainer(config, prompts=PROMPTS, reward=lambda sample: 0)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as others:
        async with trainer, listening(trainer.asgi(api_key=KEY)) as address:
            for seed in range(ROUNDS + 1):  # the first warms up
                speeds.append((await direct(trainer, seed), await loop.run_in_executor(others, clients, address, seed)))
    plain, streamed = (statistics.median(each) for each in zip(*speeds[1:], strict=True))
    print(f"generate: {plain:.0f} tokens per second. HTTP: {streamed:.0f}, or {streamed / plain:.0%}.")
    return int(streamed < TARGET * plain)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(asyncio.run(main(parser.parse_args().model, scratch)))
