"""Times an update of a random Qwen3.5, three of whose four layers are recurrent: packed, and one sample at a time.

    python -m scripts.benchmarks.hybrid

Both start from the same weights. Their gradient norms are shown, so that it can be seen that they agree.
"""

import argparse
import statistics
import sys
import tempfile
import time

import numpy as np
import torch
import transformers

from async_rlhf import Config
from async_rlhf.models.device import Device
from async_rlhf.models.roles.actor import Actor
from async_rlhf.types import Experience, TokenSequence, Trajectory
from testkit.training import train_step

SAMPLES, PROMPT, RESPONSE, VOCABULARY = 64, 16, 16, 8192
REPEATS, TARGET = 3, 2
# Qwen3.5-0.8B's proportions, at half its width.
SIZES = {"num_hidden_layers": 8, "hidden_size": 512, "intermediate_size": 1792, "vocab_size": VOCABULARY}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256}
SIZES |= {"linear_num_key_heads": 8, "linear_num_value_heads": 8}


def experiences():
    """No two share a prefix."""
    zeros, made = np.zeros(RESPONSE, np.float32), []
    for number, tokens in enumerate(np.random.default_rng(0).integers(VOCABULARY, size=(SAMPLES, PROMPT + RESPONSE))):
        prompt, response = np.split(np.int32([number, *tokens[1:]]), [PROMPT])
        trajectory = Trajectory([TokenSequence.of_reply(prompt, response, {"log_probs": zeros})])
        made.append(Experience(trajectory, zeros + (-1) ** number))
    return made


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", action="store_true")
    args = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**SIZES)).save_pretrained(folder)
        config = Config(
            actor={"model_name_or_path": folder, "adam": {"lr": 1e-30}, "lr_scheduler": "constant"},
            algo={"advantage": {"estimator": "reinforce"}, "kl": {"init_coef": 0}},
        )
        actor, batch = Actor(config, Device.detect(config, args.gpu), None), experiences()
    assert actor.network.packs
    train_step(actor, batch)  # the first update also makes the optimizer's state

    seconds, norms = {True: [], False: []}, {}
    for packs in [True, False] * REPEATS:
        actor.network.packs, started = packs, time.monotonic()
        norms[packs] = train_step(actor, batch)["actor_grad_norm"]
        seconds[packs].append(time.monotonic() - started)
    packed, alone = map(statistics.median, seconds.values())
    print("| samples | seconds | gradient norm |\n|---|--:|--:|")
    print(f"| packed | {packed:.2f} | {norms[True]:.4f} |\n| one at a time | {alone:.2f} | {norms[False]:.4f} |")
    print(f"Packs are {alone / packed:.1f} times as fast. The target is {TARGET}.")
    return int(alone < TARGET * packed)


if __name__ == "__main__":
    sys.exit(main())
