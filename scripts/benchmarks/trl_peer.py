"""Trains one of our recipes with TRL's GRPOTrainer, for versus_trl.py, and writes its timings as JSON."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import datasets
import torch
import transformers
import trl
import yaml

from scripts.benchmarks import digits

GPU_MICRO_BATCH = 16  # samples


def load_rows(data):
    name = data["prompt_dataset"]
    if Path(name).exists():
        rows = [json.loads(line) for line in Path(name).read_text().splitlines()]
    else:
        rows = datasets.load_dataset(*name.split(":"), split="train")
    texts = [row[data["input_key"]] for row in rows]
    chats = [[{"role": "user", "content": text}] for text in texts]
    return datasets.Dataset.from_dict({"prompt": chats if data["apply_chat_template"] else texts})


def load_reward(options):
    if not (name := options["model_name_or_path"]):
        return lambda completions, **_: [
            digits.reward(SimpleNamespace(response=c if isinstance(c, str) else c[0]["content"])) for c in completions
        ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()

    @torch.no_grad()
    def positive(prompts, completions, **_):
        batch = tokenizer([p + c for p, c in zip(prompts, completions, strict=True)], padding=True, return_tensors="pt")
        return model(**batch).logits.softmax(-1)[:, model.config.label2id[options["class_label"]]].tolist()

    return positive


class TimedTrainer(trl.GRPOTrainer):
    steps: list[dict[str, float]]

    def _generate(self, *args, **kwargs):
        start = time.time()
        result = super()._generate(*args, **kwargs)
        self.steps[-1]["generation"] = time.time() - start
        return result

    def _generate_and_score_completions(self, inputs):
        self.steps.append({"start": time.time()})
        batch = super()._generate_and_score_completions(inputs)
        self.steps[-1] |= {"scored": time.time(), "tokens": batch["completion_mask"].sum().item()}
        return batch


def main(recipe, result):
    options = yaml.safe_load(Path(recipe).read_text())
    rollout, gpu = options["rollout"], options["cluster"]["device"] == "cuda"
    samples = rollout["batch_size"] * rollout["n_samples_per_prompt"]
    at_once = min(samples, GPU_MICRO_BATCH) if gpu else samples
    arguments = trl.GRPOConfig(
        output_dir=str(Path(result).parent / "trl"),
        use_cpu=not gpu,
        bf16=gpu,
        gradient_checkpointing=False,
        disable_dropout=True,
        model_init_kwargs={"dtype": "float32"},
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=samples // at_once,
        num_generations=rollout["n_samples_per_prompt"],
        max_completion_length=rollout["max_new_tokens"],
        temperature=rollout["temperature"],
        beta=options["algo"]["kl"]["init_coef"],
        learning_rate=options["actor"]["adam"]["lr"],
        lr_scheduler_type="constant",
        max_steps=options["train"]["max_steps"],
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
    )
    trainer = TimedTrainer(
        model=options["actor"]["model_name_or_path"],
        reward_funcs=load_reward(options["reward"]),
        args=arguments,
        train_dataset=load_rows(options["data"]),
    )
    trainer.steps = []
    trainer.train()
    Path(result).write_text(
        json.dumps({"steps": trainer.steps, "end": time.time(), "threads": torch.get_num_threads()})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
