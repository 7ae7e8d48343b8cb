"""Every comparison with TRL, on the same models, rows and threads, with each of our phases beside its floor.

    pip install '.[benchmark]'
    python -m scripts.benchmarks.versus_trl                                # all of them
    python -m scripts.benchmarks.versus_trl gsm8k --vllm-python .venv-vllm/bin/python
    python -m scripts.benchmarks.versus_trl sentiment --ours bf16 --trl bf16+8 fp32+32+static
    python -m scripts.benchmarks.versus_trl large                          # for a GPU; it downloads nothing

It uses a GPU if there is one. Times are seconds per step, and leave out the first step. The time to start includes
the download of a model that is not on disk yet. A shared machine's speed drifts, so the settings take turns for
several rounds, and the tables have each one's median run.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import torch

from async_rlhf.models.compute.flops import peak_flops
from async_rlhf.models.device import cpu_has_bfloat16
from scripts.benchmarks import compared, floors, trl_settings
from scripts.benchmarks.comparison_tables import OURS, label, summary
from scripts.benchmarks.random_models import SHAPES
from scripts.benchmarks.trl_settings import Setting
from scripts.benchmarks.workloads import ProgramError, watch, write_recipe

WORKLOADS = "gsm8k", "sentiment", "async", "sft", "dpo", "kto", "large"
NO_ASYNC_PEER = """\
Not compared: TRL 1.21's AsyncGRPOTrainer needs GPUs and a vLLM server. On a CPU its constructor fails, since it
asks CUDA for the device's name. Beyond that, its attention is FlashAttention's GPU kernel, and it sends its weights
over NCCL to a vLLM server on another GPU."""
# TRL and vLLM report their use, and vLLM finds its own address by a route to a public one.
PRIVATE = {"HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
VLLM_ON_A_CPU = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_AOT_COMPILE": "0",
    "TORCHDYNAMO_DISABLE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def run(module, config, *arguments, python=sys.executable, variables=None):
    """Train in a process of its own."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        output = folder / "result.json"
        command = [python, "-m", f"scripts.benchmarks.{module}", write_recipe(config, folder), output, *arguments]
        try:
            began, peak = watch(command, folder / "log", os.environ | (variables or {}))
        except ProgramError as error:
            return {"error": str(error)}
        result = {"losses": []} | json.loads(output.read_text())
    return result | {"peak_gib": peak, "startup_seconds": result["started"] - began}


def run_ours(name, config, precision):
    device = config.cluster.device
    result = run("our_side", config.updated({"cluster.cpu_dtype": precision} if device == "cpu" else {}))
    if "error" in result:
        return result
    policy, judge = floors.Weights.of_policy(config.actor.model_name_or_path), config.reward.model_name_or_path
    offline = name in compared.OFFLINE_ROWS
    sharing = (2 if name == "dpo" else 1) if offline else config.rollout.n_samples_per_prompt
    tokens = sharing, result["prompt_tokens"], result["tokens"]
    counted = floors.operations(name, policy, judge and floors.Weights.of_classifier(judge), *tokens)
    rates = floors.Rates.measure(policy, None if offline else round(result["samples"]), device, precision)
    torch.cuda.empty_cache()
    return result | {
        "operations": counted,
        "rates": dataclasses.asdict(rates),
        "floors": floors.floors(counted, rates, policy, *tokens, result["samples"]),
        "peak_flops": peak_flops(torch.device(device)),
    }


def run_trl(config, setting, vllm_python):
    variables = {"GLIBC_TUNABLES": ""}
    if "heap" in setting.extras:
        from async_rlhf.cluster.ray_backend import ALLOCATOR

        variables["GLIBC_TUNABLES"] = ALLOCATOR
    if "vllm" not in setting.extras:
        return run("trl_peer", config, str(setting), variables=variables)
    probe = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('vllm'))"
    if subprocess.run([vllm_python, "-c", probe]).returncode:
        return {"error": f"{vllm_python} has no vLLM. Name one that has with --vllm-python."}
    variables |= VLLM_ON_A_CPU if config.cluster.device == "cpu" else {}
    return run("trl_peer", config, str(setting), python=vllm_python, variables=variables)


def compare(name, args, inputs):
    """Yields the result of each run."""
    config = compared.configure(name, inputs, args.device, args.options)
    if args.trl != [] and name not in compared.OFFLINE_ROWS:
        samples = config.rollout.batch_size * config.rollout.n_samples_per_prompt
        if config.train.batch_size < samples:
            sys.exit(f'TRL updates once on all samples of a step. Add "train.batch_size": {samples} to --options.')
    about = {
        "workload": name,
        "device": args.device,
        "steps": args.steps,
        "shapes": args.random,
        "options": args.options,
    }
    contenders = map(Setting.parse, trl_settings.CONTENDERS[args.device][name])
    if args.device == "cpu" and not cpu_has_bfloat16():
        contenders = (dataclasses.replace(setting, precision="fp32") for setting in contenders)
    settings = list(contenders) if args.trl is None else args.trl
    for _ in range(args.rounds):
        for precision in args.ours:
            yield about | {"side": OURS, "setting": precision} | run_ours(name, config, precision)
        for setting in settings:
            yield about | {"side": "TRL", "setting": str(setting)} | run_trl(config, setting, args.vllm_python)


def parse_arguments():
    words = trl_settings.PRECISIONS | trl_settings.EXTRAS
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="A setting of TRL is a precision, the samples at a time and any extras, joined by +:\n"
        + "\n".join(f"  {word:14}{meaning}" for word, meaning in words.items()),
    )
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"{', '.join(WORKLOADS)}; left out, all that suit the device")
    add("--ours", nargs="*", choices=floors.DTYPES, help="our precisions; left out, all that the device has")
    add("--trl", nargs="*", type=Setting.parse, metavar="SETTING", help="left out, those that can be its fastest")
    add("--steps", type=int, default=3)
    add("--rounds", type=int, default=3, help="runs of each setting")
    add("--gsm8k", default=compared.Inputs.gsm8k, help="a hub name, or a JSON Lines file")
    add("--random", choices=SHAPES, help="random weights of these shapes, random rows, no reward model and no Ray")
    add("--options", type=json.loads, default={}, help='ours, from which TRL gets its own: {"train.batch_size": 8}')
    add("--vllm-python", default=sys.executable, help="for the settings with vllm: a Python that has it, and TRL")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--output", type=Path, default=Path("runs/versus_trl.jsonl"), help="each run adds a line as it ends")
    args = parser.parse_args()
    gpu = args.device == "cuda"
    if unknown := [name for name in args.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]}: choose from {', '.join(WORKLOADS)}")
    if args.steps < 2:
        parser.error("--steps must be at least 2, since the first step is not timed")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if gpu and "fp32" in (args.ours or ()):
        parser.error("we do not compute in fp32 on a GPU")
    if args.ours is None:
        args.ours = ["bf16"] if gpu else ["fp32", "bf16"] if cpu_has_bfloat16() else ["fp32"]
    args.workloads = args.workloads or [name for name in WORKLOADS if gpu or name != "large"]
    for name in args.workloads if args.trl != [] else ():
        if unshared := compared.unshared(name, args.options):
            parser.error(
                f"TRL does not get {', '.join(unshared)} in {name}, so the two sides might not do the same work. "
                "Leave that out of --options, or time our side alone, by --trl with no setting."
            )
    return args


def main():
    args, failed = parse_arguments(), False
    # Our workers take all the cores, so TRL and the rates get them too, whatever the caller's variables say.
    threads = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False))
    torch.set_num_threads(threads)
    os.environ |= PRIVATE | {"OMP_NUM_THREADS": str(threads)}
    args.output.parent.mkdir(parents=True, exist_ok=True)
    print(torch.cuda.get_device_name() if args.device == "cuda" else f"CPU, {threads} threads")
    with tempfile.TemporaryDirectory() as folder:
        inputs = compared.Inputs(Path(folder), args.steps, args.gsm8k, args.random)
        for name in args.workloads:
            print(f"\n## {name}\n", flush=True)
            if name == "async":
                print(NO_ASYNC_PEER)
                continue
            results = []
            for result in compare(name, args, inputs):
                results.append(result)
                with args.output.open("a") as file:
                    print(json.dumps(result), file=file)
                failed |= "error" in result
                outcome = result.get("error") or f"{result['step_seconds']:.2f} s a step"
                print(f"{label(result)}: {outcome}", file=sys.stderr, flush=True)
            print("", *summary(results), sep="\n", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
