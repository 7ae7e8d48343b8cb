"""Training on one GPU, without Ray or vLLM: speed beside TRL's, and memory beside the plan's estimate.

    python -m scripts.benchmarks.gpu speed [--model 1.5B]
    python -m scripts.benchmarks.gpu memory [--model 1.5B] [OPTIONS OF async-rlhf train]

The models have Qwen2.5's shapes and random weights, so nothing is downloaded and every response has its full length.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

from async_rlhf import Config, Trainer
from async_rlhf.placement.plan.memory import GIB
from scripts.benchmarks.versus_trl import measure_trl, show
from scripts.benchmarks.workloads import measure

SHAPE = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
MODELS = {"tiny": (64, 96, 2, 2, 1), "0.5B": (896, 4864, 24, 14, 2), "1.5B": (1536, 8960, 28, 12, 2)}
VOCABULARY = 151936


def save_model(name, folder):
    """Its tokens are the words w2, w3 and so on."""
    words = {"<pad>": 0, "</s>": 1} | {f"w{number}": number for number in range(2, VOCABULARY)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")
    tokenizer.save_pretrained(folder)
    shape = dict(zip(SHAPE, MODELS[name], strict=True))
    settings = transformers.LlamaConfig(
        vocab_size=VOCABULARY, pad_token_id=0, eos_token_id=1, tie_word_embeddings=True, **shape
    )
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()


def workload(name, folder, prompts=16, length=256):
    """GRPO with a KL loss on `prompts` x 8 samples, whose prompts and responses have `length` tokens each."""
    save_model(name, folder / "model")
    rows = np.random.default_rng(0).integers(2, VOCABULARY, (16 * prompts, length))
    lines = [json.dumps({"input": " ".join(f"w{number}" for number in row)}) + "\n" for row in rows]
    (folder / "prompts.jsonl").write_text("".join(lines))
    return Config(
        actor={"model_name_or_path": str(folder / "model"), "lr_scheduler": "constant", "lr_warmup_ratio": 0},
        reward={"remote_url": str(Path(__file__).with_name("digits.py"))},
        data={"prompt_dataset": str(folder / "prompts.jsonl"), "no_shuffle": True, "max_len": 2 * length},
        algo={"advantage": {"estimator": "group_norm"}, "kl": {"estimator": "k3", "use_loss": True}},
        rollout={"batch_size": prompts, "n_samples_per_prompt": 8, "max_new_tokens": length, "engine": "transformers"},
        train={"batch_size": 8 * prompts, "max_steps": 3},
        cluster={"address": "inline", "device": "cuda" if torch.cuda.is_available() else "cpu"},
        ckpt={"output_dir": str(folder / "run")},
    )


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


WATCHED = "timing/", "mfu", "logprob_gap", "kl", "actor_grad_norm"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["speed", "memory"])
    parser.add_argument("--model", choices=MODELS, default="1.5B")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--options", type=json.loads, default={}, help='such as {"ds.lora.rank": 16}')
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = workload(args.model, folder, args.prompts, args.length).updated(args.options)
        if args.benchmark == "speed":
            show({"async_rlhf": measure(config, folder), "TRL": measure_trl(config, folder)})
            return
        (folder / "options.json").write_text(json.dumps(config.to_dict()))
        subprocess.run([sys.executable, "-m", "async_rlhf", "train", "--config", folder / "options.json", "--dry-run"])
        asyncio.run(memory(config))


if __name__ == "__main__":
    main()
