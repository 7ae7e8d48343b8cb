"""The memory that plain `serve` takes: the PSS of all its processes, at its peak and after some requests.

    python -m scripts.benchmarks.serving_memory [--model MODEL] [--checkout FOLDER] [OPTIONS OF serve]

--checkout measures the package in another checkout. The replies are greedy, so their digests should agree.
"""

import argparse
import contextlib
import hashlib
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import httpx
import psutil

MIB = 2**20
QUESTIONS = ("What is the capital of France?", "Name three fruits.", "Why is the sky blue?", "What is 17 + 25?")


def pss(server: psutil.Process) -> int:
    total = 0
    for process in [server, *server.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def ask(address: str, key: str, question: str) -> str:
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": 16, "temperature": 0}
    answer = httpx.post(
        f"{address}/chat/completions", json=body, headers={"Authorization": f"Bearer {key}"}, timeout=600
    )
    return answer.raise_for_status().json()["choices"][0]["message"]["content"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--checkout", type=Path, default=Path(__file__).parents[2])
    arguments, options = parser.parse_known_args()
    key, readings, done = secrets.token_hex(), list[int](), threading.Event()
    command = [sys.executable, "-m", "async_rlhf", "serve", "--actor.model_name_or_path", arguments.model]
    command += ["--serve.port", "0", "--cluster.device", "cpu", "--cluster.cpu_dtype", "bf16", *options]
    environment = os.environ | {"ASYNC_RLHF_API_KEY": key, "PYTHONPATH": str(arguments.checkout.resolve())}

    def watch() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            while not done.wait(0.5):
                readings.append(pss(server))

    began = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as folder,
        psutil.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as server,
    ):
        threading.Thread(target=watch, daemon=True).start()
        try:
            if not (
                found := next(filter(None, (re.search(r"Serving (http\S+)", line) for line in server.stdout)), None)
            ):
                sys.exit("The server did not start.")
            start_up = time.monotonic() - began
            replies = [ask(found[1], key, question) for question in QUESTIONS]
            steady = pss(server)
        finally:
            done.set()
            with contextlib.suppress(psutil.NoSuchProcess):
                server.terminate()
    digest = hashlib.blake2b(repr(replies).encode(), digest_size=4).hexdigest()
    print(f"Peak {max(steady, *readings) // MIB:,} MiB, and {steady // MIB:,} MiB after {len(replies)} requests.")
    print(f"It started in {start_up:.0f} s. The replies' digest is {digest}, and the first is {replies[0]!r}.")


if __name__ == "__main__":
    main()
