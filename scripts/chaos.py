"""Kills a random worker or the driver, again and again, and checks that the run loses nothing.

    python -m scripts.chaos --kills 30 --seed 0

A tiny model trains through the command line, on the embedded Ray. Kills come during a save, during a weight sync, or
at a random time. After each one the run must go on, and every checkpoint must be whole. At the end it must have the
weights and the samples of an unbroken run.
"""

import argparse
import contextlib
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from async_rlhf import Config
from async_rlhf.checkpoints.manifest import read_manifest
from async_rlhf.checkpoints.store import CheckpointStore
from tests import runs, tiny

VICTIMS = ("driver", "actor", "ref", "rollout")
MOMENTS = ("save", "sync", "any time")
HANG = 180  # seconds without progress
DRIVER = """
import sys
from async_rlhf import Trainer, cli
Trainer._host = "scripts.chaos_host:PausingHost"
sys.exit(cli.main(sys.argv[1:]))
"""


def prepare(folder: Path, steps: int) -> list[str]:
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"input": text}) + "\n" for text in runs.prompts(10)))
    (folder / "reward.py").write_text("def reward(sample):\n    return sum(map(str.isalpha, sample.response))\n")
    flags = f"""
        --algo.advantage.estimator group_norm --rollout.batch_size 4 --rollout.n_samples_per_prompt 4
        --rollout.max_new_tokens 6 --actor.adam.lr 1e-4 --train.num_episodes {steps} --train.max_steps {steps}
        --logger.samples_per_step -1 --cluster.device cpu --rollout.sync_bucket_mb 1
    """.split()
    paths = {
        "--actor.model_name_or_path": tiny.save_model(folder / "model", intermediate_size=2048),
        "--data.prompt_dataset": folder / "prompts.jsonl",
        "--reward.remote_url": folder / "reward.py",
    }
    return [*flags, *map(str, itertools.chain(*paths.items()))]


class Subject:
    """The run that is being broken."""

    def __init__(self, folder: Path, flags: list[str]) -> None:
        self.flags = [*flags, "--ckpt.output_dir", str(folder / "run"), "--ckpt.load_enable", "--ckpt.save_steps", "2"]
        self.flags += ["--ckpt.max_num", "1", "--actor.num_gpus_per_node", "1", "--cluster.max_restarts", "1000"]
        self.config = Config.from_args(self.flags)
        self.folder = folder
        self.start()

    def start(self) -> None:
        with (self.folder / "output.txt").open("a") as log:
            self.driver = subprocess.Popen([sys.executable, "-c", DRIVER, "train", *self.flags], stdout=log, stderr=log)

    def wait(self, what: str, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + HANG
        while not condition():
            if self.driver.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"The run ended or hung before {what}:\n{(self.folder / 'output.txt').read_text()}")
            time.sleep(0.01)

    def step(self) -> int:
        with contextlib.suppress(OSError):
            return (self.folder / "run/metrics.jsonl").read_text().count("\n")
        return 0

    def kill(self, victim: str, moment: str, delay: float) -> None:
        trap = self.folder / f"trap-{moment}"
        if moment == "any time":
            time.sleep(delay)
        else:
            trap.touch()
            self.wait(f"a {moment}", trap.with_suffix(".sprung").exists)
        reached, family = self.step(), psutil.Process(self.driver.pid).children(recursive=True)
        if victim == "driver":
            self.driver.kill()
            self.driver.wait()
        else:
            [worker] = [
                process for process in family if process.pid == int((self.folder / f"pid-{victim}").read_text())
            ]
            worker.kill()
        trap.unlink(missing_ok=True)
        trap.with_suffix(".sprung").unlink(missing_ok=True)
        if victim == "driver":
            deadline = time.monotonic() + 20
            while left := [process for process in family if runs.is_alive(process)]:
                if time.monotonic() > deadline:
                    raise SystemExit(f"These outlived the driver: {left}")
                time.sleep(0.05)
            self.check_checkpoints()
            self.start()
        self.wait("the next steps", lambda: self.step() >= reached + 3)

    def check_checkpoints(self) -> None:
        """Only while no driver runs, since it prunes them. One that is damaged when it is used ends the run."""
        checkpoints = CheckpointStore(self.config).checkpoints()
        if not checkpoints:
            raise SystemExit("No checkpoint is left.")
        for path in checkpoints:
            read_manifest(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    cases = list(itertools.product(VICTIMS, MOMENTS))  # each comes once before any comes again
    plan = [case for _ in range(0, args.kills, len(cases)) for case in rng.sample(cases, len(cases))][: args.kills]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = prepare(folder, steps=10 * args.kills + 10)
        subject = Subject(folder, flags)
        try:
            subject.wait("the first checkpoint", CheckpointStore(subject.config).checkpoints)
            for number, (victim, moment) in enumerate(plan, 1):
                subject.kill(victim, moment, rng.uniform(0, 0.2))
                print(f"{number}. killed the {victim} ({moment}); the run is at step {subject.step()}", flush=True)
            if subject.driver.wait(HANG + 2 * args.kills):
                raise SystemExit(f"The run failed:\n{(folder / 'output.txt').read_text()}")
        finally:
            subject.driver.kill()
        subject.check_checkpoints()

        flags += ["--ckpt.output_dir", str(folder / "unbroken"), "--cluster.address", "inline"]
        subprocess.run([sys.executable, "-m", "async_rlhf", "train", *flags], check=True, capture_output=True)
        unbroken = Config.from_args(flags)
        steps = [line["step"] for line in runs.lines(subject.config, "metrics")]
        difference = runs.distance(folder / "run", folder / "unbroken")
        same_samples = runs.lines(subject.config, "samples") == runs.lines(unbroken, "samples")
        print(f"Largest difference from an unbroken run's weights: {difference:g}. Same samples: {same_samples}.")
        if steps != list(range(1, unbroken.train.max_steps + 1)) or difference > 1e-6 or not same_samples:
            raise SystemExit("The broken run differs from the unbroken one.")


if __name__ == "__main__":
    main()
