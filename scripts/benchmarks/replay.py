"""What routing replay does to `logprob_gap` in bf16, and what it costs, through the real trainer.

A random Qwen3-MoE with 128 experts, of which a token takes 8, is trained for a few steps with replay and without.
It is small on a CPU, and has 0.3 billion parameters with `--gpu`. Options of the trainer may follow.
"""

import argparse
import asyncio
import sys
import tempfile
from statistics import fmean

from async_rlhf import Config, train
from testkit import routing, runs

SMALL = {"num_hidden_layers": 6, "hidden_size": 128, "moe_intermediate_size": 32, "initializer_range": 0.08}
STEPS = 4  # the first is left out of the times


async def measure(config, label):
    await train(config, prompts=runs.prompts(config.rollout.batch_size * STEPS), reward=runs.letters)
    steps = runs.lines(config, "metrics")
    gap, rerouted = (fmean(step.get(name, 0) for step in steps) for name in ("logprob_gap", "rerouted_tokens"))
    times = ", ".join(
        f"{name} {fmean(step[f'timing/{name}'] for step in steps[1:]):.2f} s" for name in ("generation", "ppo_train")
    )
    share = f", rerouted_tokens {rerouted:.3f}" * config.replays_routing
    print(f"{label}: logprob_gap {gap:.4f}{share}, first kl {steps[0]['kl']:.1e}; {times}", flush=True)
    return gap


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    arguments, rest = parser.parse_known_args()
    changes = dict(zip((flag.lstrip("-") for flag in rest[::2]), rest[1::2], strict=True))
    device = {"device": "cuda"} if arguments.gpu else {"device": "cpu", "cpu_dtype": "bf16"}
    with tempfile.TemporaryDirectory() as folder:
        model = routing.save(f"{folder}/model", **routing.MID_SIZED | ({} if arguments.gpu else SMALL))
        config = Config(
            actor={"model_name_or_path": model},
            algo={"advantage": {"estimator": "group_norm"}},
            data={"max_len": 128},
            rollout={"engine": "transformers", "batch_size": 4, "n_samples_per_prompt": 8, "max_new_tokens": 32},
            cluster={"address": "inline", **device},
        ).updated(changes)
        without, replayed = [
            await measure(config.updated({"actor.no_routing_replay": off, "ckpt.output_dir": f"{folder}/{off}"}), label)
            for off, label in ((True, "without replay"), (False, "with replay"))
        ]
    print(f"Replay leaves {replayed / without:.2f} of the gap." if without else "There is no gap to close.")
    return int(replayed > without)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
