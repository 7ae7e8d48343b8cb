"""Breaks a run again and again, and checks that it loses nothing.

    python -m scripts.chaos --faults 30 --seed 0

A tiny model trains through the command line, on the embedded Ray, while it answers requests. Faults come during
a save, during a weight sync, or at a random time. After each one the run and its requests must go on, in the same
process unless that was the victim, and every checkpoint must be whole. At the end the run must have exactly the
weights and the samples of an unbroken one.
"""

import argparse
import contextlib
import itertools
import json
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

import psutil

from async_rlhf import Config
from async_rlhf.checkpoints.manifest import read_manifest
from async_rlhf.checkpoints.store import CheckpointStore
from async_rlhf.processes.ending import kill_all
from scripts.chaos_driver import CLIENTS
from testkit import runs, tiny

WORKERS = ("actor", "ref", "rollout")
KINDS = {
    "killed the worker": WORKERS,
    "froze the worker": WORKERS,
    "killed Ray's": ("gcs_server", "raylet", "owner"),
    "killed the": ("driver",),
    "signalled every process with": ("SIGTERM", "SIGHUP", "SIGINT"),
}
KILL, FREEZE, KILL_RAY, KILL_DRIVER, SIGNAL = KINDS
ROUND = (*KINDS, KILL, FREEZE, KILL, KILL_RAY, KILL, FREEZE, KILL)  # every kind first, and then the cheap ones
MOMENTS = ("save", "sync", "any time")
ENDLESS = 100_000  # the run is told when to end
HANG = 180  # seconds without progress


def plan(seed: int) -> Iterator[tuple[str, str, str]]:
    """Each kind meets each of its victims at each moment before any of them comes again."""
    rng = random.Random(seed)

    def deal(cards: Sequence[tuple[str, str]]) -> Iterator[tuple[str, str]]:
        while True:
            yield from rng.sample(cards, len(cards))

    decks = {kind: deal(list(itertools.product(victims, MOMENTS))) for kind, victims in KINDS.items()}
    return ((kind, *next(decks[kind])) for kind in itertools.cycle(ROUND))


def prepare(folder: Path) -> list[str]:
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"input": text}) + "\n" for text in runs.prompts(10)))
    (folder / "reward.py").write_text("def reward(sample):\n    return sum(map(str.isalpha, sample.response))\n")
    flags = f"""
        --algo.advantage.estimator group_norm --rollout.batch_size 4 --rollout.n_samples_per_prompt 4
        --rollout.max_new_tokens 6 --train.num_episodes {ENDLESS} --train.max_steps {ENDLESS}
        --actor.adam.lr 1e-4 --actor.lr_scheduler constant --actor.num_gpus_per_node 1 --rollout.sync_bucket_mb 1
        --logger.samples_per_step -1 --cluster.device cpu --cluster.liveness_timeout 1 --cluster.max_restarts 1000
    """.split()
    paths = {
        "--actor.model_name_or_path": tiny.save_model(folder / "model", intermediate_size=2048),
        "--data.prompt_dataset": folder / "prompts.jsonl",
        "--reward.remote_url": folder / "reward.py",
    }
    return [*flags, *map(str, itertools.chain(*paths.items()))]


class Subject:
    """A run in `folder`, where its processes and this one leave files for each other."""

    def __init__(self, folder: Path, flags: list[str]) -> None:
        folder.mkdir(exist_ok=True)
        self.flags = [*flags, "--ckpt.output_dir", str(folder / "run")]
        self.config = Config.from_args(self.flags)
        self.folder = folder
        self.start()

    def start(self) -> None:
        command = [sys.executable, "-m", "scripts.chaos_driver", "train", *self.flags]
        with (self.folder / "output.txt").open("a") as log:
            self.driver = subprocess.Popen(command, stdout=log, stderr=log)

    def fail(self, why: str) -> SystemExit:
        return SystemExit(f"{(self.folder / 'output.txt').read_text()[-6000:]}\n{why}")

    def wait(self, what: str, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + HANG
        while not condition():
            if self.driver.poll() is not None:
                raise self.fail(f"The driver ended with {self.driver.returncode} before {what}.")
            if time.monotonic() > deadline:
                raise self.fail(f"The run hung before {what}.")
            time.sleep(0.02)

    def wait_for_exit(self, code: int, timeout: float = HANG) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.driver.wait(timeout)
        if self.driver.returncode != code:
            raise self.fail(f"The driver should have ended with {code}, but its code is {self.driver.returncode}.")

    def read(self, name: str) -> int:
        with contextlib.suppress(OSError, ValueError):
            return int((self.folder / name).read_text())
        return 0

    def count(self, name: str) -> int:
        with contextlib.suppress(OSError):
            return (self.folder / name).stat().st_size
        return 0

    def suffer(self, kind: str, victim: str, moment: str, delay: float) -> None:
        trap = self.folder / f"trap-{moment}"
        if moment == "any time":
            time.sleep(delay)
        else:
            trap.touch()
            self.wait(f"a {moment}", trap.with_suffix(".sprung").exists)
        driver = psutil.Process(self.driver.pid)
        reached, family = self.read("step"), driver.children(recursive=True)
        replaced = f"pid-{victim if victim in WORKERS else 'actor'}"
        [worker] = [process for process in family if process.pid == self.read(replaced)]
        if kind == SIGNAL:
            for process in (*family, driver):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.Signals[victim])
        elif kind == FREEZE:
            worker.suspend()
        elif kind == KILL_RAY:
            process_of_ray(family, victim).kill()
        else:
            (worker if kind == KILL else driver).kill()
        trap.unlink(missing_ok=True)
        trap.with_suffix(".sprung").unlink(missing_ok=True)

        if kind in (KILL_DRIVER, SIGNAL):
            self.wait_for_exit(128 + signal.Signals[victim] if kind == SIGNAL else -signal.SIGKILL)
            self.check_ended(family)
            saved = self.check_checkpoints()
            if kind == SIGNAL and saved != (done := len(runs.lines(self.config, "metrics"))):
                raise self.fail(f"The run had done {done} steps, but its last checkpoint has {saved}.")
            self.start()
        self.wait("a new worker", lambda: self.read(replaced) not in (0, worker.pid))
        answers = {name: self.count(name) for name in CLIENTS}
        self.wait("the next steps", lambda: self.read("step") >= reached + 3)
        self.wait("the next answers", lambda: all(self.count(name) > count for name, count in answers.items()))
        reward_processes = driver.children() if kind == KILL_RAY else []
        self.check_ended([each for each in family if each not in reward_processes] if kind == KILL_RAY else [worker])

    def check_ended(self, processes: list[psutil.Process]) -> None:
        deadline = time.monotonic() + 20
        while left := list(filter(runs.is_alive, processes)):
            if time.monotonic() > deadline:
                kill_all(left, timeout=5)
                raise self.fail(f"These processes were left behind: {left}")
            time.sleep(0.05)

    def check_checkpoints(self) -> int:
        """Only while no driver runs, since it prunes them. Gives the newest one's step."""
        store = CheckpointStore(self.config)
        for path in store.checkpoints():
            read_manifest(path)
        if not (latest := store.latest()):
            raise self.fail("No checkpoint is left.")
        return latest.state.step

    def finish(self, steps: int) -> None:
        (self.folder / "last-step").write_text(str(steps))
        self.wait_for_exit(0, HANG + steps)


def process_of_ray(family: list[psutil.Process], name: str) -> psutil.Process:
    if name == "owner":
        return process_of_ray(family, "raylet").parent()
    return next(process for process in family if runs.is_alive(process) and process.name() == name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", "--kills", type=int, default=30, help=f"the first {len(KINDS)} are of every kind")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, seconds = random.Random(args.seed), []

    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        flags = prepare(folder)
        (folder / "ask").touch()
        subject = Subject(folder, [*flags, "--ckpt.load_enable", "--ckpt.save_steps", "2", "--ckpt.max_num", "1"])
        stack.callback(lambda: subject.driver.kill())
        subject.wait("the first checkpoint", CheckpointStore(subject.config).checkpoints)
        for number, (kind, victim, moment) in enumerate(itertools.islice(plan(args.seed), args.faults), 1):
            print(f"{number}. {kind} {victim} ({moment})", end="", flush=True)
            start = time.monotonic()
            subject.suffer(kind, victim, moment, rng.uniform(0, 0.2))
            seconds.append(time.monotonic() - start)
            print(f"; {seconds[-1]:.0f} s later the run is at step {subject.read('step')}", flush=True)
        subject.finish(subject.read("step") + 2)
        subject.check_checkpoints()
        steps = [line["step"] for line in runs.lines(subject.config, "metrics")]
        if steps != list(range(1, subject.read("step") + 1)):
            raise subject.fail("metrics.jsonl does not hold each step once.")
        if re.search(r"Using global_step\d+ instead|Traceback", (folder / "output.txt").read_text()):
            raise subject.fail("The run met a damaged checkpoint, or printed a traceback.")

        unbroken = Subject(folder / "unbroken", flags)
        stack.callback(unbroken.driver.kill)
        unbroken.finish(len(steps))
        difference = runs.distance(folder / "run", folder / "unbroken/run")
        same_samples = runs.lines(subject.config, "samples") == runs.lines(unbroken.config, "samples")
        answered, each = sum(map(subject.count, CLIENTS)), fmean(seconds or [0])
        print(f"{len(steps)} steps and {answered} interactive answers. A fault took {each:.1f} s on average.")
        print(f"Largest difference from an unbroken run's weights: {difference:g}. Same samples: {same_samples}.")
        if difference or not same_samples:
            raise SystemExit("The broken run differs from the unbroken one.")


if __name__ == "__main__":
    main()
