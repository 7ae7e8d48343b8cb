"""Times an update on episodes whose history drops their thoughts: as prefix trees, and with only the prompt shared.

    python -m scripts.benchmarks.branching

Both updates start from the same weights. Their gradient norms are shown, so that it can be seen that they agree.
"""

import argparse
import sys
import time
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np

from async_rlhf import Config
from async_rlhf.models.compute import packing
from async_rlhf.models.compute.prefixes import PrefixTree
from async_rlhf.models.device import Device
from async_rlhf.models.roles.actor import Actor
from async_rlhf.types import Experience, TokenSequence, Trajectory
from testkit.training import train_step

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, EPISODES, TURNS, BUDGET = 256, 4, 16, 1536
PART = 16  # the tokens of a thought, of a reply and of an observation
TARGET = 3


def episode(rng, prompt, turns, advantage):
    history, sequences = prompt, []
    for thought, reply, observation in rng.integers(100, 40_000, (turns, 3, PART), np.int32):
        arrays = {"log_probs": np.zeros(2 * PART, np.float32)}
        sequences.append(TokenSequence.of_reply(history, np.append(thought, reply), arrays))
        history = np.concatenate([history, reply, observation])
    return Experience(Trajectory(sequences), np.full(turns * 2 * PART, advantage, np.float32))


def tree_of_the_prompt(sequences):
    order, shared, added = PrefixTree.of(sequences)
    return PrefixTree(order, shared.clip(max=PROMPT), added + (shared - PROMPT).clip(min=0))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--gpu", action="store_true")
    args = parser.parse_args()
    config = Config(
        actor={"model_name_or_path": args.model, "adam": {"lr": 1e-30}, "lr_scheduler": "constant"},
        algo={"advantage": {"estimator": "group_norm"}, "kl": {"init_coef": 0}},
        rollout={"n_samples_per_prompt": EPISODES},
        train={"max_tokens_per_gpu": BUDGET},
    )
    actor, fed = Actor(config, Device.detect(config, args.gpu), None), []
    actor.network.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel()))
    rng = np.random.default_rng(0)
    prompt = rng.integers(100, 40_000, PROMPT, np.int32)
    experiences = [episode(rng, prompt, TURNS, (-1) ** number) for number in range(EPISODES)]
    train_step(actor, experiences[:1])  # the first update also makes the optimizer's state

    print("| shared | micro-batches | tokens | seconds | gradient norm |\n|---|--:|--:|--:|--:|")
    only_prompt = mock.patch.object(packing, "PrefixTree", SimpleNamespace(of=tree_of_the_prompt))
    ways = {"every prefix": nullcontext(), "the prompt": only_prompt}
    seconds = []
    for name, sharing in ways.items():
        fed.clear()
        started = time.monotonic()
        with sharing:
            norm = train_step(actor, experiences)["actor_grad_norm"]
        seconds.append(time.monotonic() - started)
        print(f"| {name} | {len(fed)} | {sum(fed):,} | {seconds[-1]:.1f} | {norm:.4f} |", flush=True)
    print(f"Trees are {seconds[1] / seconds[0]:.1f} times as fast. The target is {TARGET}.")
    return int(seconds[1] < TARGET * seconds[0])


if __name__ == "__main__":
    sys.exit(main())
