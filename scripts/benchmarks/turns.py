"""How the generation time of an agent's episodes grows with their turns, through the real trainer.

A tiny Llama plays 6 episodes of 20 turns, and of 200. A turn samples 4 tokens and observes 16.
Options of the trainer may follow, as in `python -m scripts.benchmarks.turns --cluster.address inline`.
"""

import asyncio
import statistics
import sys
import tempfile

import numpy as np

from async_rlhf import Config, train
from testkit import runs, tiny

TURNS = (20, 200)
SAMPLED, OBSERVED = 4, 16
STEPS = 6  # the first warms up
TARGET = 20


async def agent(episode):
    while episode.turns_left:
        reply = await episode.generate()
        await episode.observe(np.random.default_rng(reply.token_ids).integers(4, 64, OBSERVED))
    return float(reply.token_ids[-1] % 2)


async def generation_seconds(model, folder, turns, changes):
    config = Config(
        actor={"model_name_or_path": model},
        agent={"max_turns": turns},
        algo={"advantage": {"estimator": "group_norm"}, "kl": {"init_coef": 0}},
        data={"max_len": 4096},
        rollout={"batch_size": 3, "n_samples_per_prompt": 2, "max_new_tokens": SAMPLED},
        ckpt={"output_dir": f"{folder}/{turns}"},
        cluster={"device": "cpu"},
    ).updated(changes)
    await train(config, prompts=runs.prompts(3 * STEPS), agent=agent)
    steps = runs.lines(config, "metrics")[1:]
    seconds = statistics.median(step["timing/generation"] for step in steps)
    gap = max(step["logprob_gap"] for step in steps)
    print(f"{turns} turns: {seconds:.2f} s a step, {1000 * seconds / turns:.1f} ms a turn; logprob_gap {gap:.0e}")
    return seconds


async def main():
    changes = dict(zip((flag.lstrip("-") for flag in sys.argv[1::2]), sys.argv[2::2], strict=True))
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.save_model(f"{folder}/model", max_position_embeddings=4096)
        few, many = [await generation_seconds(model, folder, turns, changes) for turns in TURNS]
    print(f"Ten times the turns take {many / few:.1f} times the generation time. The target is {TARGET}.")
    return int(many > TARGET * few)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
