"""What one request at a stated limit costs the others, at `serve`, the agents' endpoint and `serve-rm`.

    python -m scripts.benchmarks.limits [text] [images] [agents] [rewards] [--model MODEL --context 2048] [--only WORD]

Each server is the real command in a process of its own, with a tiny model unless one is named. While a large request
is open, two-token requests follow each other. The slowest may take three times their idle median plus a second. A
refused request may add ten times its body plus 200 MiB to the memory of the server and all its workers. They are
killed if together they pass --cap.
"""

import argparse
import contextlib
import http.client
import json
import os
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from scripts.benchmarks import limit_requests as requests
from scripts.benchmarks.limit_requests import Case
from testkit import tiny, vision_models

MIB = 2**20
KEY = secrets.token_hex()
SMALL = {
    "serve": requests.case("", requests.TEXT, prompt="hi", max_tokens=2, temperature=0),
    "serve-rm": requests.case("", requests.REWARD, query="hi"),
}
AGENT = """
import asyncio, json, pathlib

async def agent(episode):
    with pathlib.Path(__file__).with_name("episodes").open("a") as file:
        print(json.dumps([episode.base_url, episode.api_key]), file=file)
    await asyncio.Event().wait()
"""


class Server:
    """A command's processes, and their memory, which a thread reads every 10 ms."""

    def __init__(self, arguments: list[str], folder: Path, cap: int) -> None:
        self.log, self.peak, self._cap = folder / "log", 0, cap
        keys = {"ASYNC_RLHF_API_KEY": KEY, "ASYNC_RLHF_REWARD_KEY": KEY}
        with self.log.open("w") as log:
            command = [sys.executable, "-m", "async_rlhf", *arguments]
            self.process = psutil.Popen(command, env=os.environ | keys, stdout=log, stderr=subprocess.STDOUT)
        self.family = [self.process]
        threading.Thread(target=self._watch, daemon=True).start()

    def memory(self) -> int:
        total = 0
        for process in self.family:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total

    def until(self, condition) -> None:
        while not condition():
            if self.process.poll() is not None:
                sys.exit(self.log.read_text())
            time.sleep(0.2)

    def find_workers(self) -> None:
        self.family = [self.process, *self.process.children(recursive=True)]

    def kill(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self.find_workers()
        for process in self.family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _watch(self) -> None:
        while self.process.poll() is None:
            self.peak = max(self.peak, memory := self.memory())
            if memory > self._cap:
                print(f"The server takes {memory // MIB:,} MiB, which is over the cap.")
                self.kill()
            time.sleep(0.01)


def send(address: str, key: str, case: Case) -> tuple[int, float, bytes]:
    """The status, the seconds and the answer."""
    url, start = urlsplit(address), time.perf_counter()
    with contextlib.closing(http.client.HTTPConnection(url.netloc, timeout=1800)) as connection:
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # the answer may be there all the same
            connection.request("POST", url.path + case.path, case.body, {"Authorization": f"Bearer {key}"})
        answer = connection.getresponse()
        content = answer.read()
        return answer.status, time.perf_counter() - start, content


def measure(server: Server, large: list[str], small: list[str], probe: Case, cases: Iterable[Case]) -> bool:
    """`large` and `small` are an address and its key. Refusals come first, the smallest first of all.

    Their memory is counted from before the first, so what the allocator keeps of one cannot hide the next.
    """

    def ping() -> float:
        status, seconds, answer = send(*small, probe)
        assert status == 200, answer
        time.sleep(0.05)
        return seconds

    idle = statistics.median([ping() for _ in range(12)][3:])
    server.find_workers()
    base, holds = server.memory(), True
    print(f"Idle: {idle:.3f} s and {base // MIB:,} MiB. A two-token request may take {3 * idle + 1:.2f} s.")
    print("| request | body, MiB | status | its time, s | slowest two tokens, s | added, MiB | allowed, MiB |")
    for case in sorted(cases, key=lambda case: (not case.refused, case.refused * case.copies * len(case.body))):
        server.peak = 0
        with ThreadPoolExecutor(case.copies) as threads:
            sent = [threads.submit(send, *large, case) for _ in range(case.copies)]
            slowest = ping()
            while not all(each.done() for each in sent):
                slowest = max(slowest, ping())
        status, seconds, answer = max(each.result() for each in sent)
        size, added = case.copies * len(case.body) / MIB, (server.peak - base) / MIB
        allowed = f"{10 * size + 200:,.0f}" if case.refused else ""
        faults = [f"UNEXPECTED {answer[:200]}"] * (status not in ((400, 413) if case.refused else (200,)))
        faults += ["TOO SLOW"] * (slowest > 3 * idle + 1) + ["TOO LARGE"] * (case.refused and added >= 10 * size + 200)
        figures = f"{size:.1f} | {status} | {seconds:.2f} | {slowest:.2f} | {added:,.0f} | {allowed}"
        print(f"| {case.name} | {figures} |", *faults, flush=True)
        holds &= not faults
    return holds


@contextlib.contextmanager
def running(arguments: str, folder: Path, cap: int) -> Iterator[Server]:
    server = Server(arguments.split(), folder, cap)
    try:
        yield server
    finally:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            server.find_workers()
            server.process.terminate()
            server.process.wait(20)
        server.kill()


def prepare(part: str, folder: Path, port: int, options: argparse.Namespace) -> tuple[str, int, list[Case]]:
    """The command, its context and the requests."""
    own, context = folder / "model", options.context
    if part == "rewards":
        model = tiny.save_model(own, classifier=True, num_labels=1, max_position_embeddings=2048)
        return f"serve-rm --reward.model_name_or_path {model} --port {port}", 2048, [*requests.for_rewards(2048)]
    serve, flags = f"serve --serve.port {port}", f"--ckpt.output_dir {folder}/run --actor.model_name_or_path"
    if part == "images":
        model = options.vision_model or vision_models.save(own, "idefics3")
        context = context if options.vision_model else 512
        command = f"{serve} {flags} {model} --data.max_images_per_prompt {requests.IMAGES}"
        return command, context, [*requests.with_images(context)]
    model = options.model or tiny.save_model(own, max_position_embeddings=context)
    if part == "agents":
        return f"train {flags} {model} {agents(folder)}", context, [*requests.refused_texts(context)]
    return f"{serve} {flags} {model}", context, [*requests.refused_texts(context), *requests.accepted_texts(context)]


def run(part: str, folder: Path, options: argparse.Namespace) -> bool:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"http://127.0.0.1:{(port := free.getsockname()[1])}"
    command, context, cases = prepare(part, folder, port, options)
    cases = [case for case in cases if options.only in case.name]
    print(f"\n{part}, with a context of {context:,} tokens")
    with running(f"{command} --data.max_len {context}", folder, int(options.cap * 2**30)) as server:
        if part == "agents":
            server.until(lambda: (folder / "episodes").read_text().count("\n") >= 2)
            large, small = map(json.loads, (folder / "episodes").read_text().splitlines()[:2])
        else:
            server.until(lambda: "Serving" in server.log.read_text())
            large = small = [address + "/v1" * (part != "rewards"), KEY]
        return measure(server, large, small, SMALL["serve-rm" if part == "rewards" else "serve"], cases)


def agents(folder: Path) -> str:
    """The options of a run with two episodes that never end, and that write down their addresses."""
    (folder / "agent.py").write_text(AGENT)
    (folder / "episodes").touch()
    (folder / "prompts.jsonl").write_text('{"input": "hi"}\n')
    return (
        f"--train.agent_func_path {folder}/agent.py --data.prompt_dataset {folder}/prompts.jsonl "
        "--rollout.batch_size 1 --rollout.n_samples_per_prompt 2 --algo.advantage.estimator group_norm "
        "--algo.kl.init_coef 0 --agent.max_turns 1000000 --agent.timeout 3600"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["text", "images", "agents", "rewards"])
    parser.add_argument("--model")
    parser.add_argument("--vision_model")
    parser.add_argument("--context", type=int, default=32768)
    parser.add_argument("--only", default="", help="the requests whose names hold this")
    parser.add_argument("--cap", type=float, default=10, help="GiB")
    options, results = parser.parse_args(), []
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            results.append(run(part, Path(folder), options))
    print("\nThe targets hold." if all(results) else "\nA target is missed.")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
