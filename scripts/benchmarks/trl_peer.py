"""Trains one workload of versus_trl.py with TRL, and writes its timings as JSON."""

import json
import sys
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import datasets
import numpy as np
import torch
import transformers
import trl
import yaml

from scripts.benchmarks import digits
from scripts.benchmarks.trl_settings import Setting


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.time()


def read_rows(name):
    if Path(name).exists():
        return [json.loads(line) for line in Path(name).read_text().splitlines()]
    return datasets.load_dataset(*name.split(":"), split="train")


def load_reward(options, device, bf16):
    if not (name := options.get("model_name_or_path")):
        return lambda completions, **_: [
            digits.reward(SimpleNamespace(response=c if isinstance(c, str) else c[0]["content"])) for c in completions
        ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    dtype = torch.bfloat16 if bf16 else torch.float32
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=dtype).to(device).eval()

    @torch.no_grad()
    def positive(prompts, completions, **_):
        batch = tokenizer([p + c for p, c in zip(prompts, completions, strict=True)], padding=True, return_tensors="pt")
        logits = model(**batch.to(device)).logits.float()
        return logits.softmax(-1)[:, model.config.label2id[options["class_label"]]].tolist()

    return positive


class Clock(transformers.TrainerCallback):
    """Notes the time before the first step, and after each."""

    def __init__(self):
        self.marks = []

    def on_step_end(self, *args, **kwargs):
        self.marks.append(now())

    on_train_begin = on_step_end


def common_arguments(options, setting, folder, samples):
    adam = options["actor"]["adam"]
    if samples % setting.at_once:
        sys.exit(f"{setting}: a batch of {samples} cannot be split into parts of {setting.at_once}.")
    return {
        "output_dir": str(folder / "trl"),
        "use_cpu": options["cluster"]["device"] == "cpu",
        "bf16": setting.precision == "bf16",
        "model_init_kwargs": {"dtype": "bfloat16" if setting.precision == "bf16-weights" else "float32"},
        "gradient_checkpointing": False,
        "torch_compile": "compile" in setting.extras,
        "tf32": True if "tf32" in setting.extras else None,
        "per_device_train_batch_size": setting.at_once,
        "gradient_accumulation_steps": samples // setting.at_once,
        "optim": "adamw_torch_fused",
        "learning_rate": adam["lr"],
        "adam_beta1": adam["betas"][0],
        "adam_beta2": adam["betas"][1],
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def grpo_trainer(options, setting, folder, notes):
    """For each step, it adds to `notes` the seconds until generation and scoring have ended, and its tokens."""

    class TimedTrainer(trl.GRPOTrainer):
        def _generate(self, *args, **kwargs):
            start, result = now(), super()._generate(*args, **kwargs)
            notes["generated"].append(now() - start)
            return result

        def _generate_and_score_completions(self, inputs):
            start, batch = now(), super()._generate_and_score_completions(inputs)
            notes["scored"].append(now() - start)
            notes["tokens"].append(batch["completion_mask"].sum().item())
            notes["prompt_tokens"].append(batch["prompt_mask"].sum().item())
            return batch

    rollout, data, device = options["rollout"], options["data"], options["cluster"]["device"]
    arguments = trl.GRPOConfig(
        **common_arguments(options, setting, folder, rollout["batch_size"] * rollout["n_samples_per_prompt"]),
        disable_dropout=True,
        num_generations=rollout["n_samples_per_prompt"],
        max_completion_length=rollout["max_new_tokens"],
        temperature=rollout["temperature"],
        beta=options["algo"]["kl"]["init_coef"],
        max_steps=options["train"]["max_steps"],
        shuffle_dataset=False,
        use_vllm="vllm" in setting.extras,
        vllm_max_model_length=data["max_len"],
        cache_implementation="static" if "static" in setting.extras else None,
        use_transformers_continuous_batching="continuous" in setting.extras,
        # By default the cache would take half of the free memory.
        transformers_continuous_batching_config={
            "max_memory_percent": 0.1 if device == "cpu" else 0.3,
            "use_cuda_graph": "graphs" in setting.extras,
        },
    )
    texts = [row[data["input_key"]] for row in read_rows(data["prompt_dataset"])]
    prompts = [[{"role": "user", "content": text}] for text in texts] if data.get("apply_chat_template") else texts
    return TimedTrainer(
        model=options["actor"]["model_name_or_path"],
        reward_funcs=load_reward(options["reward"], device, setting.precision != "fp32"),
        args=arguments,
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
    )


def offline_trainer(name, options, setting, folder):
    arguments = getattr(trl, f"{name.upper()}Config")(
        **common_arguments(options, setting, folder, options["train"]["batch_size"]),
        train_sampling_strategy="sequential",
        num_train_epochs=1,
    )
    rows = datasets.Dataset.from_list(read_rows(options["data"]["prompt_dataset"]))
    if name == "kto":  # its trainer always shuffles, so it gets the order that this undoes
        rows = rows.select(np.random.default_rng(arguments.seed).permutation(len(rows)).argsort())
    kind = getattr(trl, f"{name.upper()}Trainer")
    return kind(model=options["actor"]["model_name_or_path"], args=arguments, train_dataset=rows)


def train(options, setting, folder):
    """The figures of `our_side.figures`, as far as TRL has them."""
    name, notes, clock = options["algo"]["name"], defaultdict(list), Clock()
    torch.backends.cuda.enable_cudnn_sdp("no-cudnn" not in setting.extras)
    if name in ("sft", "dpo", "kto"):
        trainer = offline_trainer(name, options, setting, folder)
    else:
        trainer = grpo_trainer(options, setting, folder, notes)
    trainer.add_callback(clock)
    trainer.train()
    seconds = fmean(end - start for start, end in pairwise(clock.marks[1:]))
    history = [line for line in trainer.state.log_history if "loss" in line]
    result = {
        "started": clock.marks[0],
        "step_seconds": seconds,
        "float32_weights": all(weight.dtype == torch.float32 for weight in trainer.model.parameters()),
        "threads": torch.get_num_threads(),
        "version": trl.__version__,
    }
    if options["cluster"]["device"] == "cuda":
        result["gpu_gib"] = torch.cuda.max_memory_allocated() / 2**30
    if not notes:
        return result | {"losses": [line["loss"] for line in history]}
    generated, scored, tokens, prompt_tokens = (
        fmean(notes[name][1:]) for name in ("generated", "scored", "tokens", "prompt_tokens")
    )
    return result | {
        "phases": {"generation": generated, "scoring": scored - generated, "update": seconds - scored},
        "tokens": tokens,
        "prompt_tokens": prompt_tokens,
        **{name: fmean(line[name] for line in history[1:]) for name in ("kl", "reward")},
    }


def main(recipe, output, setting):
    result = train(yaml.safe_load(Path(recipe).read_text()), Setting.parse(setting), Path(output).parent)
    Path(output).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
