"""SFT or DPO on GSM8K's questions and answers, with this project and then with TRL, at each of its micro-batch sizes.

    pip install '.[benchmark]'
    python -m scripts.benchmarks.offline sft [--gsm8k train.jsonl]
    python -m scripts.benchmarks.offline dpo

In DPO, the rejected answer is the next row's. Both trainers get the same texts in the same order, and their losses are
shown, so that it can be seen that they compute the same.
"""

import argparse
import json
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from async_rlhf import Config
from scripts.benchmarks.workloads import watch, write_recipe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = {"sft": 16, "dpo": 8}
END = "<|im_end|>"


def write_rows(name, source, count, path):
    if Path(source).exists():
        rows = [json.loads(line) for line in Path(source).read_text().splitlines()]
    else:
        import datasets

        rows = list(datasets.load_dataset(*source.split(":"), split="train"))
    with path.open("w") as file:
        for row, following in pairwise(rows[: count + 1]):
            answer, other = row["answer"] + END, following["answer"] + END
            responses = {"completion": answer} if name == "sft" else {"chosen": answer, "rejected": other}
            print(json.dumps({"prompt": row["question"] + "\n", **responses}), file=file)


def ours(name, folder, changes):
    config = Config(
        algo={"name": name},
        model={"model_name_or_path": MODEL},
        adam={"lr": 1e-5},
        lr_scheduler="constant",
        data={"dataset": str(folder / "rows.jsonl"), "input_template": "{}", "no_shuffle": True, "max_len": 1024},
        train={"batch_size": ROWS[name], "max_epochs": 1},
        cluster={"device": "cpu"},
    ).updated(changes)
    _, peak = watch(
        [sys.executable, "-m", "async_rlhf", name, "--config", write_recipe(config, folder)], folder / "log"
    )
    steps = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    events = [e for e in json.loads((folder / "run/trace.json").read_text())["traceEvents"] if e.get("cat") == "work"]
    # The reference works ahead, so the time runs from its second batch at the latest.
    later = [e for e in events if e["args"]["step"] > 1 and e["name"] in ("ref.forward", "actor.train")]
    seconds = (max(e["ts"] + e["dur"] for e in later) - min(e["ts"] for e in later)) / 1e6
    early = [e for e in events if e["args"]["step"] == 1 and e["name"] == "actor.train"]
    seconds -= sum(e["dur"] for e in early if e["ts"] > min(each["ts"] for each in later)) / 1e6
    return seconds / (len(steps) - 1), peak, [step["loss"] for step in steps]


def theirs(name, folder, micro_batch):
    command = [sys.executable, "-m", __spec__.name, name, "--peer", folder, "--micro-batches", str(micro_batch)]
    _, peak = watch(command, folder / "log")
    ends, losses = json.loads((folder / "trl.json").read_text())
    return (ends[-1] - ends[0]) / (len(ends) - 1), peak, losses


def run_peer(name, folder, micro_batch):
    import datasets
    import transformers
    import trl

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            ends.append(time.time())

    arguments = (trl.SFTConfig if name == "sft" else trl.DPOConfig)(
        output_dir=str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=ROWS[name] // micro_batch,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        learning_rate=1e-5,
        adam_beta2=0.95,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    rows = datasets.Dataset.from_list([json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()])
    kind = trl.SFTTrainer if name == "sft" else trl.DPOTrainer
    trainer = kind(model=MODEL, args=arguments, train_dataset=rows, callbacks=[Clock()])
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    (folder / "trl.json").write_text(json.dumps([ends, losses]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=ROWS)
    parser.add_argument("--gsm8k", default="openai/gsm8k:main", help="a hub name, or a JSON Lines file")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--micro-batches", type=int, nargs="*", default=[1, 2, 4, 8], help="TRL's sizes to try")
    parser.add_argument("--options", type=json.loads, default={}, help='ours, such as {"cluster.address": "inline"}')
    parser.add_argument("--peer", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        return run_peer(args.name, args.peer, *args.micro_batches)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_rows(args.name, args.gsm8k, args.steps * ROWS[args.name], folder / "rows.jsonl")
        print("| | seconds per step | peak GiB | losses |\n|---|---|---|---|")
        for size in (None, *args.micro_batches):
            seconds, peak, losses = theirs(args.name, folder, size) if size else ours(args.name, folder, args.options)
            label, shown = f"TRL, {size} at a time" if size else "async_rlhf", " ".join(f"{x:.3f}" for x in losses)
            print(f"| {label} | {seconds:.2f} | {peak:.2f} | {shown} |", flush=True)
    return None


if __name__ == "__main__":
    main()
