"""The workloads of versus_trl.py. Each is one of our configurations, from which TRL's is made too."""

import json
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from async_rlhf import Config
from scripts.benchmarks import random_models
from scripts.benchmarks.workloads import workload

DIGITS = str(Path(__file__).with_name("digits.py"))
OFFLINE_ROWS = {"sft": 16, "dpo": 8, "kto": 8}  # in a step
OFFLINE_MODEL, OFFLINE_END = "HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>"
# The tokens of a random prompt, and of a random answer. Those of the real ones are about as many.
RANDOM_PROMPT = {"gsm8k": 90, "sentiment": 8, "sft": 60, "dpo": 60, "kto": 60}
RANDOM_ANSWER = 120
# The options that trl_peer.py hands to TRL: in every workload, and in those that generate.
SHARED = "actor.model_name_or_path actor.adam.lr actor.adam.betas data.prompt_dataset train.batch_size"
SHARED_IN_GRPO = """
    rollout.batch_size rollout.n_samples_per_prompt rollout.max_new_tokens rollout.temperature algo.kl.init_coef
    train.max_steps data.input_key data.apply_chat_template reward.model_name_or_path reward.class_label
"""
# Ours alone. They change how a step is computed, and not what.
OUR_MEANS = """
    *.max_tokens_per_gpu *.micro_batch_size train.dynamic_batch_enable train.compile train.no_streaming train.colocate_*
    actor.gradient_checkpointing_enable rollout.engine rollout.max_sequences rollout.sync_bucket_mb *.offload
    ds.adam_offload ds.enable_sleep ds.experts_implementation vllm.gpu_memory_utilization vllm.enable_prefix_caching
    vllm.enforce_eager cluster.address cluster.*_timeout logger.* ckpt.save_steps
"""


@dataclass(frozen=True)
class Inputs:
    """Where a workload's model and rows come from."""

    folder: Path  # for the files that are made
    steps: int
    gsm8k: str = "openai/gsm8k:main"  # a hub name, or a JSON Lines file
    shapes: str | None = None  # of a random model, which replaces the workload's own and gets random rows

    def random_model(self, shapes):
        if not (path := self.folder / shapes).exists():
            random_models.save_model(shapes, path)
        return str(path)

    def write(self, name, rows):
        (path := self.folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    def questions(self, count):
        if Path(self.gsm8k).exists():
            return [json.loads(line) for line in Path(self.gsm8k).read_text().splitlines()[:count]]
        import datasets

        return list(datasets.load_dataset(*self.gsm8k.split(":"), split=f"train[:{count}]"))


def unshared(name, options):
    """Those of these options with which TRL would do other work than we do."""
    patterns = f"{SHARED} {OUR_MEANS} {'' if name in OFFLINE_ROWS else SHARED_IN_GRPO}".split()
    return [option for option in options if not any(fnmatchcase(option, pattern) for pattern in patterns)]


def configure(name, inputs, device, options=()):
    config = (_offline if name in OFFLINE_ROWS else _grpo)(name, inputs, dict(options))
    # Random weights are for machines that have nothing but torch and transformers.
    alone = {"cluster.address": "inline"} if inputs.shapes or name == "large" else {}
    return config.updated({"cluster.device": device} | alone | dict(options))


def _grpo(name, inputs, options):
    config = workload("sentiment" if name == "sentiment" else "gsm8k", inputs.gsm8k)
    if name == "large":
        sizes = {"rollout.batch_size": 16, "train.batch_size": 128, "rollout.max_new_tokens": 256}
        config = config.updated(sizes | {"actor.adam.lr": 1e-6})
    config = config.updated({"train.max_steps": inputs.steps} | options)
    if not (shapes := inputs.shapes or ("1.5B" if name == "large" else None)):
        return config
    length = config.rollout.max_new_tokens if name == "large" else RANDOM_PROMPT[name]
    prompts = random_models.random_texts(shapes, inputs.steps * config.rollout.batch_size, length)
    return config.updated(
        {
            "actor.model_name_or_path": inputs.random_model(shapes),
            "data.prompt_dataset": inputs.write(name, ({"input": prompt} for prompt in prompts)),
            "data.input_key": "input",
            "data.apply_chat_template": False,
            "reward.model_name_or_path": None,
            "reward.class_label": None,
            "reward.remote_url": DIGITS,
            "rollout.engine": "transformers",
        }
    )


def _offline(name, inputs, options):
    """In DPO, the rejected answer is the next row's. In KTO, every other row has a wrong answer and a thumb down."""
    count = inputs.steps * options.get("train.batch_size", OFFLINE_ROWS[name])
    if shapes := inputs.shapes:
        model, end = inputs.random_model(shapes), random_models.END
        prompts = [text + " " for text in random_models.random_texts(shapes, count, RANDOM_PROMPT[name])]
        answers = [text + end for text in random_models.random_texts(shapes, 2 * count, RANDOM_ANSWER, seed=1)]
    else:
        model, questions = OFFLINE_MODEL, inputs.questions(2 * count)
        prompts = [row["question"] + "\n" for row in questions[:count]]
        answers = [row["answer"] + OFFLINE_END for row in questions]
    rows = []
    for number, prompt in enumerate(prompts):
        good = number % 2 == 0
        responses = {
            "sft": {"completion": answers[number]},
            "dpo": {"chosen": answers[number], "rejected": answers[number + 1]},
            # No answer comes twice, which would let our packing share it with a twin.
            "kto": {"completion": answers[number if good else count + number], "label": good},
        }
        rows.append({"prompt": prompt, **responses[name]})
    return Config(
        algo={"name": name},
        model={"model_name_or_path": model},
        adam={"lr": 1e-5},
        lr_scheduler="constant",
        data={"dataset": inputs.write(name, rows), "input_template": "{}", "no_shuffle": True, "max_len": 1024},
        train={"batch_size": OFFLINE_ROWS[name], "max_epochs": 1},
    )
